"""Reading think-answer cycles off a trace, and cutting a trace after its first right one."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from rtwi_train.core.question import Question
from rtwi_train.core.trace import Trace
from rtwi_train.grading import extract_answer, is_accepted
from rtwi_train.rollout.dialogue import AGAIN, Cycles

Accepts = Callable[[str | None, Question], bool]  # the rules' or a grader's


class Cycle(NamedTuple):
    answer: str | None
    tokens: slice  # of the trace's sampled tokens, without the answer's last, which may hold the start of AGAIN
    ending: str  # the rest of the answer, as text


@dataclass(frozen=True)
class CutAfterRight(Cycles):
    """In training, a trace may not go on after a right answer."""

    accepts: Accepts = is_accepted

    def aborts(self, trace: Trace, reply: str) -> bool:
        return self.accepts(extract_answer(reply), trace.asked)


def cycles_of(trace: Trace) -> Iterator[Cycle]:
    """Those that came to their end."""
    start, whole = 0, len(trace.turns) - (trace.stop_reason == "token_limit")
    for turn, (first, last) in zip(trace.turns[:whole], trace.turn_boundaries, strict=False):
        if not turn.call_spans:
            text = turn.text.rstrip().removesuffix(AGAIN).rstrip()
            count = max(sum(end < len(text) for end in accumulate(turn.token_lengths)), 1)
            answer, ending = extract_answer(text.rpartition("</think>")[2]), text[sum(turn.token_lengths[:count]) :]
            yield Cycle(answer, slice(start, first + count), ending)
            start = last + 1
