"""Think-answer cycles. A cycle is the turns up to one without a call, which may ask for another cycle."""

import re
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

from rtwi_train.core.trace import Trace
from rtwi_train.grading import extract_answer, same_answer

AGAIN = "<again>"
INSTRUCTION = f"If you are unsure of your answer, write {AGAIN} after it, and you may think again."
FOLLOW_UP = "Check your answer, and give it again."
OOPS_WORDS = (
    *("oops", "wait", "hmm", "actually", "my mistake", "on second thought", "I was wrong"),
    *("let me recheck", "let me re-check", "let me double-check", "let me reconsider", "let me try again"),
)
_OOPS = re.compile(rf"\b(?:{'|'.join(OOPS_WORDS)})\b", re.IGNORECASE)


class Cycle(NamedTuple):
    answer: str | None
    right: bool  # by rule
    # The answer's last token may hold the start of a request for another cycle, so it is given as text alone.
    tokens: slice  # of the trace's sampled tokens
    ending: str


def asks_again(reply: str) -> bool:
    return reply.rstrip().endswith(AGAIN)


def cycles_of(trace: Trace) -> Iterator[Cycle]:
    """Those that came to their end."""
    start, whole = 0, len(trace.turns) - (trace.stop_reason == "token_limit")
    for turn, (first, last) in zip(trace.turns[:whole], trace.turn_boundaries, strict=False):
        if not turn.call_spans:
            text = turn.text.rstrip().removesuffix(AGAIN).rstrip()
            count = max(sum(end < len(text) for end in accumulate(turn.token_lengths)), 1)
            answer = extract_answer(text.rpartition("</think>")[2])
            right = same_answer(answer, trace.ground_truth or "", trace.options)
            yield Cycle(answer, right, slice(start, first + count), text[sum(turn.token_lengths[:count]) :])
            start = last + 1


def count_cycles(trace: Trace) -> int:
    return 1 + sum(not turn.call_spans for turn in trace.turns[:-1])


def count_oops(trace: Trace) -> int:
    """Words with which a model corrects itself. They are measured, and never rewarded."""
    return sum(len(_OOPS.findall(turn.text)) for turn in trace.turns)
