"""Noticing that training without answers has collapsed. Its rewards can rise while the model gets worse."""

from collections import Counter
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

WINDOW = 128  # questions that are judged together
HEALTHY, COLLAPSED = 0.5, 0.25  # shares of a figure's value in the first window
LEAST_SHARE = 0.2  # a share that starts lower is too noisy to watch
LEAST_DISSENTERS = 32  # in a window, for their doubt to be known
MEANINGS = {
    "other_answers": "the share of questions whose vote is not the commonest answer",
    "doubt": "the doubt of the traces that lose their vote",
    "tool_rate": "the share of traces that call a tool",
}


class Sighting(NamedTuple):
    """Of one group."""

    answer: str | None  # that it voted for
    doubts: list[float]  # of the traces that gave another answer. A model that knows what it does not know has some
    tool_rate: float


@dataclass
class Windows:
    """Compares each window of questions with the first."""

    first: dict[str, float] = field(default_factory=dict)
    latest: dict[str, float] = field(default_factory=dict)
    filling: list[Sighting] = field(default_factory=list)

    def add(self, batch: list[Sighting]) -> bool:
        """Returns whether this completes a window."""
        self.filling += batch
        if len(self.filling) < WINDOW:
            return False
        self.latest, self.filling = _figures(self.filling), []
        self.first = self.latest | self.first
        return True

    def fallen_below(self, share: float) -> list[str]:
        """A description of each figure that is now under this share of its first value."""
        return [
            f"{MEANINGS[name]} fell from {self.first[name]:.2g} to {value:.2g}"
            for name, value in self.latest.items()
            if value < share * self.first[name] and (name == "doubt" or self.first[name] >= LEAST_SHARE)
        ]


def _figures(window: list[Sighting]) -> dict[str, float]:
    answers, doubts, tool_rates = zip(*window, strict=True)
    dissent = [doubt for of_group in doubts for doubt in of_group]
    figures = {"other_answers": 1 - max(Counter(answers).values()) / len(window), "tool_rate": fmean(tool_rates)}
    return figures | ({"doubt": fmean(dissent)} if len(dissent) >= LEAST_DISSENTERS else {})
