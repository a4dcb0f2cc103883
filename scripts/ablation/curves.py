"""curves.html: the arms' learning curves, above their tables."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from ablation.arms import COLD_START
from ablation.results import TRAINING, Results
from ablation.tables import format_comparison
from rtwi_train.core.files import read_json, refuse_foreign, replacing, starts_like
from rtwi_train.evaluation.report.assets import CHART_SCRIPT, STYLE, TEMPLATES
from rtwi_train.evaluation.report.charts import line_chart
from rtwi_train.metrics.statistics import known_mean

CHARTS = {
    "Right traces": "rewards/correctness/mean",
    "Agreement with the vote": "rewards/zoom_vote/mean",
    "Tool rate": "tools/rate",
    "Mining entropy": "mining/entropy",
    "Reasoning entropy": "reasoning/entropy",
    "AUROC of reasoning": "auroc/reasoning",
}
FILE_NAME = "curves.html"
PAGE = """<!doctype html><meta charset="utf-8"><title>{{ title }}</title><style>{{ style | safe }}</style>
<h1>{{ title }}</h1>
{% for heading, charts in sections.items() %}<h2>{{ heading }}</h2><div class="charts">{{ charts | safe }}</div>
{% endfor %}<h2>Test</h2><pre class="scroll">{{ tables }}</pre><script>{{ script | safe }}</script>"""

History = list[dict[str, float]]


def check_curves(out: Path) -> None:
    """Refuse to write over a page that is not ours, which starts with our title and style."""
    ours = rb'<!doctype html><meta charset="utf-8"><title>[^<]*</title><style>.*\.charts'
    refuse_foreign(out / FILE_NAME, lambda path: starts_like(path, ours))


def write_curves(out: Path, results: Results) -> Path:
    """Write the page, and return its path."""
    check_curves(out)
    histories = {
        arm: {seed: read_json(out / f"seed-{seed}" / arm / TRAINING) for seed in runs}
        for arm, runs in results.items()
        if arm != COLD_START
    }
    seeds = sorted({seed for own in histories.values() for seed in own})
    # Means over different seeds would show the seeds' luck as a gap between arms.
    shared = [seed for seed in seeds if all(seed in own for own in histories.values())]
    sections = {f"Mean of seeds {', '.join(map(str, shared))}": shared} if len(shared) > 1 else {}
    sections |= {f"Seed {seed}": [seed] for seed in seeds}
    charts = {heading: _charts(histories, chosen) for heading, chosen in sections.items()}
    page = TEMPLATES.from_string(PAGE).render(
        title=out.resolve().name, sections=charts, tables=format_comparison(results), style=STYLE, script=CHART_SCRIPT
    )
    with replacing(out / FILE_NAME) as file:
        file.write(page)
    return out / FILE_NAME


def _charts(histories: dict[str, dict[int, History]], seeds: list[int]) -> str:
    chosen = {arm: [own[seed] for seed in seeds if seed in own] for arm, own in histories.items()}
    return "".join(
        line_chart(title, "step", {arm: mean_curve(own, metric) for arm, own in chosen.items()})
        for title, metric in CHARTS.items()
    )


def mean_curve(histories: Iterable[History], metric: str) -> list[tuple[float, float]]:
    by_step = defaultdict(list)
    for history in histories:
        for entry in history:
            by_step[entry["step"]].append(entry.get(metric))
    return [(step, known_mean(np.array(values, dtype=float))) for step, values in sorted(by_step.items())]
