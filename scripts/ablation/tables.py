"""Arms side by side. A seed is one draw, so the intervals cover the luck of training as well as that of the test."""

import math
from collections.abc import Iterable

import numpy as np
from scipy import stats

from ablation.arms import comparisons
from ablation.results import ACCURACIES, PREDICTORS, STAGES, Result, Results
from rtwi_train.metrics.statistics import known_mean
from rtwi_train.metrics.table import Rows, align

LEGEND = (
    "Accuracy, shares and AUROC are in percent. Intervals are 95% over seeds, and one seed gives none.\n"
    "Errors cut: the difference, as a share of the second arm's errors."
)
SCALES = {  # and decimals
    **dict.fromkeys((*ACCURACIES, "grounded", "tool_rate", "collapsed"), (100, 1)),
    "tokens": (1, 1),
    **{f"entropy_{stage}": (1, 3) for stage in STAGES},
}
AUROCS = [f"auroc_{name}" for name in PREDICTORS]


def format_run(result: Result) -> str:
    figures = (f"{name} {_mean([result], name)}" for name in (*SCALES, *AUROCS))
    return "  ".join([f"arm {result['arm']:<10}", f"seed {result['seed']}", *figures])


def format_comparison(results: Results) -> str:
    tables = [mean_rows(results), auroc_rows(results), difference_rows(results)]
    return "\n\n".join([*(align(rows) for rows in tables if len(rows) > 1), LEGEND])


def mean_rows(results: Results) -> Rows:
    rows = [["mean", "seeds", *SCALES]]
    for arm, runs in results.items():
        rows.append([arm, str(len(runs)), *(_mean(runs.values(), name) for name in SCALES)])
    return rows


def auroc_rows(results: Results) -> Rows:
    rows = [["AUROC", "among", *PREDICTORS]]
    for arm, runs in results.items():
        for among, prefix in (("all traces", "auroc"), ("a question's", "auroc_within")):
            rows.append([arm, among, *(_interval(_column(runs.values(), f"{prefix}_{name}")) for name in PREDICTORS)])
    return rows


def difference_rows(results: Results) -> Rows:
    rows = [["difference", "seeds", *ACCURACIES, "pass@1 errors cut", "rtwi errors cut", *AUROCS[:-1]]]
    pairs = [(arm, other) for arm in results for other in comparisons(arm) if other in results]
    for arm, other in pairs:
        if seeds := [seed for seed in results[arm] if seed in results[other]]:
            ours, theirs = ([results[name][seed] for seed in seeds] for name in (arm, other))
            gains = {name: _column(ours, name) - _column(theirs, name) for name in (*ACCURACIES, *AUROCS)}
            for name in ("pass@1", "rtwi"):
                gains[f"{name} errors cut"] = gains[name] / (1 - known_mean(_column(theirs, name)) or math.nan)
            rows.append(
                [f"{arm} - {other}", str(len(seeds)), *(_interval(gains[name], signed=True) for name in rows[0][2:])]
            )
    return rows


def _column(runs: Iterable[Result], name: str) -> np.ndarray:
    return np.array([run.get(name) for run in runs], dtype=float)


def _mean(runs: Iterable[Result], name: str) -> str:
    scale, decimals = SCALES.get(name, (100, 1))
    return "-" if math.isnan(mean := known_mean(_column(runs, name))) else f"{scale * mean:.{decimals}f}"


def mean_interval(values: np.ndarray) -> tuple[float, float, float]:
    """The mean of a few independent runs, and the ends of its Student's t interval. One run gives no interval."""
    known, mean = values[~np.isnan(values)], known_mean(values)
    margin = stats.t.ppf(0.975, len(known) - 1) * stats.sem(known) if len(known) > 1 else math.nan
    return mean, mean - margin, mean + margin


def _interval(shares: np.ndarray, signed: bool = False) -> str:
    possible = np.clip(mean_interval(100 * shares), None if signed else 0, 100)
    mean, low, high = (f"{value:{'+' * signed}.1f}" for value in possible)
    return "-" if "nan" in mean else mean if "nan" in low else f"{mean} [{low}, {high}]"
