"""Terms that pay a whole trace for its reliability, where its answer is known. docs/method.md has the formulas."""

import math
import zlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rtwi_train.core.trace import Trace
from rtwi_train.rtwi.reliability import ENTROPY_TOKENS, Stages

# From a row of values for each score, and each trace's credit, to a row for each term.
Shaping = Callable[[np.ndarray, np.ndarray], np.ndarray]

RANK_MARGIN = 0.1  # scores this far apart count as fully ordered
MAX_ENTROPY = math.log(ENTROPY_TOKENS)


class Scores(NamedTuple):
    """A trace's reliability scores; NaN where it has none."""

    mining: float = math.nan
    reasoning: float = math.nan
    leap: float = math.nan

    @classmethod
    def of(cls, trace: Trace, k: int) -> "Scores":
        if not trace.finished:
            return cls()
        scores = cls(*Stages.of(trace).scores(k))
        return scores if trace.zoomed else cls(reasoning=scores.reasoning)


_LOWEST = Scores(mining=-MAX_ENTROPY, reasoning=-MAX_ENTROPY, leap=0.0)


def _agreement(scores: np.ndarray, correct: np.ndarray) -> np.ndarray:
    """Pays a right trace for ranking high in its group, and a wrong one for ranking low."""
    terms = np.zeros_like(scores)
    for term, values in zip(terms, scores, strict=True):
        scored = ~np.isnan(values)
        if (count := scored.sum()) >= 2:
            known, right = values[scored], correct[scored]
            rank = np.clip((known[:, None] - known) / RANK_MARGIN, -1, 1).sum(axis=1) / (count - 1)
            term[scored] = count / len(values) * (right - right.mean()) * rank
    return terms


def _shuffled(scores: np.ndarray, correct: np.ndarray) -> np.ndarray:
    """A control: agreement, after traces that have the same kinds of score have swapped them at random."""
    # Seeded by the scores, so that a resumed run repeats it and the sampler's random numbers are left alone.
    rng = np.random.default_rng(zlib.crc32(np.nan_to_num(scores).tobytes()))
    missing, order = np.isnan(scores).sum(axis=0), np.arange(len(correct))
    for count in np.unique(missing):
        order[missing == count] = rng.permutation(order[missing == count])
    return _agreement(scores[:, order], correct)


def _bonus(scores: np.ndarray, correct: np.ndarray) -> np.ndarray:
    """Pays right traces their score, mapped onto 0 to 1."""
    return correct * np.nan_to_num(np.clip((scores - np.array(_LOWEST)[:, None]) / MAX_ENTROPY, 0, 1))


TRACE_SHAPINGS: dict[str, Shaping] = {"agreement": _agreement, "bonus": _bonus, "shuffled": _shuffled}
