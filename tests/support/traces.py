"""Hand-made traces. Loads no torch."""

from rtwi_train.core.trace import Trace, Turn


def make_trace(*turns, answer="A", idx=0, qid="q", zoomed=True, stop_reason="answer", **fields):
    """Each positional argument is one turn's entropies."""
    trace = Trace(qid, idx, "?", "A", answer, stop_reason=stop_reason, **fields)
    for number, entropy in enumerate(turns, 1):
        trace.turn_boundaries.append([len(trace.entropy), len(trace.entropy) + len(entropy) - 1])
        trace.entropy += entropy
        trace.turns.append(Turn("", boxes=[[0, 0, 9, 9]] if zoomed and number < len(turns) else []))
    return trace
