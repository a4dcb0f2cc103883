"""What is logged about a batch of rewarded traces."""

import math
from collections.abc import Sequence

import numpy as np

from rtwi_train.evaluation.metrics import auroc
from rtwi_train.reliability import Stages
from rtwi_train.rewards import Scores
from rtwi_train.trace import Trace

Row = dict[str, float]


def describe(group: list[Trace], k: int) -> list[Row]:
    """A row of numbers for each trace, small enough to send between ranks. NaN stands for "has none"."""
    shared = {
        "unanimous_groups": len({(trace.rewards or {})["correctness"] for trace in group}) == 1,
        "frac_reward_zero_std": not any(trace.advantage for trace in group),
    }
    return [{**shared, **_describe_trace(trace, k)} for trace in group]


def summarise(rows: Sequence[Row]) -> Row:
    columns = {name: np.array([row[name] for row in rows], dtype=float) for name in rows[0]}
    metrics = {name: _mean(values) for name, values in columns.items()}
    for name, values in columns.items():
        if name == "reward" or name.startswith("rewards/"):
            metrics["reward_std" if name == "reward" else name.removesuffix("mean") + "std"] = float(values.std(ddof=1))
    for name in Scores._fields:
        metrics[f"auroc/{name}"] = auroc(columns[f"{name}/score"], columns["rewards/correctness/mean"] > 0)
    return metrics


def _describe_trace(trace: Trace, k: int) -> Row:
    row = {
        "reward": trace.reward or 0.0,
        **{f"rewards/{name}/mean": value for name, value in (trace.rewards or {}).items()},
        **{f"{name}/score": value for name, value in Scores.of(trace, k)._asdict().items()},
        "completions/mean_length": len(trace.entropy),
        "completions/clipped_ratio": not trace.finished,
        "completions/turns": len(trace.turns),
        "tools/rate": trace.zoomed,
        "tools/calls": sum(turn.calls for turn in trace.turns),
        "tools/errors": sum(len(turn.errors) for turn in trace.turns),
    }
    for name, stage in vars(Stages.of(trace)).items():
        row[f"{name}/entropy"] = stage.mean_entropy if stage else math.nan
        row[f"{name}/length"] = stage.length if stage else math.nan
    return row


def _mean(values: np.ndarray) -> float:
    known = values[~np.isnan(values)]
    return float(known.mean()) if len(known) else math.nan
