"""Trace files: JSON Lines in the RTWI authors' format, with more fields. docs/formats.md lists them."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any, TextIO

from pydantic import BaseModel, FiniteFloat, StrictInt, StrictStr, ValidationError
from pydantic_core import from_json

from rtwi_train.core.errors import InputError
from rtwi_train.core.files import replacing
from rtwi_train.core.jsonl import parse_object, read_lines
from rtwi_train.core.question import Question
from rtwi_train.core.trace import Provenance, Scoring, Trace, Turn

FORMAT_VERSION = 1

_OF_QUESTION = ("qid", "question", "ground_truth", "options", "category", "cluster", "gold_boxes")
_SAMPLED = [item.name for item in fields(Trace) if item.name not in ("asked", "provenance", "scoring")]
_PARTS = [_SAMPLED, *([item.name for item in fields(kind)] for kind in (Provenance, Scoring))]
_KEY_PATTERNS = [re.compile(rf'"{name}"\s*:\s*("(?:[^"\\]|\\.)*"|-?\d+)') for name in ("qid", "model")]


class _Line(BaseModel, coerce_numbers_to_str=True, defer_build=True):
    """The fields that every vote relies on. A baseline checks the per-token lists that it needs itself."""

    qid: StrictInt | StrictStr
    idx: StrictInt
    pred_answer: object
    entropy: list[FiniteFloat]
    turn_boundaries: list[list[StrictInt]]
    question: object = ""
    ground_truth: object = None
    options: list[str] = []
    category: str | None = None
    cluster: str | None = None
    gold_boxes: list[list[int | float]] = []
    other_answers: tuple[str, ...] = ()
    model: str | None = None
    discarded_tokens: int = 0


def write_traces(file: TextIO, traces: Iterable[Trace]) -> None:
    names = [*_OF_QUESTION, *(name for part in _PARTS for name in part)]
    for trace in traces:
        row = {"version": FORMAT_VERSION, **{name: getattr(trace, name) for name in names}}
        row |= {"other_answers": trace.asked.other_answers} if trace.asked.other_answers else {}
        file.write(json.dumps(row, separators=(",", ":"), default=_turn_fields) + "\n")
    file.flush()


def _turn_fields(turn: Turn) -> dict[str, object]:
    """Earlier releases refuse a turn with a field that they do not know."""
    return {name: value for name, value in vars(turn).items() if value or name not in ("box_images", "results")}


def save_traces(path: Path, traces: Iterable[Trace]) -> None:
    with replacing(path) as file:
        write_traces(file, traces)


def read_traces(path: Path) -> Iterator[Trace]:
    return (trace for _, trace in _numbered_traces(path))


def read_groups(path: Path) -> Iterator[list[Trace]]:
    """Each question's traces in `idx` order. Lines may come in any order; only unfinished questions are held."""
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not a file")
    # Finding where each question ends costs a tenth of parsing.
    last_lines = set({_quick_key(line): number for number, line in read_lines(path)}.values())
    held: dict[tuple[str | None, str | int], list[Trace]] = {}
    finished = set()
    for number, trace in _numbered_traces(path):
        if (key := (trace.model, trace.qid)) in finished:
            raise InputError(f"{path}, line {number}: question {trace.qid!r} comes again; sort the file by qid")
        held.setdefault(key, []).append(trace)
        if number in last_lines:
            finished.add(key)
            yield _ordered(path, held.pop(key))
    yield from (_ordered(path, group) for group in held.values())


def _quick_key(line: str) -> tuple[str | None, ...]:
    """A line's qid and model, found without parsing it."""
    return tuple(found[1] if (found := pattern.search(line)) else None for pattern in _KEY_PATTERNS)


def _numbered_traces(path: Path) -> Iterator[tuple[int, Trace]]:
    trace = None
    for number, line in read_lines(path):
        try:
            trace = _parse(_decode(line))
        except (ValueError, TypeError, OverflowError) as error:
            raise InputError(f"{path}, line {number}: {error}") from None
        yield number, trace
    if trace is None:
        raise InputError(f"{path}: holds no traces")


def _decode(line: str) -> dict[str, Any]:
    """pydantic reads numbers twice as fast as `json`, which in turn takes half an emoji, and words our errors."""
    with suppress(ValueError):
        if isinstance(row := from_json(line), dict):
            return row
    return parse_object(line)


def _ordered(path: Path, traces: Iterable[Trace]) -> list[Trace]:
    group = sorted(traces, key=lambda trace: trace.idx)
    if len({trace.idx for trace in group}) < len(group):
        raise InputError(f"{path}: question {group[0].qid!r} has two traces with the same idx; are two runs mixed?")
    return group


def _parse(row: dict[str, Any]) -> Trace:
    if row.get("version", FORMAT_VERSION) != FORMAT_VERSION:
        raise ValueError(f"trace format {row['version']!r} is not known to this release; upgrade rtwi-train")
    try:
        row |= vars(_Line.model_validate(row))
    except ValidationError as error:
        if missing := [str(problem["loc"][0]) for problem in error.errors() if problem["type"] == "missing"]:
            raise ValueError(f"a trace needs {', '.join(missing)}") from None
        first = error.errors()[0]
        raise ValueError(f"{first['loc'][0]} cannot hold {first['input']!r:.40}: {first['msg'].lower()}") from None
    text, truth, answer = (
        None if row[name] is None else str(row[name]) for name in ("question", "ground_truth", "pred_answer")
    )
    about = row["options"], row["category"], row["gold_boxes"], None, row["cluster"], row["other_answers"]
    asked = Question(row["qid"], None, text or "", truth or "", *about)
    row |= {"pred_answer": answer, "turns": [Turn(**turn) for turn in row.get("turns", [])]}
    sampled, provenance, scoring = ({name: row[name] for name in names if name in row} for names in _PARTS)
    trace = Trace(asked, **sampled, provenance=Provenance(**provenance), scoring=Scoring(**scoring))
    _check_turns(trace)
    return trace


def _check_turns(trace: Trace) -> None:
    end = -1
    for turn in trace.turn_boundaries:
        match turn:
            case [first, last] if end < first <= last < len(trace.entropy):
                end = last
            case _:
                raise ValueError(
                    f"turn {turn!r:.40} is not a [first, last] in order within {len(trace.entropy)} tokens"
                )
    if end < 0:
        raise ValueError("turn_boundaries is empty")
