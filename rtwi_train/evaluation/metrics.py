"""Accuracy and its uncertainty, from groups of traces."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np

from rtwi_train.answers import is_correct, same_answer
from rtwi_train.trace import Trace
from rtwi_train.voting import METHODS, Vote, VoteOptions

Summary = dict[str, Any]


@dataclass(frozen=True)
class Result:
    """What is kept of one question's traces."""

    model: str | None
    qid: str | int
    category: str | None
    votes: dict[str, Vote]
    accuracy: dict[str, float]  # pass@1, and 1 or 0 for each vote; empty without a ground truth
    traces: int
    tokens: int
    tool_traces: int
    stop_reasons: Counter[str]

    @classmethod
    def of(cls, group: list[Trace], options: VoteOptions, methods: Iterable[str] = METHODS) -> "Result":
        first = group[0]
        votes = {method: METHODS[method](group, options) for method in methods}
        right = {
            name: float(same_answer(vote.answer, first.ground_truth, first.options)) for name, vote in votes.items()
        }
        return cls(
            model=first.model,
            qid=first.qid,
            category=first.category,
            votes=votes,
            accuracy={} if first.ground_truth is None else {"pass@1": fmean(map(is_correct, group)), **right},
            traces=len(group),
            tokens=sum(len(trace.entropy) for trace in group),
            # The RTWI authors' files have no boxes, so there a second turn is the sign of a call.
            tool_traces=sum(trace.zoomed if trace.turns else len(trace.turn_boundaries) > 1 for trace in group),
            stop_reasons=Counter(trace.stop_reason for trace in group if trace.stop_reason),
        )


def summarise(results: Sequence[Result]) -> Summary:
    traces = sum(result.traces for result in results)
    by_category = defaultdict(list)
    for result in results:
        if result.category is not None:
            by_category[result.category].append(result)
    return {
        **_accuracy(results),
        "traces": traces,
        "tokens_per_trace": sum(result.tokens for result in results) / traces,
        "tool_rate": sum(result.tool_traces for result in results) / traces,
        "stop_reasons": dict(sum((result.stop_reasons for result in results), Counter())),
        "categories": {name: _accuracy(members) for name, members in sorted(by_category.items())},
    }


def _accuracy(results: Sequence[Result]) -> Summary:
    graded = [result.accuracy for result in results if result.accuracy]
    means = {name: fmean(each[name] for each in graded) for name in (graded[0] if graded else ())}
    intervals = {name: wilson_interval(mean, len(graded)) for name, mean in means.items()}
    return {**means, "intervals": intervals, "questions": len(results)}


def wilson_interval(share: float, count: int, z: float = 1.96) -> list[float]:
    """The 95% interval of a share of `count` questions."""
    centre = share + z**2 / (2 * count)
    spread = z * math.sqrt(share * (1 - share) / count + z**2 / (4 * count**2))
    return [min(max((centre + sign * spread) / (1 + z**2 / count), 0.0), 1.0) for sign in (-1, 1)]


def auroc(scores: np.ndarray, correct: np.ndarray) -> float:
    """The chance that a right trace outscores a wrong one, ties counting half. NaN scores are left out."""
    known = ~np.isnan(scores)
    right, wrong = scores[known & correct], np.sort(scores[known & ~correct])
    if not len(right) or not len(wrong):
        return math.nan
    beaten = np.searchsorted(wrong, right, "left") + np.searchsorted(wrong, right, "right")
    return float(beaten.mean() / (2 * len(wrong)))
