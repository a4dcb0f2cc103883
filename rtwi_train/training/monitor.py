"""What is logged about a batch of rewarded traces."""

import math
from collections.abc import Sequence

import numpy as np

from rtwi_train.reliability import Stages
from rtwi_train.rewards import Scores
from rtwi_train.statistics import auroc, known_mean
from rtwi_train.trace import Trace

Row = dict[str, float]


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
