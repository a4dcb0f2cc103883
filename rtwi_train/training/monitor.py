"""What is logged about a batch of rewarded traces."""

import math
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from rtwi_train.backends import ranks
from rtwi_train.core.trace import Trace
from rtwi_train.metrics.statistics import auroc, known_mean
from rtwi_train.rtwi.reliability import Stages
from rtwi_train.rtwi.rewards import Scores
from rtwi_train.training.task import Groups

Row = dict[str, float]


def batch_metrics(first: Groups, final: Groups, k: int) -> Row:
    """Over all ranks. They describe the first draw: the groups that dynamic sampling keeps are a biased sample."""
    rows = [row for group in first for row in describe([episode.trace for episode in group], k)]
    skipped, refilled = (not group for group in first), (new is not old for new, old in zip(final, first, strict=True))
    tokens = sum(len(episode.prompt) + len(episode.suffix) for group in final for episode in group)
    every, *counts = zip(*ranks.gather((rows, sum(skipped), sum(refilled), tokens, len(first))), strict=True)
    skips, refills, all_tokens, asked = map(sum, counts)
    metrics = summarise([row for own in every for row in own]) if any(every) else {}
    return {**metrics, "skipped_questions": skips / asked, "refilled_groups": refills / asked, "num_tokens": all_tokens}


def pass_metrics(own: Row, tokens: int) -> Row:
    """Over the ranks whose pass had any tokens. A name's ending says whether it is a mean or an extreme."""
    rows = [(row, count) for row, count in ranks.gather((own, tokens)) if count]
    metrics = {}
    for name in dict.fromkeys(name for row, _ in rows for name in row):
        values, weights = zip(*((row[name], count) for row, count in rows if name in row), strict=True)
        extreme = {"min": min, "max": max}.get(name[-3:])
        metrics[name] = extreme(values) if extreme else float(np.average(values, weights=weights))
    return metrics


def sampler_gap(logps: Tensor, drawn: Tensor, mask: Tensor) -> Row:
    """How far the trainer's log-probabilities are from those with which the tokens were drawn."""
    gaps = (logps - drawn)[mask.bool() & ~drawn.isnan()].abs()
    return {"sampler_gap/mean": gaps.mean().item(), "sampler_gap/max": gaps.max().item()} if len(gaps) else {}


def describe(group: list[Trace], k: int) -> list[Row]:
    """A row of numbers for each trace, small enough to send between ranks. NaN stands for "has none"."""
    shared = {
        "unanimous_groups": len({trace.rewards["correctness"] for trace in group if trace.rewards}) <= 1,
        "frac_reward_zero_std": not any(trace.advantage for trace in group),
    }
    return [{**shared, **_describe_trace(trace, k)} for trace in group]


def summarise(rows: Sequence[Row]) -> Row:
    names = dict.fromkeys(name for row in rows for name in row)
    columns = {name: np.array([row.get(name, math.nan) for row in rows], dtype=float) for name in names}
    metrics = {name: known_mean(values) for name, values in columns.items()}
    for name, values in columns.items():
        if name == "reward" or name.startswith("rewards/"):
            metrics["reward_std" if name == "reward" else name.removesuffix("mean") + "std"] = math.sqrt(
                known_mean((values - metrics[name]) ** 2)
            )
    for name in Scores._fields:
        metrics[f"auroc/{name}"] = auroc(
            columns[f"{name}/score"], columns.get("rewards/correctness/mean", np.full(len(rows), math.nan))
        )
    return metrics


def _describe_trace(trace: Trace, k: int) -> Row:
    row = {
        "reward": math.nan if trace.reward is None else trace.reward,
        **({"judge/failure_rate": trace.verdict == "failed"} if trace.verdict else {}),
        **{f"rewards/{name}/mean": value for name, value in (trace.rewards or {}).items()},
        **{f"{name}/score": value for name, value in Scores.of(trace, k)._asdict().items()},
        "completions/mean_length": len(trace.entropy),
        "completions/clipped_ratio": not trace.finished,
        "completions/turns": len(trace.turns),
        "tools/rate": trace.zoomed,
        "tools/calls": sum(len(turn.call_spans) for turn in trace.turns),
        "tools/errors": sum(len(turn.errors) for turn in trace.turns),
    }
    for name, stage in vars(Stages.of(trace)).items():
        row[f"{name}/entropy"] = stage.mean_entropy if stage else math.nan
        row[f"{name}/length"] = stage.length if stage else math.nan
    return row
