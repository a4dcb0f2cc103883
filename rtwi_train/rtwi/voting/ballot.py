"""A trace as the voters see it, and the options of a vote."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rtwi_train.core.errors import InputError
from rtwi_train.core.trace import Trace
from rtwi_train.grading import is_correct, normalise
from rtwi_train.rtwi.reliability import Stages


class Unavailable(InputError):
    """The traces lack what a method needs."""


@dataclass(frozen=True)
class VoteOptions:
    mode: str = "offline"
    budget: int | None = None  # None: every trace that there is
    warmup: int = 8
    alpha: float = 0.4
    tau: float | None = None  # None: 0.1 for Thinking models and 1.0 otherwise
    consensus: float = 0.9
    cisc_temperature: float = 0.2
    deepconf_keep: float = 0.9
    deepconf_window: int = 2048

    def __post_init__(self) -> None:
        if self.mode not in ("offline", "online"):
            raise InputError(f"mode must be offline or online, not {self.mode!r}")
        for name in ("alpha", "consensus", "deepconf_keep"):
            if not 0 <= getattr(self, name) <= 1:
                raise InputError(f"{name} must be from 0 to 1, not {getattr(self, name)}")
        for name in ("budget", "warmup", "tau", "cisc_temperature", "deepconf_window"):
            if getattr(self, name) is not None and not getattr(self, name) > 0:
                raise InputError(f"{name} must be above 0, not {getattr(self, name)}")


class Ballot:
    """What is derived from one trace, each part once, however many methods and settings ask."""

    def __init__(self, trace: Trace) -> None:
        self.trace, self.tokens = trace, len(trace.entropy)
        self.candidate = (trace.answer and normalise(trace.answer, trace.options)) or None

    @cached_property
    def stages(self) -> Stages:
        return Stages.of(self.trace)

    @cached_property
    def correct(self) -> bool | None:
        return is_correct(self.trace)

    def per_token(self, name: str) -> np.ndarray:
        try:
            values = np.array(getattr(self.trace, name), dtype=np.float64)
        except (TypeError, ValueError):
            values = np.array([])
        if values.shape != (self.tokens,) or not np.isfinite(values).all():
            raise Unavailable(f"question {self.trace.qid!r} lacks `{name}`, a number for each token")
        return values

    @cached_property
    def mean_logprob(self) -> float:
        return float(self.per_token("logprob").mean())

    @cached_property
    def mean_vocab_logprob(self) -> float:
        return float(self.per_token("vocab_logprob").mean())

    @cached_property
    def confidence_sums(self) -> np.ndarray:
        """Running sums of DeepConf's token confidence, from 0."""
        return np.append(0, -self.per_token("top20_logprob").cumsum())
