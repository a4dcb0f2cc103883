"""A run's figures."""

import math
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from ablation.arms import in_order
from rtwi_train.core.files import read_json
from rtwi_train.metrics.measures import SCORES
from rtwi_train.metrics.statistics import auroc, known_mean
from rtwi_train.metrics.tally import Summary, model_groups

Result = dict[str, Any]  # None stands for a figure that the run does not have
Results = dict[str, dict[int, Result]]  # by arm and seed

RESULT, TRAINING = "result.json", "training.json"
ACCURACIES = ("pass@1", "majority", "rtwi")
STAGES = ("mining", "reasoning")
PREDICTORS = (*SCORES, "length")  # of being right; by length, the shorter trace is the likelier


def measure(summary: Summary, traces: Path) -> Result:
    tables, entropies = [], []
    for _, group in model_groups(traces):
        graded = [each for each in group.ballots if each.trace.finished and each.correct is not None]
        rows = [[*group.scores(each), -each.tokens, each.correct] for each in graded]
        tables.append(np.array(rows, dtype=float).reshape(-1, len(PREDICTORS) + 1))
        for ballot in group.ballots:
            stages = (getattr(ballot.stages, name) for name in STAGES)
            entropies.append([stage.mean_entropy if stage else math.nan for stage in stages])
    figures = {
        **{name: summary[name] for name in (*ACCURACIES, "tool_rate")},
        "grounded": math.nan if summary["grounded"] is None else summary["grounded"],
        "tokens": summary["tokens_per_trace"],
        **{f"entropy_{name}": known_mean(column) for name, column in zip(STAGES, np.array(entropies).T, strict=True)},
    }
    pooled = np.concatenate(tables)
    for at, name in enumerate(PREDICTORS):
        figures[f"auroc_{name}"] = auroc(pooled[:, at], pooled[:, -1])
        # The reward and the vote compare traces of one question, so telling easy questions from hard is no use to them.
        figures[f"auroc_within_{name}"] = known_mean(np.array([auroc(own[:, at], own[:, -1]) for own in tables]))
    return {name: None if math.isnan(value) else value for name, value in figures.items()}


def finished_runs(out: Path) -> Results:
    results: Results = defaultdict(dict)
    for result in sorted(map(read_json, out.glob(f"seed-*/*/{RESULT}")), key=lambda result: result["seed"]):
        results[result["arm"]][result["seed"]] = result
    return {arm: results[arm] for arm in in_order(set(results))}
