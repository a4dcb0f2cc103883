"""Checking a run, and showing what it would do, without loading any weights."""

import json
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from rtwi_train.core.errors import InputError
from rtwi_train.core.question import Question
from rtwi_train.metrics.table import printable
from rtwi_train.models.families.base import Call, FastFamily, Schema
from rtwi_train.rollout.environment import Environment
from rtwi_train.rollout.episode import Episode
from rtwi_train.rollout.preview import render
from rtwi_train.rollout.tools import Failure
from rtwi_train.rollout.zoom import View
from rtwi_train.training.checkpoints import checkpoint_to_resume
from rtwi_train.training.config import ColdStartConfig, RTWIConfig, RunOptions
from rtwi_train.training.demonstrations import Demonstrations, Script, held_out_scripts, load_scripts
from rtwi_train.training.memory import describe_memory
from rtwi_train.training.ownership import refuse_users_files
from rtwi_train.training.preparing import Setup, lora_options
from rtwi_train.training.resuming import record_of, refuse_changed_run
from rtwi_train.training.served_adapter import connect
from rtwi_train.training.task import Task

# A dry run for another number of processes has neither the real run's launcher nor, perhaps, its GPUs.
SET_AT_LAUNCH = ("deepspeed", "the ZeRO stage", "bf16", "generation_batch_size", "steps_per_generation")
EXAMPLES = {"string": "1", "integer": 0, "number": 1.0, "boolean": True, "array": [], "object": {}}  # by JSON type


def describe_run(args: RunOptions, processes: int) -> str:
    """Refuses what a run on this many processes would refuse, and else describes it."""
    data = Task(args, None, ()) if isinstance(args, RTWIConfig) else load_scripts(args, None)
    questions = data.questions + data.eval_questions if isinstance(data, Task) else [script.question for script in data]
    held_out = held_out_scripts(args) if isinstance(args, ColdStartConfig) else []
    environment = Setup(args, None, None, (), questions).environment
    if isinstance(data, Task):
        data.fit_to_tools(environment)
        server = connect(args, environment.family)
        scripts = [Script(_with_box(environment, data.questions[0]))]
        lines, epoch_steps = _grpo_batches(args, data, processes)
    else:
        scripts, size = data, args.per_device_train_batch_size * args.gradient_accumulation_steps * processes
        lines, epoch_steps = [f"Data: {len(data):,} demonstrations", f"A step: {size}"], math.ceil(len(data) / size)
        lines[0] += f", and {len(held_out):,} for evaluation" * bool(held_out)
        Demonstrations(environment, held_out)  # checks them
    steps = args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * epoch_steps)
    lines.append(f"Steps: {steps:,}, which is {steps / epoch_steps:.2f} epochs of {epoch_steps:,}")
    if isinstance(args, RTWIConfig):
        local = "vLLM, started on each rank" if args.use_vllm else "transformers"
        lines.append(f"Rollouts: {server.url if server else local}")
        if isinstance(environment.family, FastFamily) and args.backend != "plain":
            lines += describe_memory(args, environment, processes)
    if resume := _checked_folder(args, environment, data, processes, steps):
        lines.append(f"Resumes from {resume}")
    lines += _try_tools(environment, scripts[0].question)
    family, episode = environment.family, Demonstrations(environment, scripts)[0]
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
            *([data.try_rewards(episode, environment)] if isinstance(data, Task) else []),
            render(environment, episode),
            "\nAll checks passed. No weights were loaded.",
        ]
    )


def _checked_folder(
    args: RunOptions, environment: Environment, data: Task | list[Script], processes: int, steps: int
) -> str | None:
    """The checkpoint that the run would resume from, if any."""
    folder, lora = Path(args.output_dir), lora_options(args)
    if resume := checkpoint_to_resume(folder, args.resume_from_checkpoint):
        record = record_of(args, environment, data, lora)
        record["options"]["the number of processes"] = processes
        for name in SET_AT_LAUNCH if processes != args.world_size else ():
            record["options"].pop(name, None)
        refuse_changed_run(Path(resume), record, args, steps)
    refuse_users_files(folder, environment.family.processor, lora is not None)
    return resume


def _grpo_batches(args: RTWIConfig, task: Task, processes: int) -> tuple[list[str], int]:
    """Lines about the data and a batch, and the steps of an epoch."""
    traces = args.per_device_train_batch_size * args.steps_per_generation * processes
    asked, held_out = traces // args.num_generations, len(task.eval_questions)
    if asked > len(task.questions):
        raise InputError(
            f"on {processes} processes a batch takes {asked} questions, and the data has {len(task.questions)}"
        )
    lines = [
        f"Data: {len(task.questions):,} questions" + f", and {held_out:,} for evaluation" * bool(held_out),
        f"A batch: {processes} processes x {args.steps_per_generation} micro-batches x "
        f"{args.per_device_train_batch_size} traces = {traces} traces, of {asked} questions",
    ]
    micro_batches = len(task.questions) // asked * args.steps_per_generation * args.num_iterations
    return lines, math.ceil(micro_batches / args.gradient_accumulation_steps)


def _try_tools(environment: Environment, question: Question) -> Iterator[str]:
    """Calls each of the user's tools once. The arguments are made up, so a failure is shown and stops nothing."""
    toolbox, episode = environment.toolbox, Episode(environment.prompt(question), 0)
    episode.reset_tools()
    for tool in (schema["function"] for schema in toolbox.schemas if schema["function"]["name"] in toolbox.user_tools):
        parameters = tool["parameters"]
        arguments = {name: _example(name, parameters["properties"][name]) for name in parameters.get("required", ())}
        results = episode.run_calls([Call(tool["name"], arguments, (0, 0))])
        shown = [f"an image of {item.image.size}" if isinstance(item, View) else f"{item!s:.200}" for item in results]
        outcome = "FAILED" if isinstance(results[0], Failure) else "returned"
        yield printable(f"Tool {tool['name']} with {json.dumps(arguments)} {outcome}: {', '.join(shown)}")


def _example(name: str, schema: Schema) -> object:
    if name == "bbox_2d":
        return [0, 0, 100, 100]
    return schema["enum"][0] if "enum" in schema else EXAMPLES.get(str(schema.get("type")), "1")


def _with_box(environment: Environment, question: Question) -> Question:
    if not environment.settings.zoom:
        return replace(question, boxes=())
    source = environment.open_image(question)
    corners = [[side / 4 for side in source.view.box]] if source else []
    return replace(question, boxes=question.boxes[:1] or corners)
