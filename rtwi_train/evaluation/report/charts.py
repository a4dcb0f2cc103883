"""The report's line charts, as inline SVG."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from rtwi_train.core.files import read_json
from rtwi_train.evaluation.results import CURVES, ModelResults
from rtwi_train.metrics.measures import SCORES

Series = Mapping[str, Sequence[tuple[float, float]]]

TEMPLATES = Environment(loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined)
MAX_POINTS = 400
TRAINING_CHARTS = {
    "Right traces": ["rewards/correctness/mean"],
    "Shaped terms": [f"rewards/{name}/mean" for name in SCORES],
    "Stage entropy": ["mining/entropy", "reasoning/entropy"],
    "Tool rate and unanimous groups": ["tools/rate", "unanimous_groups"],
    "AUROC against correctness": [f"auroc/{name}" for name in SCORES],
    "Loss": ["loss"],
}


def model_charts(model: ModelResults) -> str:
    """HTML: accuracy against cost, and the reliability of right and wrong traces."""
    charts, budgets, tally = [], model.budgets, model.tallies[model.options.mode]
    if means := model.curves():
        by_budget = {name: [(n, 100 * means["offline", name, n][0]) for n in budgets] for name in CURVES["offline"]}
        online = {name: [means["online", name, n] for n in budgets] for name in CURVES["online"]}
        by_tokens = {name: [(tokens, 100 * right) for right, tokens in points] for name, points in online.items()}
        charts.append(line_chart("Accuracy against budget, offline", "traces a question", by_budget))
        charts.append(line_chart("Accuracy against tokens, online", "tokens a question", by_tokens))
    scores = tally.scores(tally.qids)
    return "".join(charts + [_distribution(name, scores[:, at], scores[:, 3]) for at, name in enumerate(SCORES)])


def _distribution(name: str, scores: np.ndarray, correct: np.ndarray) -> str:
    known = ~np.isnan(scores)
    edges = np.histogram_bin_edges(scores[known].astype(float), 20)
    series = {}
    for label, chosen in (("right", known & (correct == 1)), ("wrong", known & (correct == 0))):
        if chosen.any():
            shares = 100 * np.histogram(scores[chosen], edges)[0] / chosen.sum()
            series[f"{label} ({chosen.sum():,})"] = list(zip((edges[:-1] + edges[1:]) / 2, shares, strict=True))
    subject = name if name == "leap" else f"{name} reliability"
    return line_chart(f"Traces (%) by {subject}", subject, series)


def training_charts(run: Path) -> str:
    """HTML: the curves in a training run's newest log. Empty if it has none."""
    states = [run / "trainer_state.json", *run.glob("checkpoint-*/trainer_state.json")]
    newest = max((path for path in states if path.exists()), key=lambda path: path.stat().st_mtime, default=None)
    history = read_json(newest)["log_history"] if newest else []
    return "".join(
        line_chart(title, "step", {n: [(e["step"], e[n]) for e in history if e.get(n) is not None] for n in names})
        for title, names in TRAINING_CHARTS.items()
    )


def line_chart(title: str, x_label: str, series: Series) -> str:
    """HTML, with the names escaped. Points that are not finite are left out, and no points give no chart."""
    series = {name: [point for point in points if all(map(math.isfinite, point))] for name, points in series.items()}
    series = {name: points[:: math.ceil(len(points) / MAX_POINTS)] for name, points in series.items() if points}
    if not series:
        return ""
    x_ticks, y_ticks = (_ticks([point[axis] for points in series.values() for point in points]) for axis in (0, 1))
    template = TEMPLATES.get_template("page.chart.html")
    return template.render(title=title, x_label=x_label, series=series, x_ticks=x_ticks, y_ticks=y_ticks)


def _ticks(values: Sequence[float]) -> list[float]:
    """A few round numbers that enclose the values."""
    low, high = min(values), max(values)
    if high - low < 1e-9:
        low, high = low - 1, high + 1
    size = 10 ** math.floor(math.log10((high - low) / 4))
    step = next(size * factor for factor in (1, 2, 5, 10) if (high - low) / (size * factor) <= 5)
    return [round(n * step, 12) for n in range(math.floor(low / step), math.ceil(high / step) + 1)]
