"""A trace file tallied in one pass, for summary.json and the report alike."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np

from rtwi_train.data.images import Spool
from rtwi_train.evaluation.entries import Entry
from rtwi_train.evaluation.folder import read_manifest
from rtwi_train.metrics.measures import Group
from rtwi_train.metrics.tally import Summary, Tally, model_groups, summarise_models
from rtwi_train.rtwi.voting import Unavailable, Vote, VoteOptions, vote

CURVES = {"offline": ("majority", "rtwi"), "online": ("majority", "asc", "rtwi")}


class ModelResults:
    """One model's figures, gathered a question at a time. Whole traces can be replayed in both modes."""

    def __init__(self, first: Group, options: VoteOptions) -> None:
        self.options, self.control = first.live or options, first.first.control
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
                curve = self._curve_votes(group, votes)
                self._outcomes.append(np.array([[group.credit(point), point.tokens] for point in curve], float))
        return votes[self.options.mode].get("rtwi")

    def curves(self) -> dict[tuple[str, str, int], list[float]]:
        """Mean accuracy and tokens, by mode, method and budget. A failed verdict makes its accuracy NaN."""
        return dict(zip(self._points, np.mean(self._outcomes, axis=0).tolist(), strict=True)) if self._outcomes else {}

    def _curve_votes(self, group: Group, tallied: dict[str, dict[str, Vote]]) -> Iterator[Vote]:
        """The vote at each point of the curves. None is held twice."""
        whole = self.options.budget or len(group.ballots)
        known = {(mode, method, whole): tallied[mode][method] for mode in tallied for method in tallied[mode]}
        for mode, method, budget in self._points:
            if method == "majority" or (method == "rtwi" and budget <= self.options.warmup):
                mode = "offline"  # the same vote, since it reads every trace either way
            if (point := (mode, method, budget)) not in known:
                known[point] = vote(method, group.ballots, replace(self.options, mode=mode, budget=budget))
            yield known[point]


class Results:
    """Every model's figures, and an entry for each of its questions. No path gives no results."""

    def __init__(self, path: Path | None, options: VoteOptions) -> None:
        self.models: dict[str, ModelResults] = {}
        self.entries: list[Entry] = []
        self.described = read_manifest(path.parent).get("models", {}) if path else {}  # adapters and settings
        tallies: dict[str, dict[str, Tally]] = {}
        spool = Spool()
        for name, group in model_groups(path) if path else ():
            if name not in self.models:
                self.models[name] = ModelResults(group, options)
                for mode, tally in self.models[name].tallies.items():
                    tallies.setdefault(mode, {})[name] = tally
            self.entries.append(Entry.of(name, group, self.models[name].add(group), spool))
        self.by_mode = {mode: summarise_models(of_mode) for mode, of_mode in tallies.items()}
        for mode, of_mode in tallies.items():
            for name, summary in self.by_mode[mode].items():
                if (plain := self._without_control(name)) and plain in of_mode:
                    summary |= {"compared_with": plain, "vs_own_model": of_mode[name].difference_from(of_mode[plain])}
                elif "vs_first" in summary:
                    summary["compared_with"] = next(iter(of_mode))
        self.summaries: dict[str, Summary] = next(iter(self.by_mode.values()), {})  # in the mode asked for

    def _without_control(self, name: str) -> str | None:
        """For a model under a control, the name of the same model without it."""
        if not (control := self.models[name].control):
            return None
        if name not in self.described:  # a trace file without its run.json
            return name.removesuffix(f" ({control})") if name.endswith(f" ({control})") else None
        names = {(model["adapter"], model["control"]): other for other, model in self.described.items()}
        return names.get((self.described[name]["adapter"], None))
