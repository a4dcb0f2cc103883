"""One question's traces, reduced to named numbers."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from statistics import fmean

import numpy as np

from rtwi_train.core.trace import Trace
from rtwi_train.grading import credit_ignoring_format
from rtwi_train.metrics.cues import call_entropy_share, cue_measures
from rtwi_train.metrics.statistics import best_of, known_mean
from rtwi_train.rtwi.boxes import share_held
from rtwi_train.rtwi.voting import Ballot, Vote, VoteOptions, live_options
from rtwi_train.rtwi.voting.rtwi import fit_k

SCORES = ("mining", "reasoning", "leap")
OOPS_WORDS = (
    *("oops", "wait", "hmm", "actually", "my mistake", "on second thought", "I was wrong"),
    *("let me recheck", "let me re-check", "let me double-check", "let me reconsider", "let me try again"),
)
_OOPS = re.compile(rf"\b(?:{'|'.join(OOPS_WORDS)})\b", re.IGNORECASE)


def count_oops(trace: Trace) -> int:
    """Words with which a model corrects itself. They are measured, and never rewarded."""
    return sum(len(_OOPS.findall(turn.text)) for turn in trace.turns)


class Group:
    """The traces of one model on one question.

    An accuracy is a mean credit. It counts a failed verdict as wrong, and its twin `NAME/high` counts it as right.
    """

    def __init__(self, traces: Sequence[Trace]) -> None:
        self.ballots = [Ballot(trace) for trace in traces]
        self.first = traces[0]
        self.live = live_options(self.ballots[0])
        # After the warm-up of a live run, which traces exist depends on how they went.
        self.unbiased = self.ballots[: self.live.warmup] if self.live else self.ballots

    @cached_property
    def k(self) -> int:
        return fit_k([ballot.stages for ballot in self.unbiased])

    def scores(self, ballot: Ballot) -> tuple[float, float, float]:
        return ballot.stages.scores(self.k)

    @cached_property
    def score_table(self) -> np.ndarray:
        """A row for each trace that finished and was graded: its three scores, then whether it is right."""
        usable = (ballot for ballot in self.unbiased if ballot.trace.finished and ballot.correct is not None)
        return np.array([[*self.scores(each), each.correct] for each in usable], dtype=np.float32).reshape(-1, 4)

    @cached_property
    def trace_measures(self) -> dict[str, float]:
        traces = [ballot.trace for ballot in self.unbiased]
        stops = Counter(ballot.trace.stop_reason for ballot in self.ballots if ballot.trace.stop_reason)
        return {
            **(self._accuracies() if self.first.ground_truth is not None else {}),
            "format_rate": fmean(trace.answer is not None for trace in traces),
            "traces": len(self.ballots),
            "judged": sum(ballot.trace.verdict is not None for ballot in self.ballots),
            "ungraded": sum(ballot.trace.verdict == "failed" for ballot in self.ballots),
            "discarded_tokens": sum(ballot.trace.discarded_tokens for ballot in self.ballots),
            "tokens_per_trace": fmean(len(trace.entropy) for trace in traces),
            "cycles": fmean(trace.cycles for trace in traces),
            "oops": fmean(count_oops(trace) if trace.turns else math.nan for trace in traces),
            # The RTWI authors' files have no boxes, so there a second turn is the sign of a call.
            "tool_rate": fmean(trace.zoomed if trace.turns else len(trace.turn_boundaries) > 1 for trace in traces),
            "call_entropy_share": known_mean(np.array([call_entropy_share(trace, self.k) for trace in traces])),
            **{f"stop/{reason}": count for reason, count in stops.items()},
        }

    def _accuracies(self) -> dict[str, float]:
        measures: dict[str, float] = {}
        if self.first.gold_boxes and self.first.turns:
            right = [share_held(ballot.trace) == 1 for ballot in self.unbiased if ballot.correct]
            measures |= {"right_with_boxes": len(right), "right_and_held": sum(right)}
        unmarked = [ballot.trace for ballot in self.unbiased if ballot.trace.answer is None]
        unmarked_credit = sum(credit_ignoring_format(trace) or 0 for trace in unmarked)
        for suffix, if_failed in (("", 0), ("/high", 1)):
            credits = [if_failed if ballot.credit is None else ballot.credit for ballot in self.unbiased]
            for power in range(len(credits).bit_length()):
                measures[f"pass@{2**power}{suffix}"] = best_of(2**power, credits)
            if self.first.turns:  # the RTWI authors' files have no text to read an answer from
                measures[f"any_format{suffix}"] = (sum(credits) + unmarked_credit) / len(credits)
        return measures

    def is_right(self, vote: Vote) -> bool | None:
        """None if there is no ground truth, or the judge failed on the winning answer."""
        if vote.winner:
            return vote.winner.correct
        return None if self.first.ground_truth is None else False

    def credit(self, vote: Vote) -> float | None:
        """As `is_right`, with a grader's partial credit."""
        return vote.winner.credit if vote.winner else self.is_right(vote)

    def full_tokens(self, options: VoteOptions) -> int:
        """What the whole budget costs. A live run never pays that, so it is estimated from the warm-up."""
        if self.live and self.live.budget:
            return round(self.live.budget * fmean(ballot.tokens for ballot in self.unbiased))
        return sum(ballot.tokens for ballot in self.ballots[: options.budget])

    def vote_measures(self, method: str, vote: Vote, options: VoteOptions) -> dict[str, float]:
        credit = self.credit(vote)
        bounds = {method: credit or 0, f"{method}/high": 1 if credit is None else credit}
        miou, consistency = cue_measures([ballot.trace for ballot in vote.kept])
        return {
            **({} if self.first.ground_truth is None else bounds),
            f"{method}/tokens": vote.tokens,
            f"{method}/miou": miou,
            f"{method}/cue_consistency": consistency,
            "tokens_full": self.full_tokens(options),
        }
