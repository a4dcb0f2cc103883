"""A trace file tallied in one pass, for summary.json and the report alike."""

from contextlib import suppress
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np

from rtwi_train.metrics.measures import Group
from rtwi_train.metrics.tally import Summary, Tally, model_groups, summarise_models
from rtwi_train.rtwi.voting import Unavailable, Vote, VoteOptions, vote

CURVES = {"offline": ("majority", "rtwi"), "online": ("majority", "asc", "rtwi")}

Entry = dict[str, object]  # a line in the report's list of questions


class ModelResults:
    """One model's figures, gathered a question at a time. Whole traces can be replayed in both modes."""

    def __init__(self, first: Group, options: VoteOptions) -> None:
        self.options = first.live or options
        modes = [self.options.mode] if first.live else dict.fromkeys([options.mode, "offline", "online"])
        self.tallies = {mode: Tally(replace(self.options, mode=mode)) for mode in modes}
        largest = 0 if first.live else options.budget or len(first.ballots)
        self.budgets = sorted({*(2**power for power in range(largest.bit_length())), largest} - {0})
        self._points = [point for mode in CURVES for point in product([mode], CURVES[mode], self.budgets)]
        self._outcomes: list[np.ndarray] = []

    def add(self, group: Group) -> Vote | None:
        """Count one question, and return its RTWI vote."""
        votes = {mode: tally.add(group) for mode, tally in self.tallies.items()}
        if group.first.ground_truth is not None:
            with suppress(Unavailable):  # too few traces: the question is in no point of the curves
                curve = [
                    vote(method, group.ballots, replace(self.options, mode=mode, budget=budget))
                    for mode, method, budget in self._points
                ]
                self._outcomes.append(np.array([[group.credit(point), point.tokens] for point in curve], float))
        return votes[self.options.mode].get("rtwi")

    def curves(self) -> dict[tuple[str, str, int], list[float]]:
        """Mean accuracy and tokens, by mode, method and budget. A failed verdict makes its accuracy NaN."""
        return dict(zip(self._points, np.mean(self._outcomes, axis=0).tolist(), strict=True)) if self._outcomes else {}


class Results:
    """Every model's figures, and an entry for each of its questions. No path gives no results."""

    def __init__(self, path: Path | None, options: VoteOptions) -> None:
        self.models: dict[str, ModelResults] = {}
        self.entries: dict[tuple[str, str | int], Entry] = {}
        tallies: dict[str, dict[str, Tally]] = {}
        for name, group in model_groups(path) if path else ():
            if name not in self.models:
                self.models[name] = ModelResults(group, options)
                for mode, tally in self.models[name].tallies.items():
                    tallies.setdefault(mode, {})[name] = tally
            self.entries[name, group.first.qid] = entry_for(name, group, self.models[name].add(group))
        self.by_mode = {mode: summarise_models(of_mode) for mode, of_mode in tallies.items()}
        self.summaries: dict[str, Summary] = next(iter(self.by_mode.values()), {})  # in the mode asked for


def entry_for(model: str, group: Group, result: Vote | None) -> Entry:
    """What the report lists about a question before it is opened."""
    return {
        "model": model,
        "qid": group.first.qid,
        "question": str(group.first.question)[:200],
        "category": group.first.category,
        "truth": group.first.ground_truth,
        "answer": result and result.answer,
        "correct": result and group.is_right(result),
        "right": sum(bool(ballot.correct) for ballot in group.ballots),
        "ungraded": sum(ballot.trace.verdict == "failed" for ballot in group.ballots),
        "traces": len(group.ballots),
    }
