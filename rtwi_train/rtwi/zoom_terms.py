"""Reward terms for the turns that call a tool. They judge a crop by how reliable the reasoning after it is.

None of them changes when all entropies are scaled, or when a turn is stretched. docs/method.md has the formulas.
"""

import math
import zlib

import numpy as np

from rtwi_train.core.trace import Trace
from rtwi_train.rtwi.reliability import Stage, Stages
from rtwi_train.rtwi.voting import METHODS, Ballot, VoteOptions
from rtwi_train.rtwi.voting.election import Election

TOP_SHARE = 0.1  # a stage's doubt is the mean of this share of its entropies, the largest
MARGIN = 0.1  # scores that differ by this share of the group's largest count as fully ordered


class Evidence:
    """What a group's entropies and answers say about its crops. Each method gives a value for each trace.

    With `shuffled`, a control, the traces first swap their reliabilities at random.
    """

    def __init__(self, group: list[Trace], shuffled: bool = False) -> None:
        self._ballots = [Ballot(trace) for trace in group]
        for ballot in self._ballots:
            mining, reasoning = ballot.stages.mining, ballot.stages.reasoning
            ballot.stages = Stages(mining and _condensed(mining), _condensed(reasoning))
        self.called = np.array([any(turn.call_spans for turn in trace.turns) for trace in group])
        # Which traces got a tool's result and then answered.
        self.comparable = np.array([trace.answer is not None and _has_a_result(trace) for trace in group])
        if shuffled:
            self._shuffle()

    def doubts(self) -> np.ndarray:
        """Of the reasoning stage: minus its reliability."""
        return np.array([ballot.stages.reasoning.mean_entropy for ballot in self._ballots])

    def scores(self) -> list[tuple[float, float, float]]:
        """Mining reliability, reasoning reliability and leap."""
        return [ballot.stages.scores(1) for ballot in self._ballots]

    def reasoning_ranks(self) -> np.ndarray:
        return self._ranks(-self.doubts())

    def leap_ranks(self) -> np.ndarray:
        """Of the leap over the size of both reliabilities, as in the vote's weight."""
        leaps = [gap / (abs(mining + last) or 1) for mining, last, gap in self.scores()]
        return self._ranks(np.nan_to_num(leaps))

    def winner(self, method: str) -> tuple[str | None, np.ndarray]:
        """The answer that the group votes for, and whether each trace gave it."""
        election = self._election(method)
        if not (first := election.vote().winner):
            return None, np.zeros(len(self._ballots))
        chosen = election.answers[first.candidate]
        return chosen, np.array([election.answers[ballot.candidate] == chosen for ballot in self._ballots], dtype=float)

    def support(self) -> np.ndarray:
        """The share of the other traces that gave a trace's answer. It does not depend on any reliability."""
        spellings = self._election("majority").answers
        answers = [spellings[ballot.candidate] for ballot in self._ballots]
        return np.array([(answers.count(answer) - 1) / (len(answers) - 1) if answer else 0.0 for answer in answers])

    def _election(self, method: str) -> Election:
        election = METHODS[method](VoteOptions(), len(self._ballots))
        for ballot in self._ballots:
            election.commit(ballot)
        return election

    def _ranks(self, scores: np.ndarray) -> np.ndarray:
        """From -1 to 1, among the traces with a call, and 0 for the rest. So they sum to 0, and favour neither kind.

        A trace whose calls all failed, or that gave no answer, ranks below the others whatever its score.
        """
        ranks, usable = np.zeros(len(scores)), self.comparable[self.called]
        if len(scores := scores[self.called]) < 2 or not usable.any():
            return ranks
        margin = MARGIN * np.abs(scores[usable]).max() or math.inf
        by_score = np.clip((scores[:, None] - scores) / margin, -1, 1)
        above = np.where(usable[:, None] & usable, by_score, usable[:, None].astype(int) - usable)
        ranks[self.called] = above.sum(axis=1) / (len(scores) - 1)
        return ranks

    def _shuffle(self) -> None:
        # Seeded by the scores, so that a resumed run repeats it and the sampler's random numbers are left alone.
        rng, places = np.random.default_rng(zlib.crc32(self.doubts().tobytes())), np.flatnonzero(self.comparable)
        stages = [self._ballots[place].stages for place in rng.permutation(places)]
        for place, swapped in zip(places, stages, strict=True):
            self._ballots[place].stages = swapped


def _condensed(stage: Stage) -> Stage:
    """A stage of one token, whose reliability at any k is that of this stage's top share."""
    return Stage(np.array([stage.mean_of_top(TOP_SHARE)]))


def _has_a_result(trace: Trace) -> bool:
    return any(len(turn.errors) < len(turn.call_spans) for turn in trace.turns)
