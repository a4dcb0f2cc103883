"""R-TAP's reward terms, beside correctness. They read each trace's `confidences`."""

import math
from collections.abc import Callable
from itertools import pairwise

import numpy as np

from rtwi_train.core.trace import Trace
from rtwi_train.grading import is_correct
from rtwi_train.rtap.cycles import cycles_of
from rtwi_train.rtwi.reliability import Stage
from rtwi_train.rtwi.rewards import Term


def rtap_terms(threshold: float, max_tokens: int) -> dict[str, Term]:
    def final_confidence(trace: Trace) -> float:
        # Paid for a wrong answer too, this would teach the policy to fool the generator.
        return bool(is_correct(trace)) and trace.confidences[-1] >= threshold

    terms: dict[str, Callable[[Trace], float]] = {
        "confidence_rise": _confidence_rise,
        "final_confidence": final_confidence,
        "format": _is_well_formed,
        "length": lambda trace: -min(len(trace.token_ids) / max_tokens, 1),
    }
    return {name: _for_groups(term) for name, term in terms.items()}


def reliability_confidences(trace: Trace, k: int) -> list[float]:
    """exp(w) of each cycle's RTWI reliability w: 1 where every token was certain, and 0.1 at worst."""
    return [math.exp(Stage(np.array(trace.entropy[cycle.tokens])).reliability(k)) for cycle in cycles_of(trace)]


def _confidence_rise(trace: Trace) -> float:
    if trace.answer is None:  # a trace that was cut did not stop by itself. Paying it would pay for listing
        return 0
    rises = [after > before for before, after in pairwise(trace.confidences)]
    return sum(rises) / len(rises) if rises else 1


def _is_well_formed(trace: Trace) -> float:
    within_limits = trace.stop_reason in ("answer", "aborted")
    return (
        within_limits
        and all(cycle.answer for cycle in cycles_of(trace))
        and not any(turn.errors for turn in trace.turns)
    )


def _for_groups(term: Callable[[Trace], float]) -> Term:
    return lambda group: [float(term(trace)) for trace in group]
