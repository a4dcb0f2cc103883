"""A question's traces as the report shows them. They are packed while they are tallied, so a file is parsed once."""

import gzip
import json
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from rtwi_train.core.settings import CROP_WITHHELD
from rtwi_train.data.images import Encoded, Spool
from rtwi_train.metrics.measures import SCORES, Group
from rtwi_train.rtwi.shaping import MAX_ENTROPY
from rtwi_train.rtwi.voting import Ballot, Vote


@dataclass(frozen=True, eq=False)
class Entry:
    """One model's traces on one question."""

    model: str
    qid: str
    question: str
    correct: bool | None  # of the RTWI vote
    listing: dict[str, Any]  # what else the page knows before the question is opened
    crops: set[tuple[int, ...]]  # that the model saw
    packed: Encoded  # the traces, as compressed JSON

    @classmethod
    def of(cls, model: str, group: Group, vote: Vote | None, spool: Spool, **listed: int) -> "Entry":
        """Training's groups have no vote."""
        first = group.first
        listing = {
            "question": first.question[:200],
            "category": first.category,
            "truth": first.ground_truth,
            "answer": vote and vote.answer,
            "right": sum(bool(ballot.correct) for ballot in group.ballots),
            "ungraded": sum(ballot.trace.verdict == "failed" for ballot in group.ballots),
            "traces": len(group.ballots),
            **listed,
        }
        detail = {
            "question": first.question,
            "options": first.options,
            "goldBoxes": first.gold_boxes,
            "control": first.control,
            "calibration": vote and vote.details,
            "traces": [_trace(ballot, vote) for ballot in group.ballots],
        }
        seen = [] if first.control == CROP_WITHHELD else group.ballots
        crops = {crop for ballot in seen for turn in ballot.trace.turns for crop in turn.crops}
        packed = spool.store(gzip.compress(json.dumps(detail).encode(), 1, mtime=0))
        correct = group.is_right(vote) if vote else None
        return cls(model, str(first.qid), first.question, correct, listing, crops, packed)


def _trace(ballot: Ballot, vote: Vote | None) -> dict[str, Any]:
    trace = ballot.trace
    entropy = np.fromiter(trace.entropy, np.float64, ballot.tokens)
    shades = (entropy * (9.99 / MAX_ENTROPY)).clip(0, 9).astype(np.uint8) + ord("0")  # a digit for each token
    turns = [{"shades": shades[first : last + 1].tobytes().decode()} for first, last in trace.turn_boundaries]
    return {
        "idx": trace.idx,
        "answer": trace.answer,
        "correct": ballot.correct,
        "stop": trace.stop_reason,
        "resetText": trace.reset_text,
        "scoring": vars(trace.scoring),
        "turns": [turn | (vars(trace.turns[at]) if at < len(trace.turns) else {}) for at, turn in enumerate(turns)],
        **(_part_in(vote, ballot) if vote else {}),
    }


def _part_in(vote: Vote, ballot: Ballot) -> dict[str, Any]:
    """A trace's scores at the vote's own k, and what the vote made of it."""
    scores = zip(SCORES, ballot.stages.scores(vote.details["k"]), strict=True)
    return {
        "scores": {name: value for name, value in scores if not math.isnan(value)},
        "fate": "voted" if ballot in vote.kept else vote.dropped.get(ballot.trace.idx, "not needed"),
        "candidate": vote.answers.get(ballot.candidate, ballot.candidate),
        "logWeight": vote.log_weights.get(ballot),
        "winner": ballot is vote.winner,
    }
