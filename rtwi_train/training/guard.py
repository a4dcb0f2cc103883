"""Follows what reliability is worth in a run, and stops a run without answers that collapses."""

import sys
import warnings
from copy import deepcopy
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import TypeAdapter, ValidationError
from transformers import TrainerControl, TrainerState

from rtwi_train.backends import ranks
from rtwi_train.core.errors import InputError
from rtwi_train.core.files import read_json, write_json
from rtwi_train.core.trace import Trace
from rtwi_train.grading import credit_of
from rtwi_train.rollout.episode import Group
from rtwi_train.rtwi.zoom_terms import Evidence
from rtwi_train.training.collapse import COLLAPSED, HEALTHY, LEAST_SHARE, WINDOW, Sighting, Windows
from rtwi_train.training.config import RTWIConfig
from rtwi_train.training.hooks import Hook
from rtwi_train.training.signal import ENOUGH_GROUPS, Products, Signal

FILE_NAME = "rtwi_guard.json"
NO_SIGNAL = {
    "labelled": "does not tell right traces from wrong ones, so it earns nothing, as in plain GRPO",
    "unlabelled": "is no higher in traces that others agree with, so rows without an answer may teach nothing or do "
    "harm. Check the run on eval_data, or give the model a cold start in which some zooms miss",
}


class Collapse(InputError):
    """A run collapsed, and has no checkpoint to go back to."""


@dataclass
class History:
    """What the guard has seen, on all ranks. Every checkpoint holds it."""

    version: Literal[1] = 1
    signals: dict[str, Signal] = field(default_factory=lambda: {kind: Signal() for kind in NO_SIGNAL})
    windows: Windows = field(default_factory=Windows)
    # Steps of checkpoints. One is healthy once a whole window that was sampled after it has been found healthy.
    last_saved: int = 0
    before_window: int = 0
    healthy: int = 0
    start_metric: float | None = None  # on eval_data, before the first step


