"""The report's line charts. Each is an element that holds its points, which page/charts.js draws."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from html import escape
from pathlib import Path

import numpy as np

from rtwi_train.core.files import read_json
from rtwi_train.evaluation.results import ModelResults
from rtwi_train.metrics.measures import SCORES
from rtwi_train.metrics.table import checkpoint_runs
from rtwi_train.metrics.tally import Summary

Series = Mapping[str, Sequence[tuple[float, float]]]

# The logged figures that a run's section starts with, in this order. All others are a click away.
MAIN_FIGURES = (
    "reward",
    "zoom_reward",
    "rewards/.*/mean",
    "eval.(pass@1|loss)",
    "tools/rate",
    "signal/.*",
    "kl",
    "loss",
)


def model_charts(model: ModelResults) -> str:
    """HTML: accuracy against cost, and the reliability of right and wrong traces."""
    curves: dict[str, dict[str, list[tuple[float, float]]]] = defaultdict(lambda: defaultdict(list))
    for (mode, method, budget), (right, tokens) in model.curves().items():
        curves[mode][method].append((budget if mode == "offline" else tokens, 100 * right))
    tally = model.tallies[model.options.mode]
    scores = tally.scores(tally.qids)
    return (
        line_chart("Accuracy (%) against budget, offline", "traces a question", curves["offline"])
        + line_chart("Accuracy (%) against tokens, online", "tokens a question", curves["online"])
        + "".join(_distribution(name, scores[:, at], scores[:, 3]) for at, name in enumerate(SCORES))
    )


def _distribution(name: str, scores: np.ndarray, correct: np.ndarray) -> str:
    known = ~np.isnan(scores)
    edges = np.histogram_bin_edges(scores[known].astype(float), 20)
    series = {}
    for label, chosen in (("right", known & (correct == 1)), ("wrong", known & (correct == 0))):
        if chosen.any():
            shares = 100 * np.histogram(scores[chosen], edges)[0] / chosen.sum()
            series[label] = list(zip((edges[:-1] + edges[1:]) / 2, shares, strict=True))
    subject = name if name == "leap" else f"{name} reliability"
    return line_chart(f"Traces (%) by {subject}, of {known.sum():,}", subject, series)


def checkpoint_charts(summaries: Mapping[str, Summary]) -> str:
    """HTML: accuracy against step, for each run of which several checkpoints were evaluated."""
    charts = []
    for run, names in checkpoint_runs(summaries).items():
        series = {
            measure: [(step, 100 * summaries[name].get(measure, math.nan)) for step, name in names.items()]
            for measure in ("pass@1", "majority", "rtwi")
        }
        charts.append(line_chart(f"Accuracy (%) of the checkpoints of {run}", "step", series))
    return "".join(charts)


def training_charts(run: Path) -> tuple[str, str]:
    """HTML: the main figures in a training run's newest log, and all others. Empty if it has no log."""
    states = [run / "trainer_state.json", *run.glob("checkpoint-*/trainer_state.json")]
    newest = max((path for path in states if path.exists()), key=lambda path: path.stat().st_mtime, default=None)
    logged = defaultdict(list)
    for line in read_json(newest)["log_history"] if newest else []:
        for name, value in line.items():
            # The line with the run's time holds its totals, which make no curve.
            if isinstance(value, int | float) and name not in ("step", "epoch") and "train_runtime" not in line:
                logged[name].append((line["step"], value))
    charts = {name: line_chart(name, "step", {"value": points}) for name, points in sorted(logged.items())}
    main = [name for pattern in MAIN_FIGURES for name in charts if re.fullmatch(pattern, name)]
    return "".join(map(charts.pop, main)), "".join(charts.values())


def line_chart(title: str, x_label: str, series: Series) -> str:
    """HTML, with the names escaped. Points that are not finite are left out, and no points give no chart."""
    finite = {
        name: [[x, float(f"{y:.6g}")] for x, y in points if math.isfinite(x) and math.isfinite(y)]
        for name, points in series.items()
    }
    if not any(finite.values()):
        return ""
    chart = json.dumps({"x": x_label, "series": list(finite.items())}, separators=(",", ":"))
    return f'<figure data-chart="{escape(chart)}"><figcaption>{escape(title)}</figcaption></figure>'
