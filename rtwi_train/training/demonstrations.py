"""Demonstrations for the cold start, played through the same episodes as rollouts."""

import random
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from rtwi_train.backends.sampling import Sample
from rtwi_train.core.errors import InputError
from rtwi_train.core.question import Question, lettered
from rtwi_train.core.trace_files import read_traces
from rtwi_train.data import DataSource
from rtwi_train.grading import is_correct, normalise
from rtwi_train.models.families.base import Family
from rtwi_train.rollout.dialogue import AGAIN, dialogue_for
from rtwi_train.rollout.environment import Environment, Prompt
from rtwi_train.rollout.episode import Episode
from rtwi_train.rollout.tools import MAX_CALLS_A_TURN
from rtwi_train.rollout.zoom import box_for_call
from rtwi_train.training.config import ColdStartConfig
from rtwi_train.training.preparing import training_questions


@dataclass(frozen=True)
class Script:
    """A question, with recorded turns as (text, token ids); without any, it zooms into its boxes and answers."""

    question: Question
    turns: Sequence[tuple[str, list[int]]] = ()


def load_scripts(args: ColdStartConfig, data: DataSource | None) -> list[Script]:
    questions = training_questions(args, data)
    if args.traces:
        return scripts_from_traces(questions, Path(args.traces))
    return scripts_from_boxes(questions, args.data or "train_dataset")


def scripts_from_boxes(questions: list[Question], source: str) -> list[Script]:
    if bad := [
        question
        for question in questions
        if not (question.image is not None) <= len(question.boxes) <= MAX_CALLS_A_TURN
    ]:
        raise InputError(
            f"{source}: a cold start needs 1 to {MAX_CALLS_A_TURN} boxes in every row, or a trace file in `traces`. "
            f"{len(bad)} of {len(questions)} rows fail that; the first, id {bad[0].id!r}, has {len(bad[0].boxes)}"
        )
    return [Script(question) for question in questions]


def scripts_from_traces(questions: list[Question], path: Path) -> list[Script]:
    """The right traces of a file, less controls and those with a failed call, which should not be taught."""
    by_id, scripts = {question.id: question for question in questions}, []
    for trace in read_traces(path):
        question = by_id.get(str(trace.qid))
        if question is None or question.question != trace.question:
            raise InputError(f"{path}: question {trace.qid!r} is not in the data; `data` must be what was evaluated")
        if len(trace.turns) != len(trace.turn_boundaries):
            raise InputError(f"{path}: question {trace.qid!r} has no turn texts to learn from")
        if trace.ground_truth != question.answer:
            trace.asked, trace.scoring.verdict = question, None
        if is_correct(trace) and not trace.control and not any(turn.errors for turn in trace.turns):
            ids = (trace.token_ids[first : last + 1] for first, last in trace.turn_boundaries)
            scripts.append(
                Script(question, [(turn.text, of_turn) for turn, of_turn in zip(trace.turns, ids, strict=True)])
            )
    if not scripts:
        raise InputError(f"{path}: no trace is right and free of failed calls")
    return scripts


class Demonstrations:
    """A data set of finished episodes, each rendered when it is needed."""

    def __init__(self, environment: Environment, scripts: list[Script]) -> None:
        # A demonstration is taught whole, whatever the limits on sampling.
        settings = replace(environment.settings, min_cycles=1, max_turns=sys.maxsize, max_completion_length=sys.maxsize)
        self._environment, self.scripts = (
            replace(environment, settings=settings, dialogue=dialogue_for(settings)),
            scripts,
        )
        for script in scripts:
            _check_turns(environment, script)

    def __len__(self) -> int:
        return len(self.scripts)

    def __getitem__(self, index: int) -> Episode:
        family, script = self._environment.family, self.scripts[index]
        episode = Episode(prompt := self._environment.prompt(script.question), 0)
        turns = script.turns or [(family.write_reply(reply), []) for reply in self._replies(prompt)]
        for number, (text, ids) in enumerate(turns, 1):
            going_on = episode.take_turn(Sample(_turn_ids(family, text, ids))) is not None
            if going_on != (number < len(turns)):
                raise InputError(
                    f"question {script.question.id!r}: turn {number} of its demonstration does not replay with "
                    f"{family.name} ({episode.trace.stop_reason}). Is the trace from another model family?"
                )
        if errors := [error for turn in episode.trace.turns for error in turn.errors]:
            raise InputError(f"question {script.question.id!r}: a call of its demonstration fails: {errors[0]}")
        return episode

    def _replies(self, prompt: Prompt) -> list[str]:
        """A zoom into the question's boxes, and its answer."""
        family, question, replies = self._environment.family, prompt.question, []
        if prompt.source and question.boxes:
            size, extent = prompt.source.image.size, prompt.source.view.extent
            replies.append(family.write_zooms([box_for_call(box, size, extent) for box in question.boxes]))
        # Not seeded by the id alone: a built-in scene is, and the guesses would give its answer away.
        rng = random.Random(f"cycles of {question.id}")

        def guess() -> str:
            answers = [*lettered(question.options)] or [rng.choice(self.scripts).question.answer]
            return family.write_answer(rng.choice(answers))

        return self._environment.dialogue.demonstration([*replies, family.write_answer(_gold(question))], guess, rng)


def _check_turns(environment: Environment, script: Script) -> None:
    """Refuses recorded turns that would not replay. It opens no image and runs no tool, so it can check every row."""
    family, cycles = environment.family, 1
    tools = {schema["function"]["name"]: schema["function"]["parameters"] for schema in environment.toolbox.schemas}
    for number, (text, _) in enumerate(script.turns, 1):
        place, reply = f"question {script.question.id!r}: turn {number} of its demonstration", family.read_reply(text)
        calls = family.read_calls(reply, environment.toolbox.schemas)
        for name, arguments, _ in calls:
            if not isinstance(name, str) or name not in tools:
                raise InputError(f"{place} calls {name!r}, which is not among the tools ({', '.join(tools)})")
            required, known = set(tools[name].get("required", ())), tools[name]["properties"].keys()
            if not isinstance(arguments, dict) or not required <= arguments.keys() <= known:
                raise InputError(f"{place} gives {name} {arguments!r:.100}, but it takes {', '.join(known)}")
        cycles += not calls
        goes_on = bool(calls) or (reply.rstrip().endswith(AGAIN) and cycles <= environment.settings.max_cycles)
        if goes_on != (number < len(script.turns)):
            cause = "is the last, yet goes on" if goes_on else "neither calls a known tool nor may start another cycle"
            raise InputError(
                f"{place} {cause}. Is the trace from another family than {family.name}, or other max_cycles?"
            )


def _gold(question: Question) -> str:
    return normalise(question.answer, question.options) if question.options else question.answer


def _turn_ids(family: Family, text: str, recorded: list[int]) -> list[int]:
    """The recorded ids if they spell the text in this tokenizer, else the text's own; then the proper closing token."""
    ids = recorded[:-1]
    if not (ids and set(ids).isdisjoint(family.banned_ids) and family.tokens.decode(ids) == text):
        ids = family.tokens.text(text, family.markup)
    return [*ids, family.end_of_call_id if family.read_calls(family.read_reply(text), []) else family.end_of_turn_id]
