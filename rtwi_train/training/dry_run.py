"""Checking a run, and showing what it would do, without loading any weights."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

from rtwi_train.core.errors import InputError
from rtwi_train.core.question import Question
from rtwi_train.metrics.table import printable
from rtwi_train.rollout.episode import Environment, Episode
from rtwi_train.training.config import ColdStartConfig, RTWIConfig, RunOptions
from rtwi_train.training.demonstrations import Demonstrations, Script, load_scripts
from rtwi_train.training.preparing import chosen_model, prepare_environment
from rtwi_train.training.rollouts import connect
from rtwi_train.training.task import Task


def describe_run(args: RunOptions, processes: int) -> str:
    if isinstance(args, RTWIConfig):
        task = Task(args, None, ())
        environment = prepare_environment(chosen_model(None, args), args, None, ())
        server = connect(args, environment.family)
        script = Script(_with_box(environment, task.questions[0]))
        lines = [*_grpo_arithmetic(args, task, processes), f"Rollouts: {server.url if server else 'transformers'}"]
    else:
        assert isinstance(args, ColdStartConfig)
        scripts = load_scripts(args, None)
        environment, script = prepare_environment(chosen_model(None, args), args, None, ()), scripts[0]
        size = args.per_device_train_batch_size * args.gradient_accumulation_steps * processes
        lines = [
            f"Data: {len(scripts):,} demonstrations",
            f"A step: {size}",
            _steps(args, math.ceil(len(scripts) / size)),
        ]
    family, episode = environment.family, Demonstrations(environment, [script])[0]
    room = min(environment.settings.max_completion_length, family.context_length - len(episode.prompt))
    if isinstance(args, RTWIConfig) and len(episode.suffix) > room:
        raise InputError(
            f"one zoom and an answer take {len(episode.suffix):,} tokens, and a trace has room for {room:,}. "
            "Raise max_completion_length, or lower crop_min_pixels and crop_max_pixels"
        )
    return "\n".join(
        [
            f"Model: {family.config.name_or_path} ({family.name}{', Thinking' * family.thinking})",
            *lines,
            f"A scripted trace of question {script.question.id!r}: {len(episode.prompt):,} tokens of prompt and "
            f"{len(episode.suffix):,} after it. The loss covers what is between ⟦ and ⟧.\n",
            *map(printable, _render(environment, episode).split("\n")),
            "\nAll checks passed. No weights were loaded.",
        ]
    )


def _grpo_arithmetic(args: RTWIConfig, task: Task, processes: int) -> Iterator[str]:
    traces = args.per_device_train_batch_size * args.steps_per_generation * processes
    asked, held_out = traces // args.num_generations, len(task.eval_questions)
    if asked > len(task.questions):
        raise InputError(
            f"on {processes} processes a batch takes {asked} questions, and the data has {len(task.questions)}"
        )
    yield f"Data: {len(task.questions):,} questions" + f", and {held_out:,} for evaluation" * bool(held_out)
    yield (
        f"A batch: {processes} processes x {args.steps_per_generation} micro-batches x "
        f"{args.per_device_train_batch_size} traces = {traces} traces, of {asked} questions"
    )
    micro_batches = len(task.questions) // asked * args.steps_per_generation * args.num_iterations
    yield _steps(args, math.ceil(micro_batches / args.gradient_accumulation_steps))


def _steps(args: RTWIConfig | ColdStartConfig, an_epoch: int) -> str:
    steps = args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * an_epoch)
    return f"Steps: {steps:,}, which is {steps / an_epoch:.2f} epochs of {an_epoch:,}"


def _with_box(environment: Environment, question: Question) -> Question:
    environment.family.check_questions([question])
    corners = [[side / 4 for side in view.box] for view in environment.gallery(question).views]
    return replace(question, boxes=question.boxes[:1] or corners)


def _render(environment: Environment, episode: Episode) -> str:
    family, sampled = environment.family, set(episode.sampled)
    text = family.tokens.decode(episode.prompt.ids)
    for own, places in groupby(range(len(episode.suffix)), sampled.__contains__):
        part = family.tokens.decode([episode.suffix.ids[at] for at in places])
        text += f"⟦{part}⟧" if own else part
    token = family.image_token
    return re.sub(f"(?:{re.escape(token)})+", lambda run: f"{token} x {len(run[0]) // len(token)} ", text)
