"""Demonstrations for the cold start, played through the same episodes as rollouts."""

import math
import random
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from rtwi_train.backends.sampling import Sample
from rtwi_train.core.errors import InputError
from rtwi_train.core.question import ZOOM_TOOL, Question, WrittenTurn, lettered
from rtwi_train.core.trace_files import read_traces
from rtwi_train.data import DataSource, load_questions
from rtwi_train.data.images import IMAGE_ERRORS, load_image
from rtwi_train.grading import extract_answer, is_correct, normalise
from rtwi_train.models.families.base import Family, Message
from rtwi_train.rollout.dialogue import AGAIN, dialogue_for
from rtwi_train.rollout.environment import Environment, Prompt
from rtwi_train.rollout.episode import Episode
from rtwi_train.rollout.tools import MAX_CALLS_A_TURN, Result
from rtwi_train.rollout.zoom import SCALE, View, box_for_call
from rtwi_train.training.config import ColdStartConfig
from rtwi_train.training.preparing import training_questions


@dataclass(frozen=True)
class Script:
    """A question, with recorded or written turns. Without either, it zooms into any boxes that it has, and answers."""

    question: Question
    turns: Sequence[tuple[str, list[int]]] = ()  # recorded, as text and token ids
    written: Sequence[WrittenTurn] = ()
    results: Sequence[list[str | None]] = ()  # of the recorded turns, as a trace keeps them

    @property
    def texts(self) -> list[str]:
        """What its turns say, for a digest."""
        written = ([*turn[:3], [result for result in turn.results if isinstance(result, str)]] for turn in self.written)
        return [*(text for text, _ in self.turns), *map(repr, written)]


def load_scripts(args: ColdStartConfig, data: DataSource | None) -> list[Script]:
    questions = training_questions(args, data)
    if args.traces:
        return scripts_from_traces(questions, Path(args.traces))
    return scripts_from_rows(questions)


def held_out_scripts(args: ColdStartConfig) -> list[Script]:
    """For the validation loss."""
    if not args.eval_data:
        return []
    questions = load_questions(args.eval_data, args.eval_columns or (), args.skip_bad_rows)
    return scripts_from_rows(questions[: args.eval_limit])


def scripts_from_rows(questions: list[Question]) -> list[Script]:
    """A written turn that is only the answer counts as none, so that such a row is taught as a plain one."""
    scripts, kinds = [], Counter[str]()
    for question in questions:
        is_bare = list(question.written_turns) in ([], [WrittenTurn("", question.answer, [], [])])
        if is_bare and len(question.boxes) > MAX_CALLS_A_TURN:
            raise InputError(
                f"question {question.id!r} has {len(question.boxes)} boxes, and a turn holds {MAX_CALLS_A_TURN}"
            )
        scripts.append(Script(question, written=() if is_bare else question.written_turns))
        kinds["written turns" if not is_bare else "boxes" if question.boxes else "the answer alone"] += 1
    print("Demonstrations:", ", ".join(f"{count:,} from {kind}" for kind, count in kinds.items()), file=sys.stderr)
    return scripts


def scripts_from_traces(questions: list[Question], path: Path) -> list[Script]:
    """The right traces of a file, less controls and those with a failed call, which should not be taught."""
    by_id, scripts = {question.id: question for question in questions}, []
    for trace in read_traces(path):
        question = by_id.get(str(trace.qid))
        if question is None or question.question != trace.question:
            raise InputError(f"{path}: question {trace.qid!r} is not in the data; `data` must be what was evaluated")
        if len(trace.turns) != len(trace.turn_boundaries):
            raise InputError(f"{path}: question {trace.qid!r} has no turn texts to learn from")
        if trace.asked.answers != question.answers:
            trace.asked, trace.scoring.verdict, trace.scoring.credit = question, None, None
        if is_correct(trace) and not trace.control and not any(turn.errors for turn in trace.turns):
            ids = (trace.token_ids[first : last + 1] for first, last in trace.turn_boundaries)
            turns = [(turn.text, of_turn) for turn, of_turn in zip(trace.turns, ids, strict=True)]
            scripts.append(Script(question, turns, results=[turn.results for turn in trace.turns]))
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
            _check_written(environment, script)

    def __len__(self) -> int:
        return len(self.scripts)

    def __getitem__(self, index: int) -> Episode:
        family, script = self._environment.family, self.scripts[index]
        episode = Episode(prompt := self._environment.prompt(script.question), 0)
        episode.reset_tools()
        recorded = script.turns or [(family.write_reply(reply), []) for reply in self._replies(prompt)]
        count = len(script.written or recorded)
        replayed = ((*turn, self._kept_results(script, number)) for number, turn in enumerate(recorded))
        turns = _rendered(script, episode, self._environment) if script.written else replayed
        for number, (text, ids, results) in enumerate(turns, 1):
            going_on = episode.take_turn(Sample(_turn_ids(family, text, ids)), results) is not None
            if going_on != (number < count):
                raise InputError(
                    f"question {script.question.id!r}: turn {number} of its demonstration does not replay with "
                    f"{family.name} ({episode.trace.stop_reason}). Is the trace from another model family?"
                )
        if errors := [error for turn in episode.trace.turns for error in turn.errors]:
            raise InputError(f"question {script.question.id!r}: a call of its demonstration fails: {errors[0]}")
        return episode

    def _kept_results(self, script: Script, turn: int) -> list[Result]:
        """A trace keeps only texts. A turn that got an image is run again, and so is every turn if tools have state."""
        kept = script.results[turn] if script.results and not self._environment.toolbox.pool else []
        return [] if None in kept else [text or "" for text in kept]

    def _replies(self, prompt: Prompt) -> list[str]:
        """A zoom into the question's boxes, and its answer."""
        family, question, replies = self._environment.family, prompt.question, []
        if prompt.sources and question.boxes and ZOOM_TOOL in self._environment.toolbox.names:
            size, extent = prompt.sources[0].image.size, prompt.sources[0].view.extent
            replies.append(self._environment.write_zooms([box_for_call(box, size, extent) for box in question.boxes]))
        # Not seeded by the id alone: a built-in scene is, and the guesses would give its answer away.
        rng = random.Random(f"cycles of {question.id}")

        def guess() -> str:
            answers = [*lettered(question.options)] or [rng.choice(self.scripts).question.answer]
            return family.write_answer(rng.choice(answers))

        return self._environment.dialogue.demonstration([*replies, family.write_answer(_gold(question))], guess, rng)


