"""Measures of many questions, and their summary. A question takes a few hundred bytes here."""

import math
import sys
from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rtwi_train.core.trace import read_groups
from rtwi_train.metrics.measures import SCORES, Group
from rtwi_train.metrics.statistics import auroc, known_mean, paired_difference, wilson_interval
from rtwi_train.rtwi.voting import METHODS, Unavailable, Vote, VoteOptions, vote

Summary = dict[str, Any]
_MEANS = ("tokens_per_trace", "cycles", "oops", "tool_rate", "call_entropy_share")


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
        self._names: dict[str, int] = {}
        self._rows: dict[str | int, _Row] = {}

    def add(self, group: Group) -> dict[str, Vote]:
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
        return votes

    def column(self, name: str, qids: Iterable[str | int] | None = None) -> np.ndarray:
        at = self._names.get(name, sys.maxsize)
        rows = self._rows.values() if qids is None else map(self._rows.get, qids)
        return np.array([row.values[at] if row and at < len(row.values) else math.nan for row in rows])

    @property
    def qids(self) -> list[str | int]:
        return list(self._rows)

    def scores(self, qids: Iterable[str | int]) -> np.ndarray:
        return np.frombuffer(b"".join(self._rows[qid].scores for qid in qids), np.float32).reshape(-1, 4)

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
            "token_saving_is_estimated": self.estimated,
            "stop_reasons": stops,
            "unavailable": self.unavailable,
            "categories": {name: self._summarise(qids) for name, qids in sorted(by_category.items())},
        }

    def difference_from(self, other: "Tally") -> Summary:
        """Paired over the questions that both have."""
        names = ["pass@1", *(method for method in self.methods if method in other.methods)]
        clusters = self._clusters(self.qids)
        return {name: paired_difference(self.column(name) - other.column(name, self.qids), clusters) for name in names}

    def _clusters(self, qids: Sequence[str | int]) -> np.ndarray:
        return np.array([hash(self._rows[qid].cluster) for qid in qids])

    def _summarise(self, qids: Sequence[str | int]) -> Summary:
        clusters, scores = self._clusters(qids), self.scores(qids)
        summary: Summary = {"intervals": {}}
        for name in [*(name for name in self._names if name.startswith("pass@")), *self.methods]:
            values = self.column(name, qids)
            if count := len(np.unique(clusters[~np.isnan(values)])):
                summary[name] = known_mean(values)
                summary["intervals"][name] = wilson_interval(summary[name], count)
        return {
            **summary,
            "questions": len(qids),
            **{name: int(self.column(name, qids).sum()) for name in ("traces", "ungraded", "discarded_tokens")},
            **{name: self._mean(name, qids) for name in _MEANS},
            "auroc": {name: _number(auroc(scores[:, at], scores[:, 3])) for at, name in enumerate(SCORES)},
            "methods": {method: self._summarise_method(method, qids, clusters) for method in self.methods},
        }

    def _summarise_method(self, method: str, qids: Sequence[str | int], clusters: np.ndarray) -> Summary:
        tokens = self.column(f"{method}/tokens", qids)
        differences = self.column(method, qids) - self.column("majority", qids)
        return {
            "tokens_per_question": float(tokens.mean()),
            "token_saving": float(1 - tokens.sum() / self.column("tokens_full", qids).sum()),
            **{name: self._mean(f"{method}/{name}", qids) for name in ("miou", "cue_consistency")},
            "vs_majority": None if method == "majority" else paired_difference(differences, clusters),
        }

    def _mean(self, name: str, qids: Sequence[str | int]) -> float | None:
        return _number(known_mean(self.column(name, qids)))


def summarise_models(tallies: dict[str, Tally]) -> dict[str, Summary]:
    """Each model's summary. All but the first also say how they differ from it."""
    first = next(iter(tallies.values()))
    return {
        name: tally.summary() | ({} if tally is first else {"vs_first": tally.difference_from(first)})
        for name, tally in tallies.items()
    }


def model_groups(path: Path) -> Iterable[tuple[str, Group]]:
    """The groups of a trace file, each with the name of its model."""
    return ((traces[0].model or path.name, Group(traces)) for traces in read_groups(path))


def _number(value: float) -> float | None:
    return None if math.isnan(value) else value
