"""Traces as plain data, and the trace file."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, fields
from itertools import groupby
from math import isfinite
from pathlib import Path
from typing import Any, TextIO

from rtwi_train.errors import InputError
from rtwi_train.jsonl import parse_object, read_lines

FORMAT_VERSION = 1
CUT_OFF = ("turn_limit", "token_limit")  # the other stop reasons are "answer" and "no_answer"


@dataclass
class Turn:
    """What the model wrote in one turn, and what its calls gave back."""

    text: str
    calls: int = 0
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
    thinking: bool = False
    options: list[str] = field(default_factory=list)
    category: str | None = None
    stop_reason: str | None = None
    turns: list[Turn] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    logprob: list[float] = field(default_factory=list)
    top20_logprob: list[float] = field(default_factory=list)  # mean over the 20 likeliest tokens
    vocab_logprob: list[float] = field(default_factory=list)  # mean over the whole vocabulary
    vocab_size: int | None = None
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
    trace = None
    for number, line in read_lines(path):
        try:
            trace = _parse(parse_object(line))
        except (ValueError, TypeError, OverflowError) as error:
            raise InputError(f"{path}, line {number}: {error}") from None
        yield trace
    if trace is None:
        raise InputError(f"{path}: holds no traces")


def group_key(trace: Trace) -> tuple[str | None, str | int]:
    return trace.model, trace.qid


def read_groups(path: Path) -> Iterator[list[Trace]]:
    """Each question's traces in `idx` order, holding one question at a time.

    A question whose lines are scattered comes again at the end, whole: keep the last group for each key.
    """
    seen, scattered = set(), set()
    for key, run in groupby(read_traces(path), group_key):
        if key in seen:
            scattered.add(key)
        else:
            seen.add(key)
            yield _ordered(path, run)
    if scattered:
        groups = defaultdict(list)
        for trace in read_traces(path):
            if group_key(trace) in scattered:
                groups[group_key(trace)].append(trace)
        yield from (_ordered(path, group) for group in groups.values())


def _ordered(path: Path, traces: Iterable[Trace]) -> list[Trace]:
    group = sorted(traces, key=lambda trace: trace.idx)
    if len({trace.idx for trace in group}) < len(group):
        raise InputError(f"{path}: question {group[0].qid!r} has two traces with the same idx; are two runs mixed?")
    return group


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
