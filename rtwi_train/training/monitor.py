"""What is logged and saved about a batch, and the faults that show in those figures."""

import math
import warnings
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from torch import Tensor

from rtwi_train.backends import ranks
from rtwi_train.core.errors import InputError
from rtwi_train.core.trace import Trace
from rtwi_train.data import Origin
from rtwi_train.grading import is_correct
from rtwi_train.metrics.statistics import auroc, known_mean
from rtwi_train.rollout.environment import Environment
from rtwi_train.rollout.episode import Group
from rtwi_train.rtwi.boxes import share_held
from rtwi_train.rtwi.reliability import Stages
from rtwi_train.rtwi.shaping import Scores
from rtwi_train.training.config import RTWIConfig
from rtwi_train.training.ownership import save_log

PATIENCE = 5  # batches in a row
MAX_SAMPLER_GAP = 0.5  # nats a token. Rounding gives hundredths
OF_GRADES = ("reward", "zoom_reward", "unanimous", "grounded")  # how the names of figures that need grades start

Figures = dict[str, float]  # NaN stands for "has none"


class Monitor:
    def __init__(self, args: RTWIConfig, environment: Environment, origin: Origin | None) -> None:
        self._args, self._origin = args, origin
        self._has_tools = environment.family.reads_images and environment.settings.zoom
        self._streaks: Counter[str] = Counter()

    def save_groups(self, step: int, groups: list[Group]) -> None:
        args, folder = self._args, Path(self._args.output_dir, "traces")
        traces = [episode.trace for group in groups[: args.trace_groups] for episode in group]
        if traces and args.should_save and args.trace_steps and step % args.trace_steps < args.steps_a_batch:
            save_log(folder / f"step-{step:06d}.jsonl", traces, self._origin)

    def describe_batch(self, drawn: list[Group], kept: list[Group], logged: Sequence[Figures] = ()) -> Figures:
        """Over all ranks. It describes the first draw: the groups that dynamic sampling keeps are a biased sample."""
        k = self._args.reliability_k
        traces = [figures for group in drawn for figures in _describe_group([row.trace for row in group], k)]
        questions = [
            {"skipped_questions": not old, "refilled_groups": new is not old}
            for old, new in zip(drawn, kept, strict=True)
        ]
        tokens = sum(len(episode.prompt) + len(episode.suffix) for group in kept for episode in group)
        rows, counts = zip(*ranks.gather(([*traces, *questions, *logged], tokens)), strict=True)
        figures = _summarise([row for of_rank in rows for row in of_rank])
        self._check(figures)
        return figures | {"num_tokens": sum(counts)}

    def _check(self, figures: Figures) -> None:
        """Every rank sees the same figures, so all stop together."""
        failures = figures.get("judge/failure_rate", 0)
        if self._lasts("judge", failures > 0.5 or (failures > 0 and figures["frac_reward_zero_std"] == 1)):
            raise InputError(f"the judge failed for {PATIENCE} batches in a row. Restore it and resume")
        if self._lasts("images", figures["skipped_questions"] == 1):
            raise InputError(
                f"no question of the last {PATIENCE} batches could be asked. Restore the images and resume"
            )
        if self._lasts("tools", self._has_tools and figures.get("tools/rate") == 0):
            warnings.warn(
                f"no trace of the last {PATIENCE} batches got a crop. A model that never zooms cannot learn to: "
                "see tools/errors, give it a cold start, or, with answers, raise tool_weight",
                stacklevel=1,
            )

    def _lasts(self, fault: str, happens: bool) -> bool:
        self._streaks[fault] = self._streaks[fault] + 1 if happens else 0
        return self._streaks[fault] == PATIENCE


def describe_pass(logged: Figures, gaps: Tensor, is_on_policy: bool) -> Figures:
    """trl's figures of one pass, over the ranks whose pass had any tokens.

    `gaps` has, for each token, the trainer's log-probability less the one with which it was drawn.
    """
    if len(known := gaps[~gaps.isnan()].abs()):
        logged = logged | {"sampler_gap/mean": known.mean().item(), "sampler_gap/max": known.max().item()}
    rows = [(row, tokens) for row, tokens in ranks.gather((logged, len(gaps))) if tokens]
    figures = {}
    for name in dict.fromkeys(name for row, _ in rows for name in row):
        values, weights = zip(*((row[name], tokens) for row, tokens in rows if name in row), strict=True)
        extreme = {"min": min, "max": max}.get(name[-3:])
        figures[name] = extreme(values) if extreme else float(np.average(values, weights=weights))
    if is_on_policy and (gap := figures.get("sampler_gap/mean", 0)) > MAX_SAMPLER_GAP:
        raise InputError(
            f"the sampler's log-probabilities differ from the trainer's by {gap:.2f} a token, so it is not sampling "
            "from the model that is trained. If it is a vLLM server, were the weights changed after it started?"
        )
    return figures


def _summarise(rows: Sequence[Figures]) -> Figures:
    names = dict.fromkeys(name for row in rows for name in row)
    columns = {name: np.array([row.get(name, math.nan) for row in rows], dtype=float) for name in names}
    if any(row.get("judge/failure_rate") for row in rows):
        # Exact matches never reach the judge, so the traces that were graded are a biased sample.
        columns = {name: values for name, values in columns.items() if not name.startswith(OF_GRADES)}
    figures = {name: known_mean(values) for name, values in columns.items()}
    for name, values in columns.items():
        if name == "reward" or name.startswith("rewards/"):
            if abs(figures[name]) < 1e-12:  # a rank's mean is 0, and a chart would magnify its rounding
                figures[name] = 0.0
            deviation = math.sqrt(known_mean((values - figures[name]) ** 2))
            figures["reward_std" if name == "reward" else name.removesuffix("mean") + "std"] = deviation
    for name in Scores._fields if "rewards/correctness/mean" in columns else ():
        figures[f"auroc/{name}"] = auroc(columns[f"{name}/score"], columns["rewards/correctness/mean"])
    return figures


def _describe_group(group: list[Trace], k: int) -> list[Figures]:
    """A row of numbers for each trace, small enough to send between ranks."""
    outcomes = {trace.rewards.get("correctness", trace.rewards.get("zoom_vote")) for trace in group if trace.rewards}
    shared = {
        "unanimous_groups": len(outcomes) <= 1,
        "frac_reward_zero_std": not any(any(trace.turn_advantages) for trace in group),
    }
    return [{**shared, **_describe_trace(trace, k)} for trace in group]


def _describe_trace(trace: Trace, k: int) -> Figures:
    row = {
        "reward": math.nan if trace.reward is None else trace.reward,
        **({} if trace.zoom_reward is None else {"zoom_reward": trace.zoom_reward}),
        **({"grounded": share_held(trace) == 1} if trace.gold_boxes and is_correct(trace) else {}),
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
