"""Whether reasoning reliability tells a group's good traces from its bad ones, measured as the run goes."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

HALF_LIFE = 256  # groups
SIGNIFICANT = 2.0  # standard errors
ENOUGH_GROUPS = 128  # to say that there is no signal


class Products(NamedTuple):
    """Sums over one group's traces, of their ranks x and their outcomes y, both centred."""

    xx: float
    xy: float
    yy: float

    @classmethod
    def of(cls, ranks: np.ndarray, outcomes: np.ndarray) -> "Products":
        if len(ranks) < 2:
            return cls(0.0, 0.0, 0.0)
        x, y = ranks - ranks.mean(), (outcomes - outcomes.mean()) * (len(set(outcomes)) > 1)
        return cls(float(x @ x), float(x @ y), float(y @ y))


@dataclass
class Signal:
    """A regression of the outcome on the rank, within groups. It forgets old groups, as the model changes."""

    xx: float = 0.0
    xy: float = 0.0
    yy: float = 0.0
    variance: float = 0.0  # of xy, if the ranks said nothing
    groups: int = 0

    def add(self, group: Products) -> None:
        kept = 0.5 ** (1 / HALF_LIFE)
        self.xx, self.xy, self.yy = kept * self.xx + group.xx, kept * self.xy + group.xy, kept * self.yy + group.yy
        self.variance = kept**2 * self.variance + group.xy**2
        self.groups += 1

    @property
    def correlation(self) -> float:
        return self.xy / math.sqrt(self.xx * self.yy) if self.xx * self.yy else math.nan

    @property
    def slope(self) -> float:
        """Shrunk by its uncertainty, and exactly 0 unless it is significantly above 0."""
        if self.xy <= SIGNIFICANT * math.sqrt(self.variance):
            return 0.0
        return self.xy / self.xx * (1 - SIGNIFICANT**2 * self.variance / self.xy**2)