def _rendered(
    script: Script, episode: Episode, environment: Environment
) -> Iterator[tuple[str, list[int], list[Result]]]:
    """Written turns in the model's syntax, with the results to show. Each must be played before the next is made."""
    question, family = script.question, environment.family
    for turn in script.written:
        reply = turn.reply
        if turn.calls:
            calls = [_in_pixels(*call, episode.views) for call in turn.calls] if family.boxes_in_pixels else turn.calls
            reply = f"{reply}\n{environment.write_calls(calls)}"
        elif not extract_answer(reply):
            reply = f"{'' if reply == question.answer else reply}\n{family.write_answer(_gold(question))}"
        yield family.write_reply(reply.strip(), turn.reasoning), [], _stored_results(question, turn)


def _in_pixels(name: str, arguments: Message, views: list[View]) -> tuple[str, Message]:
    if name != ZOOM_TOOL:
        return name, arguments
    index = int(arguments.get("img_idx", 0))
    extent = views[index].extent if index < len(views) else (SCALE, SCALE)  # else a crop of this very turn
    converted = {**arguments, "bbox_2d": box_for_call(arguments["bbox_2d"], (SCALE, SCALE), extent)}
    return name, {key: value for key, value in converted.items() if index or key != "img_idx"}


def _stored_results(question: Question, turn: WrittenTurn) -> list[Result]:
    """Zooms are made again, as in a rollout. Other tools' results come from the row, if it holds them whole."""
    is_whole = all(isinstance(result, str) or result["image"] for result in turn.results)
    if not is_whole or all(name == ZOOM_TOOL for name, _ in turn.calls):
        return []
    try:
        return [item if isinstance(item, str) else View.whole(load_image(item["image"])) for item in turn.results]
    except IMAGE_ERRORS as error:
        raise InputError(f"question {question.id!r}: cannot read the image of a tool's result: {error}") from None


def _check_written(environment: Environment, script: Script) -> None:
    """As `_check_turns`, for written ones."""
    images: float = len(script.question.images)
    for number, turn in enumerate(script.written, 1):
        place = f"question {script.question.id!r}: turn {number} of its demonstration"
        if len(turn.calls) > MAX_CALLS_A_TURN or bool(turn.calls) != (number < len(script.written)):
            raise InputError(
                f"{place} has {len(turn.calls)} calls. The last has none, and others 1 to {MAX_CALLS_A_TURN}"
            )
        for name, arguments in turn.calls:
            _check_call(environment, place, name, arguments)
            index = arguments.get("img_idx", 0)
            if name == ZOOM_TOOL and not (isinstance(index, int | float) and 0 <= index < images):
                raise InputError(f"{place} zooms into image {index!r}, which the conversation does not have")
            images += 1 if name == ZOOM_TOOL else math.inf  # another tool may return any number


def _check_call(environment: Environment, place: str, name: object, arguments: object) -> None:
    tools = {schema["function"]["name"]: schema["function"]["parameters"] for schema in environment.toolbox.schemas}
    if not isinstance(name, str) or name not in tools:
        raise InputError(f"{place} calls {name!r}, which is not among the tools ({', '.join(tools)})")
    required, known = set(tools[name].get("required", ())), tools[name]["properties"].keys()
    if not isinstance(arguments, dict) or not required <= arguments.keys() <= known:
        raise InputError(f"{place} gives {name} {arguments!r:.100}, but it takes {', '.join(known)}")


def _check_turns(environment: Environment, script: Script) -> None:
    """Refuses recorded turns that would not replay. It opens no image and runs no tool, so it can check every row."""
    family, cycles = environment.family, 1
    for number, (text, _) in enumerate(script.turns, 1):
        place, reply = f"question {script.question.id!r}: turn {number} of its demonstration", family.read_reply(text)
        calls = family.read_calls(reply, environment.toolbox.schemas)
        for name, arguments, _ in calls:
            _check_call(environment, place, name, arguments)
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
