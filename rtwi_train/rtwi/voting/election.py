"""The one policy behind every vote: offline, replayed online, and live."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rtwi_train.rtwi.voting.ballot import Ballot, VoteOptions


@dataclass(frozen=True)
class Vote:
    winner: Ballot | None  # the first trace that gave the winning answer
    share: float  # of the weight that voted
    kept: list[Ballot]
    dropped: dict[int, str]  # why a trace that was read did not vote, by idx
    tokens: int
    details: dict[str, Any]

    @property
    def answer(self) -> str | None:
        return self.winner.trace.answer if self.winner else None


class Election:
    """Reads a question's traces in order until it is settled, then votes.

    As it stands this is self-consistency. Each other method overrides some of the five hooks.
    """

    def __init__(self, options: VoteOptions, budget: int) -> None:
        self.options, self.budget = options, budget
        self.warmup = min(options.warmup, budget) if options.mode == "online" else budget
        self.pool: list[Ballot] = []
        self.read = self.tokens = 0
        self._aborted: list[int] = []

    def calibrate(self) -> None:
        """Called once, when the pool holds the warm-up traces."""

    def abort_point(self, ballot: Ballot) -> int | None:
        """How many tokens a trace after the warm-up gets before it is aborted; None if it may finish."""
        return None

    def settled(self) -> bool:
        return False

    def objection(self, ballot: Ballot) -> str | None:
        """Why the filter drops a trace."""
        return None

    def log_weights(self, ballots: Sequence[Ballot]) -> list[float]:
        return [0.0] * len(ballots)

    @property
    def open(self) -> bool:
        return self.read < self.budget and not self.settled()

    def commit(self, ballot: Ballot) -> None:
        aborted_at = self.abort_point(ballot) if self.read >= self.warmup else None
        self.read += 1
        self.tokens += aborted_at or ballot.tokens
        if aborted_at:
            self._aborted.append(ballot.trace.idx)
        else:
            self.pool.append(ballot)
        if self.read == self.warmup:
            self.calibrate()

    def has_consensus(self) -> bool:
        """Whether, after the warm-up, the leading answer holds enough of the unfiltered pool's weight."""
        if self.read < self.warmup:
            return False
        answered = [ballot for ballot in self.pool if ballot.candidate]
        return bool(answered) and _count(answered, self.log_weights(answered))[1] >= self.options.consensus

    def final_log_weights(self, kept: Sequence[Ballot]) -> list[float]:
        return self.log_weights(kept)

    def details(self) -> dict[str, Any]:
        return {}

    def vote(self) -> Vote:
        reasons = {each.trace.idx: self.objection(each) if each.candidate else "no answer" for each in self.pool}
        kept = [ballot for ballot in self.pool if not reasons[ballot.trace.idx]]
        answered = [ballot for ballot in self.pool if ballot.candidate]
        winner, share = _count(kept, self.final_log_weights(kept)) if kept else _count(answered, [0.0] * len(answered))
        dropped = {idx: reason for idx, reason in reasons.items() if reason} | dict.fromkeys(self._aborted, "aborted")
        return Vote(winner, share, kept, dropped, self.tokens, self.details())


def _count(ballots: Sequence[Ballot], log_weights: Sequence[float]) -> tuple[Ballot | None, float]:
    """The heaviest answer and its share. A tie goes to the answer seen first."""
    if not ballots:
        return None, 0.0
    largest = max(log_weights)
    totals: dict[str | None, float] = defaultdict(float)
    for ballot, log_weight in zip(ballots, log_weights, strict=True):
        totals[ballot.candidate] += math.exp(log_weight - largest)
    leader = max(totals, key=totals.__getitem__)
    return next(each for each in ballots if each.candidate == leader), totals[leader] / sum(totals.values())
