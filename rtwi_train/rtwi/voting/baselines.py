"""The methods that the RTWI paper compares with. Self-consistency is `Election` itself."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from rtwi_train.rtwi.voting.ballot import Ballot
from rtwi_train.rtwi.voting.election import Election, Weighted

ASC_CONFIDENCE = 0.95
ESC_WINDOW = 5
BORDA_POWER = 0.5


class ASC(Election):
    """Adaptive consistency: stops once the leader is very likely ahead of the runner-up."""

    def settled(self) -> bool:
        counts = Counter(self.answers[ballot.candidate] for ballot in self.pool if ballot.candidate)
        first, second, *_ = [*sorted(counts.values(), reverse=True), 0, 0]
        # The chance that Beta(first + 1, second + 1) exceeds one half, as a binomial sum.
        draws = first + second + 1
        return sum(math.comb(draws, count) for count in range(first + 1)) / 2**draws >= ASC_CONFIDENCE


class ESC(Election):
    """Early-stopping consistency: stops at the first window of traces that all agree, and takes their answer."""

    def settled(self) -> bool:
        answers = {self.answers[ballot.candidate] for ballot in self.pool[-ESC_WINDOW:]}
        return self.read % ESC_WINDOW == 0 and len(answers) == 1 and None not in answers

    def objection(self, ballot: Ballot) -> str | None:
        return "before the unanimous window" if self.settled() and ballot not in self.pool[-ESC_WINDOW:] else None


class CISC(Weighted):
    """Weighs by a softmax over length-normalised response probabilities."""

    def log_weights(self, ballots: Sequence[Ballot]) -> list[float]:
        return [math.exp(ballot.mean_logprob) / self.options.cisc_temperature for ballot in ballots]


class SelfCertainty(Weighted):
    """Weighs by rank in distance from the uniform distribution. Traces without an answer take ranks too."""

    def log_weights(self, ballots: Sequence[Ballot]) -> list[float]:
        # Certainty is -log(vocabulary size) - mean_vocab_logprob, and the first term is the same for every trace.
        ranked = sorted(self.pool, key=lambda ballot: ballot.mean_vocab_logprob)
        points = {ballot: len(ranked) - rank for rank, ballot in enumerate(ranked)}
        return [BORDA_POWER * math.log(points[ballot]) for ballot in ballots]


class DeepConf(Weighted):
    """Filters and weighs by a trace's least confident window of tokens. Windows run on across turns."""

    def calibrate(self) -> None:
        self._threshold = np.quantile([self._lowest(ballot) for ballot in self.pool], 1 - self.options.deepconf_keep)

    def abort_point(self, ballot: Ballot) -> int | None:
        if ballot.tokens < self.options.deepconf_window:
            return None
        below = np.flatnonzero(self._windows(ballot) < self._threshold)
        return int(below[0]) + self.options.deepconf_window if len(below) else None

    def objection(self, ballot: Ballot) -> str | None:
        return "low confidence" if self._lowest(ballot) < self._threshold else None

    def log_weights(self, ballots: Sequence[Ballot]) -> list[float]:
        return [math.log(max(self._lowest(ballot), 1e-300)) for ballot in ballots]

    def _windows(self, ballot: Ballot) -> np.ndarray:
        width, sums = min(self.options.deepconf_window, ballot.tokens), ballot.confidence_sums
        return (sums[width:] - sums[:-width]) / width

    def _lowest(self, ballot: Ballot) -> float:
        return float(self._windows(ballot).min())
