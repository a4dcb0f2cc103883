"""Hand-made traces. Loads no torch."""

from dataclasses import replace

from rtwi_train.core.question import Question
from rtwi_train.core.trace import Trace, Turn

OF_QUESTION = {"qid": "id", "ground_truth": "answer", "gold_boxes": "boxes"}


def changed(trace, **fields):
    """A copy with other values, by their names in a trace file."""
    asked = {OF_QUESTION.get(name, name): value for name, value in fields.items()}
    parts = {
        part: replace(old, **{name: value for name, value in asked.items() if name in vars(old)})
        for part, old in (("asked", trace.asked), ("provenance", trace.provenance), ("scoring", trace.scoring))
    }
    known = [*OF_QUESTION, *(name for part in parts.values() for name in vars(part))]
    return replace(trace, **parts, **{name: value for name, value in fields.items() if name not in known})


def make_trace(*turns, answer="A", idx=0, qid="q", zoomed=True, stop_reason="answer", **fields):
    """Each positional argument is one turn's entropies."""
    trace = changed(Trace(Question(qid, None, "?", "A", [], boxes=[]), idx, answer, stop_reason), **fields)
    for number, entropy in enumerate(turns, 1):
        trace.turn_boundaries.append([len(trace.entropy), len(trace.entropy) + len(entropy) - 1])
        trace.entropy += entropy
        calls = zoomed and number < len(turns)
        trace.turns.append(Turn("", call_spans=[[0, 0]] * calls, boxes=[[0, 0, 9, 9]] * calls))
    return trace
