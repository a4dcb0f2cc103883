"""The one policy behind every vote: offline, replayed online, and live."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rtwi_train.grading import same_candidate
from rtwi_train.rtwi.voting.ballot import Ballot, VoteOptions


@dataclass(frozen=True)
class Vote:
    winner: Ballot | None  # the first trace that voted for the winning answer
    share: float  # of the traces that ran to their end, kept or not, those that gave the winning answer
    weight: float  # the winning answer's part of the weight that voted
    kept: list[Ballot]
    dropped: dict[int, str]  # why a trace that was read did not vote, by idx
    tokens: int
    details: dict[str, Any]
    log_weights: dict[Ballot, float]  # of the traces that were counted: those kept, or else all with an answer
    answers: dict[str | None, str | None]  # for each candidate's spelling, the answer that it counts for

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
        self.answers: dict[str | None, str | None] = {None: None}  # for each spelling, the first of the same answer
        self.read = self.tokens = 0
        self._aborted: dict[int, str] = {}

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
            self._aborted[ballot.trace.idx] = "aborted"
        else:
            self.pool.append(ballot)
            if (new := ballot.candidate) and new not in self.answers:
                # It must equal every spelling of the answer that it joins: "5" does not unite "5 m" and "5 cm".
                others = {first for seen, first in self.answers.items() if not (seen and same_candidate(seen, new))}
                self.answers[new] = next((first for first in self.answers.values() if first not in others), new)
        if self.read == self.warmup:
            self.calibrate()

    def final_log_weights(self, kept: Sequence[Ballot]) -> list[float]:
        return self.log_weights(kept)

    def details(self) -> dict[str, Any]:
        return {}

    def vote(self) -> Vote:
        """The result so far. If the filter keeps no answer, the plurality decides."""
        reasons = {ballot: self.objection(ballot) if ballot.candidate else "no answer" for ballot in self.pool}
        kept = [ballot for ballot, reason in reasons.items() if not reason]
        voters = kept or [ballot for ballot in self.pool if ballot.candidate]
        log_weights = self.final_log_weights(kept) if kept else [0.0] * len(voters)
        winner, weight = self._count(voters, log_weights)
        answers = [self.answers[ballot.candidate] for ballot in self.pool]
        share = answers.count(self.answers[winner.candidate]) / len(answers) if winner else 0.0
        dropped = {ballot.trace.idx: reason for ballot, reason in reasons.items() if reason} | self._aborted
        counted = dict(zip(voters, log_weights, strict=True))
        return Vote(winner, share, weight, kept, dropped, self.tokens, self.details(), counted, dict(self.answers))

    def _count(self, ballots: Sequence[Ballot], log_weights: Sequence[float]) -> tuple[Ballot | None, float]:
        """The heaviest answer's first ballot, and its part of the weight. A tie goes to the answer seen first."""
        if not ballots:
            return None, 0.0
        answers, largest = [self.answers[ballot.candidate] for ballot in ballots], max(log_weights)
        totals = dict.fromkeys(answers, 0.0)
        for answer, log_weight in zip(answers, log_weights, strict=True):
            totals[answer] += math.exp(log_weight - largest)
        leader = max(totals, key=totals.__getitem__)
        return ballots[answers.index(leader)], totals[leader] / sum(totals.values())


class Weighted(Election):
    """Stops once the leading answer holds enough of the unfiltered pool's weight, after the warm-up."""

    def settled(self) -> bool:
        answered = [ballot for ballot in self.pool if ballot.candidate] if self.read >= self.warmup else []
        return bool(answered) and self._count(answered, self.log_weights(answered))[1] >= self.options.consensus
