"""The report's tables and charts."""

from collections.abc import Sequence
from dataclasses import replace
from html import escape
from pathlib import Path

import numpy as np

from rtwi_train.core.files import read_json
from rtwi_train.evaluation.report.charts import line_chart
from rtwi_train.metrics import table
from rtwi_train.metrics.measures import SCORES, Group
from rtwi_train.metrics.tally import Tally, summarise_models
from rtwi_train.rtwi.voting import Unavailable, VoteOptions, vote

CURVES = {"offline": ("majority", "rtwi"), "online": ("majority", "asc", "rtwi")}
TRAINING_CHARTS = {
    "Right traces": ["rewards/correctness/mean"],
    "Shaped terms": [f"rewards/{name}/mean" for name in SCORES],
    "Stage entropy": ["mining/entropy", "reasoning/entropy"],
    "Tool rate and unanimous groups": ["tools/rate", "unanimous_groups"],
    "AUROC against correctness": [f"auroc/{name}" for name in SCORES],
    "Loss": ["loss"],
}


class ModelOverview:
    """One model's figures, gathered a question at a time."""

    def __init__(self, first: Group, options: VoteOptions) -> None:
        self.options = first.live or options
        modes = [self.options.mode] if first.live else dict.fromkeys([options.mode, "offline", "online"])
        self.tallies = {mode: Tally(replace(self.options, mode=mode)) for mode in modes}
        most = 0 if first.live else options.budget or len(first.ballots)
        self._budgets = sorted({*(2**power for power in range(most.bit_length())), most} - {0})
        self._points = [
            (mode, method, size) for mode, own in CURVES.items() for method in own for size in self._budgets
        ]
        self._outcomes: dict[str | int, np.ndarray] = {}

    def add(self, group: Group) -> None:
        for tally in self.tallies.values():
            tally.add(group)
        try:
            votes = [vote(m, group.ballots, replace(self.options, mode=mode, budget=n)) for mode, m, n in self._points]
        except Unavailable:  # too few traces: the question is in no point of the curves
            return
        self._outcomes[group.first.qid] = np.array([[group.is_right(each), each.tokens] for each in votes], dtype=float)

    def charts(self) -> list[str]:
        charts = []
        graded = [outcome for outcome in self._outcomes.values() if outcome.size and not np.isnan(outcome).any()]
        if graded:
            means = dict(zip(self._points, np.mean(graded, axis=0).tolist(), strict=True))
            by_budget = {m: [(n, 100 * means["offline", m, n][0]) for n in self._budgets] for m in CURVES["offline"]}
            points = {m: [means["online", m, n] for n in self._budgets] for m in CURVES["online"]}
            by_tokens = {method: [(tokens, 100 * right) for right, tokens in own] for method, own in points.items()}
            charts.append(line_chart("Accuracy against budget, offline", "traces a question", by_budget))
            charts.append(line_chart("Accuracy against tokens, online", "tokens a question", by_tokens))
        tally = self.tallies[self.options.mode]
        scores = tally.scores(tally.qids)
        return charts + [_distribution(name, scores[:, at], scores[:, 3]) for at, name in enumerate(SCORES)]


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


def results_section(models: dict[str, ModelOverview]) -> str:
    if not models:
        return ""
    first = next(iter(models.values()))
    by_mode = {
        mode: summarise_models({name: each.tallies[mode] for name, each in models.items() if mode in each.tallies})
        for mode in first.tallies
    }
    main = by_mode[first.options.mode]
    parts = ["<h2>Results</h2>", _table(table.model_rows(main))]
    parts += [f'<p class="note">{escape(note)}</p>' for note in [table.LEGEND, *table.notes(main)]]
    for mode, summaries in by_mode.items():
        parts.append(_folded(f"Every method, {mode}", _table(table.method_rows(summaries))))
    parts.append(_folded("pass@k, and how well reliability tells right from wrong", _table(table.trace_rows(main))))
    if categories := table.by_category(main):
        tables = (rows(categories) for rows in (table.model_rows, table.trace_rows, table.method_rows))
        parts.append(_folded("By category", "".join(map(_table, tables))))
    for index, (name, model) in enumerate(models.items()):
        parts.append(_folded(f"Charts: {name}", _row_of(model.charts()), shown=index == min(1, len(models) - 1)))
    return "".join(parts)


def training_section(runs: Sequence[Path]) -> str:
    parts = []
    for run in runs:
        states = [run / "trainer_state.json", *run.glob("checkpoint-*/trainer_state.json")]
        newest = max((path for path in states if path.exists()), key=lambda path: path.stat().st_mtime, default=None)
        history = read_json(newest)["log_history"] if newest else []
        charts = [
            line_chart(title, "step", {n: [(e["step"], e[n]) for e in history if e.get(n) is not None] for n in names})
            for title, names in TRAINING_CHARTS.items()
        ]
        if any(charts):
            parts.append(_folded(run.name, _row_of(charts), shown=run == runs[-1]))
    return "<h2>Training</h2>" * bool(parts) + "".join(parts)


def _table(rows: table.Rows) -> str:
    tags = ["th"] + ["td"] * (len(rows) - 1)
    cells = ("".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row) for tag, row in zip(tags, rows, strict=True))
    return '<div class="scroll"><table>' + "".join(f"<tr>{row}</tr>" for row in cells) + "</table></div>"


def _row_of(charts: list[str]) -> str:
    return f'<div class="charts">{"".join(charts)}</div>'


def _folded(title: str, content: str, shown: bool = False) -> str:
    return f"<details{' open' * shown}><summary>{escape(title)}</summary>{content}</details>"
