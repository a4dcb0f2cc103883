"""RTWI's stage reliability and leap, shared by the reward and the voter."""

import math
from dataclasses import dataclass

import numpy as np

from rtwi_train.core.trace import Trace

ENTROPY_TOKENS = 10  # a token's entropy is that of the ten likeliest candidates, renormalised


class Stage:
    """The entropies of one stage, arranged so that reliability at any k is one look-up."""

    def __init__(self, entropy: np.ndarray) -> None:
        self.length = len(entropy)
        self._top_sums = np.sort(entropy)[::-1].cumsum()

    def reliability(self, k: int) -> float:
        """Minus the mean of the k largest entropies."""
        k = k if k < self.length else self.length  # a call to `min` would take a third of the time here
        return -self._top_sums.item(k - 1) / k

    def mean_of_top(self, share: float) -> float:
        """The mean of this share of the entropies, the largest. The share is under 1, and may end within a token."""
        whole, part = divmod(count := share * self.length, 1)
        before, after = self._top_sums.item(int(whole) - 1) if whole else 0.0, self._top_sums.item(int(whole))
        return (before + part * (after - before)) / count

    @property
    def mean_entropy(self) -> float:
        return -self.reliability(self.length)


@dataclass(frozen=True)
class Stages:
    """The last turn is reasoning; all earlier turns together are mining."""

    mining: Stage | None
    reasoning: Stage

    @classmethod
    def of(cls, trace: Trace) -> "Stages":
        entropy = np.fromiter(trace.entropy, np.float64, len(trace.entropy))
        *earlier, last = (entropy[first : end + 1] for first, end in trace.turn_boundaries)
        return cls(Stage(np.concatenate(earlier)) if earlier else None, Stage(last))

    def scores(self, k: int) -> tuple[float, float, float]:
        """Mining reliability, reasoning reliability and leap. The first and last are NaN without a mining stage."""
        reasoning = self.reasoning.reliability(k)
        if self.mining is None:
            return math.nan, reasoning, math.nan
        mining = self.mining.reliability(k)
        return mining, reasoning, leap(mining, reasoning)


def leap(mining: float, reasoning: float) -> float:
    return max(reasoning - mining, 0.0)
