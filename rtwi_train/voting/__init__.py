"""Choosing one answer from a question's traces."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from rtwi_train.answers import normalise
from rtwi_train.errors import InputError
from rtwi_train.reliability import Stages
from rtwi_train.trace import Trace
from rtwi_train.voting.rtwi import Calibration


@dataclass(frozen=True)
class VoteOptions:
    alpha: float = 0.4
    tau: float | None = None  # None: 0.1 for Thinking models and 1.0 otherwise

    def __post_init__(self) -> None:
        if not 0 <= self.alpha <= 1:
            raise InputError(f"alpha must be from 0 to 1, not {self.alpha}")
        if self.tau is not None and not self.tau > 0:
            raise InputError(f"tau must be above 0, not {self.tau}")


@dataclass(frozen=True)
class Vote:
    answer: str | None
    details: dict[str, Any] = field(default_factory=dict)


def majority(group: list[Trace], options: VoteOptions) -> Vote:
    return Vote(_heaviest(group, dict.fromkeys(_answered(group), 0.0)))


def rtwi(group: list[Trace], options: VoteOptions) -> Vote:
    tau = options.tau or (0.1 if group[0].thinking else 1.0)
    stages = [Stages.of(trace) for trace in group]
    calibration = Calibration.fit(stages, options.alpha)
    kept = [index for index in _answered(group) if calibration.keeps(stages[index])]
    answer = _heaviest(group, {index: calibration.log_weight(stages[index], tau) for index in kept})
    details = {**asdict(calibration), "kept": [group[index].idx for index in kept]}
    return Vote(answer or majority(group, options).answer, details)


METHODS: dict[str, Callable[[list[Trace], VoteOptions], Vote]] = {"rtwi": rtwi, "majority": majority}


def _answered(group: list[Trace]) -> list[int]:
    return [index for index, trace in enumerate(group) if trace.answer and not trace.answer.isspace()]


def _heaviest(group: list[Trace], log_weights: Mapping[int, float]) -> str | None:
    """The answer with the most weight, as it was first spelt. A tie goes to the answer seen first."""
    if not log_weights:
        return None
    largest = max(log_weights.values())
    totals: dict[str, float] = defaultdict(float)
    spellings: dict[str, str] = {}
    for index, log_weight in log_weights.items():
        answer = group[index].answer or ""
        candidate = normalise(answer, group[index].options)
        spellings.setdefault(candidate, answer)
        totals[candidate] += math.exp(log_weight - largest)
    return spellings[max(totals, key=totals.__getitem__)]
