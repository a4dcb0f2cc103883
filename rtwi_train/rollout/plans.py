"""How many traces a question gets."""

from dataclasses import asdict

from rtwi_train.backends.base import Watch
from rtwi_train.core.sampling import PAPER_BUDGET
from rtwi_train.rollout.episode import Group
from rtwi_train.rtwi.voting import Ballot, VoteOptions
from rtwi_train.rtwi.voting.rtwi import RTWI


class Plan:
    """Takes a fixed number, and keeps them all."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.episodes: Group = []

    def wanted(self) -> int:
        """The most traces that are worth sampling now; 0 when the question is done."""
        return self.size - len(self.episodes)

    def watch(self) -> Watch | None:
        """Something that may abort the turn that is about to be sampled."""
        return None

    def commit(self, wave: Group) -> None:
        self.episodes += wave


class LivePlan(Plan):
    """Online RTWI, decided by the same election that replays a trace file.

    A wave is sampled ahead and committed in index order. What follows the consensus is discarded, and counted.
    """

    def __init__(self, options: VoteOptions, budget: int) -> None:
        super().__init__(budget)
        self._election = RTWI(options, budget)

    def wanted(self) -> int:
        election = self._election
        if election.read < election.warmup:  # later traces need the thresholds
            return election.warmup - election.read
        return election.budget - election.read if election.open else 0

    def watch(self) -> Watch | None:
        return self._election.watch() if self._election.read >= self._election.warmup else None

    def commit(self, wave: Group) -> None:
        for episode in wave:
            if self._election.open:
                episode.trace.provenance.live = asdict(self._election.options)
                self._election.commit(Ballot(episode.trace))
                self.episodes.append(episode)
            else:
                self.episodes[-1].trace.provenance.discarded_tokens += len(episode.sampled)


def plan_for(vote: VoteOptions) -> Plan:
    """The plan of one question that is to be put to this vote."""
    budget = vote.budget or PAPER_BUDGET
    return LivePlan(vote, budget) if vote.mode == "online" else Plan(budget)
