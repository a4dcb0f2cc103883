"""RTWI's stage reliability and leap, shared by the reward and the voter."""

from dataclasses import dataclass

import numpy as np

from rtwi_train.trace import Trace

ENTROPY_TOKENS = 10  # a token's entropy is that of the ten likeliest candidates, renormalised


class Stage:
    """The entropies of one stage, arranged so that reliability at any k is one look-up."""

    def __init__(self, entropy: list[float]) -> None:
        self.length = len(entropy)
        self._top_sums = np.sort(np.array(entropy, dtype=np.float64))[::-1].cumsum()

    def reliability(self, k: int) -> float:
        """Minus the mean of the k largest entropies."""
        k = min(k, self.length)
        return -float(self._top_sums[k - 1]) / k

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
        *earlier, last = (trace.entropy[first : end + 1] for first, end in trace.turn_boundaries)
        mining = [value for turn in earlier for value in turn]
        return cls(Stage(mining) if mining else None, Stage(last))


def leap(mining: float, reasoning: float) -> float:
    return max(reasoning - mining, 0.0)
