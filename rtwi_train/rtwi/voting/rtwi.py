"""RTWI's calibration, filter, weights and abort rule, and the paper's ablations. docs/method.md defines them."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np

from rtwi_train.rtwi.reliability import Stage, Stages, leap
from rtwi_train.rtwi.voting.ballot import Ballot
from rtwi_train.rtwi.voting.election import Weighted

K_WITHOUT_MINING = 32


@dataclass(frozen=True)
class Calibration:
    k: int
    eta_mining: float | None  # None when no calibration trace has a mining stage
    eta_reasoning: float

    @classmethod
    def fit(cls, traces: Sequence[Stages], alpha: float) -> "Calibration":
        k = fit_k(traces)
        mining = [trace.mining.reliability(k) for trace in traces if trace.mining]
        reasoning = [trace.reasoning.reliability(k) for trace in traces]
        return cls(k, float(np.quantile(mining, alpha)) if mining else None, float(np.quantile(reasoning, alpha)))

    @property
    def mining_threshold(self) -> float:
        return self.eta_reasoning if self.eta_mining is None else self.eta_mining


def fit_k(traces: Sequence[Stages]) -> int:
    """The smallest of ten candidates that best separates the two stages."""
    pairs: list[tuple[Stage, Stage]] = [(trace.mining, trace.reasoning) for trace in traces if trace.mining]
    if not pairs:
        return K_WITHOUT_MINING
    lengths = [mining.length + reasoning.length for mining, reasoning in pairs]
    low = max(1, int(0.1 * fmean(lengths)))
    high = max(min(int(0.4 * fmean(lengths)), min(lengths)), low + 1)
    candidates: list[int] = np.linspace(low, high, 10).astype(int).tolist()
    return max(candidates, key=lambda k: sum(last.reliability(k) - first.reliability(k) for first, last in pairs))


class TurnWatch:
    """Follows one turn's entropies, token by token while sampling or all at once in a replay."""

    def __init__(self, k: int, threshold: float) -> None:
        self._k, self._limit = k, -threshold * k + 1e-9  # so that rounding cannot abort a turn at the threshold
        self._largest: list[float] = []
        self._total = 0.0

    def __call__(self, entropies: Sequence[float]) -> int | None:
        """How many of these tokens it takes for the turn to become unreliable; None if it does not."""
        largest, filled = self._largest, entropies[: self._k - len(self._largest)]
        if len(largest) < self._k:
            largest += filled
            if len(largest) < self._k:
                return None
            self._total = sum(largest)
            if self._total > self._limit:
                return len(filled)
            heapq.heapify(largest)
        smallest = largest[0]
        for count, entropy in enumerate(entropies[len(filled) :], len(filled) + 1):
            if entropy > smallest:
                self._total += entropy - heapq.heapreplace(largest, entropy)
                if self._total > self._limit:
                    return count
                smallest = largest[0]
        return None


class RTWI(Weighted):
    def calibrate(self) -> None:
        self.calibration = Calibration.fit([ballot.stages for ballot in self.pool], self.options.alpha)
        self._tau = self.options.tau or (0.1 if self.pool[0].trace.thinking else 1.0)

    def watch(self) -> TurnWatch:
        return TurnWatch(self.calibration.k, self.calibration.mining_threshold)

    def abort_point(self, ballot: Ballot) -> int | None:
        turns, stages, calibration = ballot.trace.turn_boundaries, ballot.stages, self.calibration
        for first, last in turns:
            stage = stages.mining if stages.mining and first < turns[-1][0] else stages.reasoning
            if stage.reliability(calibration.k) >= calibration.mining_threshold:
                continue  # no part of a stage is less reliable than the whole
            if count := self.watch()(ballot.trace.entropy[first : last + 1]):
                return first + count
        return None

    def objection(self, ballot: Ballot) -> str | None:
        stages, calibration = ballot.stages, self.calibration
        if stages.mining and stages.mining.reliability(calibration.k) < calibration.mining_threshold:
            return "unreliable mining"
        return (
            "unreliable reasoning" if stages.reasoning.reliability(calibration.k) < calibration.eta_reasoning else None
        )

    def log_weights(self, ballots: Sequence[Ballot]) -> list[float]:
        return [self._exponent(*self._leap_and_size(ballot.stages)) / self._tau for ballot in ballots]

    def details(self) -> dict[str, Any]:
        return vars(self.calibration)

    def _leap_and_size(self, stages: Stages) -> tuple[float, float]:
        calibration = self.calibration
        reasoning = stages.reasoning.reliability(calibration.k)
        if stages.mining is None:
            return leap(calibration.mining_threshold, calibration.eta_reasoning), abs(2 * reasoning) + 1e-6
        mining = stages.mining.reliability(calibration.k)
        return leap(mining, reasoning), abs(mining + reasoning) + 1e-6

    def _exponent(self, gap: float, size: float) -> float:
        return gap / size


class NoFilter(RTWI):
    def abort_point(self, ballot: Ballot) -> None:
        return None

    def objection(self, ballot: Ballot) -> None:
        return None


class NoWeightedVote(RTWI):
    """The weights still decide when to stop: in the paper this variant saves exactly the default's tokens."""

    def final_log_weights(self, kept: Sequence[Ballot]) -> list[float]:
        return [0.0] * len(kept)


class NoReliability(RTWI):
    def _exponent(self, gap: float, size: float) -> float:
        return gap


class NoLeap(RTWI):
    def _exponent(self, gap: float, size: float) -> float:
        return 1 / size
