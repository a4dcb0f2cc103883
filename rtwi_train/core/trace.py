"""Traces as plain data, and the trace file."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, fields
from math import isfinite
from pathlib import Path
from typing import Any, TextIO

from rtwi_train.core.errors import InputError
from rtwi_train.core.jsonl import parse_object, read_lines

FORMAT_VERSION = 1
CUT_OFF = ("turn_limit", "token_limit", "aborted")  # the other stop reasons are "answer" and "no_answer"


@dataclass
class Turn:
    """What the model wrote in one turn, and what its calls gave back."""

    text: str
    token_lengths: list[int] = field(default_factory=list)  # characters of the text, for each token
    call_spans: list[list[int]] = field(default_factory=list)  # [start, end) in the text, for each call
    boxes: list[list[int]] = field(default_factory=list)  # of the crops, in pixels of the question's image
    errors: list[str] = field(default_factory=list)


@dataclass
class Trace:
    """One attempt at a question. The per-token lists cover sampled tokens only."""

    qid: str | int
    idx: int
    question: str = ""
    ground_truth: str | None = None
    pred_answer: str | None = None
    turn_boundaries: list[list[int]] = field(default_factory=list)  # inclusive [first, last]
    entropy: list[float] = field(default_factory=list)
    # The fields above are the RTWI authors' format; ours follow.
    model: str | None = None
    control: str | None = None
    thinking: bool = False
    options: list[str] = field(default_factory=list)
    category: str | None = None
    cluster: str | None = None
    gold_boxes: list[list[float]] = field(default_factory=list)
    stop_reason: str | None = None
    verdict: str | None = None  # the judge's: "right", "wrong" or "failed". None: graded by rule
    group_size: int | None = None  # how many traces an evaluation wrote for the question
    live: dict[str, Any] | None = None  # the vote options of a live online run
    discarded_tokens: int = 0  # sampled ahead of this trace in a live run, and not needed
    turns: list[Turn] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    logprob: list[float] = field(default_factory=list)
    top20_logprob: list[float] = field(default_factory=list)  # mean over the 20 likeliest tokens
    vocab_logprob: list[float] = field(default_factory=list)  # mean over the whole vocabulary
    vocab_size: int | None = None
    confidences: list[float] = field(default_factory=list)  # of each cycle, in training with R-TAP
    rewards: dict[str, float] | None = None  # unweighted terms, in training
    reward: float | None = None
    advantage: float | None = None

    @property
    def finished(self) -> bool:
        return self.stop_reason not in CUT_OFF

    @property
    def answer(self) -> str | None:
        """The answer that counts: a trace that was cut off has none."""
        return self.pred_answer if self.finished else None

    @property
    def zoomed(self) -> bool:
        return any(turn.boxes for turn in self.turns)


def write_traces(file: TextIO, traces: Iterable[Trace]) -> None:
    for trace in traces:
        row = {"version": FORMAT_VERSION, **vars(trace), "turns": [vars(turn) for turn in trace.turns]}
        file.write(json.dumps(row, separators=(",", ":")) + "\n")
    file.flush()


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
    return tuple(found[1] if (found := pattern.search(line)) else None for pattern in _KEY_PATTERNS)


def _numbered_traces(path: Path) -> Iterator[tuple[int, Trace]]:
    trace = None
    for number, line in read_lines(path):
        try:
            trace = _parse(parse_object(line))
        except (ValueError, TypeError, OverflowError) as error:
            raise InputError(f"{path}, line {number}: {error}") from None
        yield number, trace
    if trace is None:
        raise InputError(f"{path}: holds no traces")


def _ordered(path: Path, traces: Iterable[Trace]) -> list[Trace]:
    group = sorted(traces, key=lambda trace: trace.idx)
    if len({trace.idx for trace in group}) < len(group):
        raise InputError(f"{path}: question {group[0].qid!r} has two traces with the same idx; are two runs mixed?")
    return group


_KEY_PATTERNS = [re.compile(rf'"{name}"\s*:\s*("(?:[^"\\]|\\.)*"|-?\d+)') for name in ("qid", "model")]
_FIELDS = {item.name for item in fields(Trace)}
_REQUIRED = ("qid", "idx", "pred_answer", "entropy", "turn_boundaries")
_TYPES: dict[str, Any] = {
    "qid": str | int,
    "idx": int,
    "entropy": list,
    "turn_boundaries": list,
    "options": list,
    "model": str | None,
    "category": str | None,
    "cluster": str | None,
    "gold_boxes": list,
    "discarded_tokens": int,
}


def _parse(row: dict[str, Any]) -> Trace:
    if row.get("version", FORMAT_VERSION) != FORMAT_VERSION:
        raise ValueError(f"trace format {row['version']!r} is not known to this release; upgrade rtwi-train")
    if missing := [name for name in _REQUIRED if name not in row]:
        raise ValueError(f"a trace needs {', '.join(missing)}")
    for name, expected in _TYPES.items():
        if name in row and not isinstance(row[name], expected):
            raise ValueError(f"{name} cannot be {row[name]!r:.40}")
    trace = Trace(**{name: value for name, value in row.items() if name in _FIELDS})
    trace.turns = [Turn(**turn) for turn in row.get("turns", [])]
    trace.options = [str(option) for option in trace.options]
    trace.pred_answer, trace.ground_truth = (
        None if value is None else str(value) for value in (trace.pred_answer, trace.ground_truth)
    )
    _check_tokens(trace)
    return trace


def _check_tokens(trace: Trace) -> None:
    try:
        numeric = isfinite(sum(trace.entropy))
    except TypeError:
        numeric = False
    if not numeric:
        raise ValueError("entropy must be a list of finite numbers")
    end = -1
    for turn in trace.turn_boundaries:
        match turn:
            case [int(first), int(last)] if end < first <= last < len(trace.entropy):
                end = last
            case _:
                raise ValueError(
                    f"turn {turn!r:.40} is not a [first, last] in order within {len(trace.entropy)} tokens"
                )
    if end < 0:
        raise ValueError("turn_boundaries is empty")
