"""Choosing one answer from a question's traces."""

from collections.abc import Sequence

from rtwi_train.rtwi.voting import baselines, rtwi
from rtwi_train.rtwi.voting.ballot import Ballot, Unavailable, VoteOptions
from rtwi_train.rtwi.voting.election import Election, Vote

__all__ = ["ABLATIONS", "METHODS", "Ballot", "Unavailable", "Vote", "VoteOptions", "live_options", "vote"]

METHODS: dict[str, type[Election]] = {
    "majority": Election,
    "asc": baselines.ASC,
    "esc": baselines.ESC,
    "cisc": baselines.CISC,
    "deepconf": baselines.DeepConf,
    "self-certainty": baselines.SelfCertainty,
    "rtwi": rtwi.RTWI,
}
ABLATIONS: dict[str, type[Election]] = {
    "rtwi-no-filter": rtwi.NoFilter,
    "rtwi-no-vote": rtwi.NoWeightedVote,
    "rtwi-no-w": rtwi.NoReliability,
    "rtwi-no-leap": rtwi.NoLeap,
}


def live_options(ballot: Ballot) -> VoteOptions | None:
    """The options that a trace was sampled under, if it comes from a live online run."""
    try:
        return VoteOptions(**ballot.trace.live) if ballot.trace.live else None
    except TypeError:
        raise Unavailable(f"question {ballot.trace.qid!r}: `live` is not a set of vote options") from None


def vote(method: str, ballots: Sequence[Ballot], options: VoteOptions) -> Vote:
    """Replay a method on one question's recorded traces."""
    live, budget = live_options(ballots[0]), options.budget or len(ballots)
    if live and (method != "rtwi" or options != live):
        raise Unavailable(
            "a live online run stops and aborts traces, so it replays only as rtwi with its own options; "
            "sample with --mode offline to compare methods or settings"
        )
    if not live and budget > len(ballots):
        raise Unavailable(f"question {ballots[0].trace.qid!r} has {len(ballots)} traces, and the budget is {budget}")
    election = (METHODS | ABLATIONS)[method](options, budget)
    while election.open:
        if election.read == len(ballots):
            raise Unavailable(f"question {ballots[0].trace.qid!r} lacks some of the traces that its live run read")
        election.commit(ballots[election.read])
    return election.vote()
