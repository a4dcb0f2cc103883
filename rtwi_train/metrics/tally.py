"""Measures of many questions, and their summary. A question takes a few hundred bytes here."""

import math
import re
import sys
from array import array
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rtwi_train.core.errors import InputError
from rtwi_train.core.trace_files import read_groups
from rtwi_train.metrics.measures import SCORES, Group
from rtwi_train.metrics.statistics import auroc, known_mean, paired_difference, wilson_interval
from rtwi_train.rtwi.voting import METHODS, Unavailable, Vote, VoteOptions, vote

Summary = dict[str, Any]
_COUNTS = ("traces", "judged", "ungraded", "discarded_tokens")
_MEANS = ("format_rate", "tokens_per_trace", "cycles", "oops", "tool_rate", "call_entropy_share")


class _Row(NamedTuple):
    category: str | None
    cluster: str | int
    values: "array[float]"  # in the order of the tally's names; it may be shorter
    scores: bytes


class Tally:
    """One model under one set of vote options."""

    def __init__(self, options: VoteOptions, methods: Iterable[str] | None = None) -> None:
        self.options, self._required = options, methods is not None
        self.methods = list(METHODS if methods is None else methods)
        self.unavailable: dict[str, str] = {}  # methods that nobody asked for by name, and why they were left out
        self.estimated = False
        self.grader: str | None = None
        self._names: dict[str, int] = {}
        self._rows: dict[str | int, _Row] = {}

    def add(self, group: Group) -> dict[str, Vote]:
        """Count one question, and return each method's vote on it."""
        votes, measures = {}, dict(group.trace_measures)
        for method in list(self.methods):
            try:
                votes[method] = vote(method, group.ballots, self.options)
            except Unavailable as error:
                if self._required or len(self.methods) == 1:
                    raise Unavailable(f"{method}: {error}") from None
                self.methods.remove(method)
                self.unavailable[method] = str(error)
            else:
                measures |= group.vote_measures(method, votes[method], self.options)
        for name in measures:
            self._names.setdefault(name, len(self._names))
        first, values = group.first, array("d", [measures.get(name, math.nan) for name in self._names])
        category = first.category and sys.intern(first.category)
        self._rows[first.qid] = _Row(category, first.cluster or first.qid, values, group.score_table.tobytes())
        self.estimated |= group.live is not None
        self.grader = first.grader
        return votes

    def column(self, name: str, qids: Iterable[str | int] | None = None) -> np.ndarray:
        at = self._names.get(name, sys.maxsize)
        rows = self._rows.values() if qids is None else map(self._rows.get, qids)
        return np.array([row.values[at] if row and at < len(row.values) else math.nan for row in rows])

    @property
    def qids(self) -> list[str | int]:
        return list(self._rows)

    def scores(self, qids: Sequence[str | int]) -> np.ndarray:
        """(traces, 4): the questions' `Group.score_table`s. Empty while any verdict is missing."""
        tables = [] if self.column("ungraded", qids).any() else [self._rows[qid].scores for qid in qids]
        return np.frombuffer(b"".join(tables), np.float32).reshape(-1, 4)

    def summary(self) -> Summary:
        by_category = defaultdict(list)
        for qid, row in self._rows.items():
            # "Reasoning/Ordering" also counts under "Reasoning".
            for name in {row.category, row.category.partition("/")[0]} if row.category else ():
                by_category[name].append(qid)
        stops = {name[5:]: int(np.nansum(self.column(name))) for name in self._names if name.startswith("stop/")}
        return {
            **self._summarise(self.qids),
            "mode": self.options.mode,
            "grader": self.grader,
            "token_saving_is_estimated": self.estimated,
            "stop_reasons": stops,
            "unavailable": self.unavailable,
            "categories": {name: self._summarise(qids) for name, qids in sorted(by_category.items())},
        }

    def difference_from(self, other: "Tally") -> Summary:
        """Paired over the questions that both have."""
        names = ["pass@1", "any_format", *(method for method in self.methods if method in other.methods)]
        qids, clusters = self.qids, self._clusters(self.qids)
        return {
            name: paired_difference(self._graded(name, qids) - other._graded(name, qids), clusters) for name in names
        }

    def _graded(self, name: str, qids: Sequence[str | int]) -> np.ndarray:
        """An accuracy for each question, or for none if a failed verdict leaves any open: the rest would be biased."""
        low, high = self.column(name, qids), self.column(f"{name}/high", qids)
        return low * math.nan if (low < high).any() else low

    def _clusters(self, qids: Sequence[str | int]) -> np.ndarray:
        return np.array([hash(self._rows[qid].cluster) for qid in qids])

    def _summarise(self, qids: Sequence[str | int]) -> Summary:
        clusters, scores = self._clusters(qids), self.scores(qids)
        summary: Summary = {"intervals": {}, "bounds": {}}
        for name in [*(name for name in self._names if re.fullmatch(r"pass@\d+", name)), "any_format", *self.methods]:
            values = self.column(name, qids)
            low, high = known_mean(values), known_mean(self.column(f"{name}/high", qids))
            if low < high:
                summary["bounds"][name] = [low, high]
            elif count := len(np.unique(clusters[~np.isnan(values)])):
                summary[name], summary["intervals"][name] = low, wilson_interval(low, count)
        return {
            **summary,
            "questions": len(qids),
            **{name: int(self.column(name, qids).sum()) for name in _COUNTS},
            **{name: self._mean(name, qids) for name in _MEANS},
            "grounded": self._grounded(qids),
            "auroc": {name: _number(auroc(scores[:, at], scores[:, 3])) for at, name in enumerate(SCORES)},
            "methods": {method: self._summarise_method(method, qids, clusters) for method in self.methods},
        }

    def _summarise_method(self, method: str, qids: Sequence[str | int], clusters: np.ndarray) -> Summary:
        tokens = self.column(f"{method}/tokens", qids)
        differences = self._graded(method, qids) - self._graded("majority", qids)
        return {
            "tokens_per_question": float(tokens.mean()),
            "token_saving": float(1 - tokens.sum() / self.column("tokens_full", qids).sum()),
            **{name: self._mean(f"{method}/{name}", qids) for name in ("miou", "cue_consistency")},
            "vs_majority": None if method == "majority" else paired_difference(differences, clusters),
        }

    def _grounded(self, qids: Sequence[str | int]) -> float | None:
        """Of the right traces of questions with gold boxes, the share whose crops held them all."""
        right, held = (np.nansum(self.column(name, qids)) for name in ("right_with_boxes", "right_and_held"))
        return float(held / right) if right and not self.column("ungraded", qids).any() else None

    def _mean(self, name: str, qids: Sequence[str | int]) -> float | None:
        return _number(known_mean(self.column(name, qids)))


def summarise_models(tallies: dict[str, Tally]) -> dict[str, Summary]:
    """Each model's summary. All but the first also say how they differ from it."""
    first = next(iter(tallies.values()))
    return {
        name: tally.summary() | ({} if tally is first else {"vs_first": tally.difference_from(first)})
        for name, tally in tallies.items()
    }


def require_graded(summaries: Mapping[str, Summary]) -> None:
    """Fail if the judge still owes verdicts. Call it once the summaries have been shown or saved."""
    owed = [
        f"{summary['ungraded']} traces of {name!r}"
        + (" (pass@1 is {:.1%} to {:.1%})".format(*bounds) if (bounds := summary["bounds"].get("pass@1")) else "")
        for name, summary in summaries.items()
        if summary["ungraded"]
    ]
    if owed:
        raise InputError(f"the judge failed on {', '.join(owed)}. Run the evaluation again to finish the grading")


def model_groups(path: Path) -> Iterable[tuple[str, Group]]:
    """The groups of a trace file, each with the name of its model."""
    return ((traces[0].model or path.name, Group(traces)) for traces in read_groups(path))


def _number(value: float) -> float | None:
    return None if math.isnan(value) else value
