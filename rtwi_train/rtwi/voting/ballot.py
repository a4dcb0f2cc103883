"""A trace as the voters see it, and the options of a vote."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from pydantic import PositiveFloat, PositiveInt

from rtwi_train.core.errors import InputError
from rtwi_train.core.options import Share, check, option
from rtwi_train.core.trace import Trace
from rtwi_train.grading import as_candidate, is_correct
from rtwi_train.rtwi.reliability import Stages


class Unavailable(InputError):
    """The traces lack what a method needs."""


@dataclass(frozen=True)
class VoteOptions:
    mode: str = option("offline", "An online vote stops once the traces agree.", choices=("offline", "online"))
    budget: PositiveInt | None = option(None, "Traces for each question.")  # None: every trace that there is
    warmup: PositiveInt = option(8, "Traces that calibrate an online vote.")
    alpha: Share = option(0.4, "The share of traces that each of RTWI's filters drops.")
    tau: PositiveFloat | None = option(None, "The temperature of RTWI's weights: 0.1 for Thinking models, else 1.")
    consensus: Share = option(0.9, "The share of the weight at which an online vote stops.")
    cisc_temperature: PositiveFloat = option(0.2, "The temperature of CISC's weights.")
    deepconf_keep: Share = option(0.9, "The share of traces that DeepConf keeps: 0.9 is its high, 0.1 its low.")
    deepconf_window: PositiveInt = option(2048, "Tokens over which DeepConf averages confidence.")

    def __post_init__(self) -> None:
        check(self)


class Ballot:
    """What is derived from one trace, each part once, however many methods and settings ask."""

    def __init__(self, trace: Trace) -> None:
        self.trace, self.tokens = trace, len(trace.entropy)
        self.candidate = as_candidate(trace)

    @cached_property
    def stages(self) -> Stages:
        return Stages.of(self.trace)

    @cached_property
    def correct(self) -> bool | None:
        return is_correct(self.trace)

    @property
    def credit(self) -> float | None:
        return self.correct if self.trace.credit is None else self.trace.credit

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