class Guard(Hook):
    def __init__(self, args: RTWIConfig) -> None:
        self._args, self._history = args, History()
        self._at_last_step = History()  # a step that is given up must leave no mark on the checkpoint
        self._folders = [Path(args.output_dir)]  # that may hold the run's checkpoints
        self.collapse = ""  # what was seen, if the run was stopped

    @property
    def slope(self) -> float:
        return self._history.signals["labelled"].slope

    def observe(self, drawn: list[Group]) -> dict[str, float]:
        """Takes in a batch, on all ranks together, and returns figures for the log."""
        rows = [self._describe([episode.trace for episode in group]) for group in drawn if self._follows(group)]
        rows = [row for of_rank in ranks.gather(rows) for row in of_rank]
        history, figures = self._history, {}
        for kind, signal in history.signals.items():
            had = signal.groups
            for products in (products for of_kind, products, _ in rows if of_kind == kind):
                signal.add(products)
            if had < ENOUGH_GROUPS <= signal.groups and not signal.slope:
                self._warn(f"so far, for this model and data, reasoning reliability {NO_SIGNAL[kind]}")
            figures[f"signal/{kind}"] = signal.correlation
        if self._args.unlabelled and not history.windows.filling:
            history.before_window = history.last_saved
        is_first = not history.windows.first
        if history.windows.add([sighting for *_, sighting in rows if sighting]):
            if is_first and history.windows.first["other_answers"] < LEAST_SHARE:
                self._warn("most questions without an answer get one and the same. If that is wrong, stop the run")
            figures |= {f"health/{name}": value for name, value in history.windows.latest.items()}
            if not history.windows.fallen_below(HEALTHY):
                history.healthy = history.before_window
        return figures

    def on_step_end(self, args: RTWIConfig, state: TrainerState, control: TrainerControl, **_: object) -> None:
        self._at_last_step = deepcopy(self._history)
        if not args.stop_on_collapse or not (faults := self._history.windows.fallen_below(COLLAPSED)):
            return
        self.collapse = f"training without answers collapsed by step {state.global_step}: {'; '.join(faults)}"
        if not (kept := self._checkpoint_to_go_back_to(state)):
            raise Collapse(
                f"{self.collapse}. No checkpoint is known to be healthy, so the model that the run started from is "
                "the one to keep. Try a lower learning_rate, a higher beta, or more frequent saves"
            )
        self.has_chosen_the_result = control.should_training_stop = args.load_best_model_at_end = True
        state.best_model_checkpoint = str(kept)
        if args.should_save:
            print(f"Stopping: {self.collapse}. The result is {kept}.", file=sys.stderr)

    def on_evaluate(
        self, args: RTWIConfig, state: TrainerState, control: TrainerControl, metrics: dict[str, float], **_: object
    ) -> None:
        if args.metric_for_best_model and not state.global_step:
            self._history.start_metric = metrics.get(f"eval_{args.metric_for_best_model.removeprefix('eval_')}")

    def on_save(self, args: RTWIConfig, state: TrainerState, control: TrainerControl, **_: object) -> None:
        self._history.last_saved = state.global_step

    def checkpoints_to_keep(self) -> list[int]:
        """The last healthy one, and the one that is being judged."""
        return [self._history.healthy, self._history.before_window]

    def on_load(self, checkpoint: Path | None) -> None:
        self._history, self.collapse, self.has_chosen_the_result = History(), "", False
        self._folders += [checkpoint.parent] if checkpoint else []
        if checkpoint and (path := checkpoint / FILE_NAME).exists():  # earlier releases wrote none
            try:
                self._history = TypeAdapter(History).validate_python(read_json(path))
            except ValidationError:
                raise InputError(f"{path} is damaged, or comes from a later release of rtwi-train") from None
        self._at_last_step = deepcopy(self._history)

    def on_train_begin(self, args: RTWIConfig, state: TrainerState, control: TrainerControl, **_: object) -> None:
        self._history.last_saved = state.global_step  # that of the checkpoint that it resumes from
        if state.global_step >= state.max_steps:  # it will take no step, and may have collapsed in its last
            self.on_step_end(args, state, control)
        questions = state.max_steps // args.steps_a_batch * args.generation_batch_size // args.num_generations
        if args.unlabelled and args.stop_on_collapse and questions < 2 * WINDOW:
            self._warn(f"a collapse shows only after {2 * WINDOW} questions, and this run asks {questions}")

    def on_write(self, folder: Path) -> None:
        if folder.name.startswith("checkpoint-"):
            write_json(folder / FILE_NAME, asdict(self._at_last_step))

    def _checkpoint_to_go_back_to(self, state: TrainerState) -> Path | None:
        """The best by eval_data if it beats the start, or else the last healthy one."""
        best, start, steps = state.best_metric, self._history.start_metric, [self._history.healthy]
        if best is not None and start is not None and (best > start if self._args.greater_is_better else best < start):
            steps.insert(0, state.best_global_step)
        return next(filter(Path.exists, (at / f"checkpoint-{step}" for step in steps for at in self._folders)), None)

    def _warn(self, message: str) -> None:
        if self._args.should_save:
            warnings.warn(message, stacklevel=1)

    def _follows(self, group: Group) -> bool:
        """Whether its rewards read reliability as the zoom terms do."""
        return bool(group) and (self._args.shaping == "zoom" or group[0].trace.ground_truth is None)

    def _describe(self, group: list[Trace]) -> tuple[str, Products, Sighting | None]:
        """A group in a few numbers, to send between ranks."""
        evidence = Evidence(group, self._args.shuffle_reliability)
        ranked = evidence.comparable & all(trace.verdict != "failed" for trace in group)
        places = evidence.reasoning_ranks()[ranked]
        if group[0].ground_truth is not None:
            credits = np.array([credit_of(trace) for trace in group], dtype=float)
            return "labelled", Products.of(places, credits[ranked]), None
        answer, agrees = evidence.winner("majority")
        dissent = (agrees == 0) & [trace.answer is not None for trace in group]
        sighting = Sighting(answer, evidence.doubts()[dissent].tolist(), float(evidence.called.mean()))
        return "unlabelled", Products.of(places, evidence.support()[ranked]), sighting
