"""Online RTWI while sampling: the election that replays a trace file decides here too."""

from dataclasses import asdict

from rtwi_train.backends.sampling import Watch
from rtwi_train.rollout.episode import Episode
from rtwi_train.rollout.loop import Plan
from rtwi_train.rtwi.voting import Ballot, VoteOptions
from rtwi_train.rtwi.voting.rtwi import RTWI


class LivePlan(Plan):
    """A wave is sampled ahead and committed in index order. What follows the consensus is discarded, and counted."""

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

    def commit(self, wave: list[Episode]) -> None:
        for episode in wave:
            if self._election.open:
                episode.trace.live = asdict(self._election.options)
                self._election.commit(Ballot(episode.trace))
                self.episodes.append(episode)
            else:
                self.episodes[-1].trace.discarded_tokens += len(episode.sampled)
