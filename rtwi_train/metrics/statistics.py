"""Small statistics. NaN stands for a missing value throughout."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from rtwi_train.core.trace import RIGHT_FROM

Z = 1.96  # 95%


def known_mean(values: np.ndarray) -> float:
    known = values[~np.isnan(values)]
    return float(known.mean()) if len(known) else math.nan


def wilson_interval(share: float, count: int) -> list[float]:
    """Of a share of `count` independent questions. For means of values between 0 and 1 it errs on the wide side."""
    centre = share + Z**2 / (2 * count)
    spread = Z * math.sqrt(share * (1 - share) / count + Z**2 / (4 * count**2))
    return [min(max((centre + sign * spread) / (1 + Z**2 / count), 0.0), 1.0) for sign in (-1, 1)]


def paired_difference(differences: np.ndarray, clusters: np.ndarray) -> dict[str, float | list[float]] | None:
    """The mean of per-question differences, with an interval in which each cluster is one draw."""
    known = ~np.isnan(differences)
    if not known.any():
        return None
    differences, members = differences[known], np.unique(clusters[known], return_inverse=True)[1]
    mean, size = float(differences.mean()), len(differences) / (members.max() + 1)
    totals = np.bincount(members, differences - mean) / size
    # A made-up win and loss, as in Bonett and Price's interval, keep it honest when few questions differ.
    error = math.sqrt((totals**2).sum() + 2) / len(totals)
    return {"difference": mean, "interval": [max(mean - Z * error, -1.0), min(mean + Z * error, 1.0)]}


def pass_at(k: int, right: int, total: int) -> float:
    """The chance that k of the traces, drawn without replacement, include a right one."""
    return 1 - math.comb(total - right, k) / math.comb(total, k) if k <= total else math.nan


def best_of(k: int, credits: Sequence[float]) -> float:
    """The expected best credit among k of the traces. For credits of 0 and 1, that is pass@k."""
    steps = enumerate(pairwise([*sorted(credits, reverse=True), 0]), 1)
    return sum((high - low) * pass_at(k, count, len(credits)) for count, (high, low) in steps if high > low)


def auroc(scores: np.ndarray, correct: np.ndarray) -> float:
    """The chance that a right trace outscores a wrong one, ties counting half. Importing scipy takes a second."""
    known = ~np.isnan(scores)
    right, wrong = scores[known & (correct >= RIGHT_FROM)], np.sort(scores[known & (correct < RIGHT_FROM)])
    if not len(right) or not len(wrong):
        return math.nan
    beaten = np.searchsorted(wrong, right, "left") + np.searchsorted(wrong, right, "right")
    return float(beaten.mean() / (2 * len(wrong)))
