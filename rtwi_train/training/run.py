"""What both trainers do so that a run survives: whole saves, resuming, and stopping on all ranks together."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState
from transformers.optimization import GreedyLR
from transformers.trainer_utils import TrainOutput

from rtwi_train.backends import ranks
from rtwi_train.backends.base import Backend
from rtwi_train.core.errors import InputError, Terminated
from rtwi_train.core.files import occupying, read_json, write_json
from rtwi_train.core.settings import save_settings
from rtwi_train.rollout.environment import Environment
from rtwi_train.training.checkpoints import DRAFTS, checkpoint_to_resume, keep_latest, saving
from rtwi_train.training.config import RTWIConfig, RunOptions
from rtwi_train.training.console import shorten_console
from rtwi_train.training.hooks import Hook
from rtwi_train.training.ownership import STATE, publish_save, refuse_users_files
from rtwi_train.training.resuming import RECORD, Record, record_of, refuse_changed_run
from rtwi_train.training.termination import Termination

HYPERPARAMETERS = ("lr", "initial_lr", "weight_decay", "betas", "eps", "momentum")  # of a parameter group


class Run(Trainer):
    """Comes first among the bases of both trainers."""

    backend: Backend
    environment: Environment
    args: RunOptions
    control: TrainerControl

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.termination = Termination()
        self._saved_step = 0
        self._run_record: Record = {}
        self._current_options = _CurrentOptions(self)
        self.add_callback(self._current_options)
        self.add_callback(_Saves(self))
        shorten_console(self)

    @property
    def can_resume_here(self) -> bool:
        """Whether a run that resumed from this step would go on as this one does."""
        return True

    @property
    def hooks(self) -> list[Hook]:
        return [callback for callback in self.callback_handler.callbacks if isinstance(callback, Hook)]

    def train(self, resume_from_checkpoint: str | bool | None = None, **kwargs: Any) -> TrainOutput:
        """Trains, or resumes from a checkpoint: its path, `latest`, or `auto` for the latest if there is one."""
        with ExitStack() as stack:
            with ranks.together():
                if ranks.rank() == 0:
                    stack.enter_context(occupying(Path(self.args.output_dir), "run"))
                resume = self._checkpoint_to_resume(resume_from_checkpoint or self.args.resume_from_checkpoint)
                for hook in self.hooks:
                    hook.on_load(Path(resume) if resume else None)
            stack.enter_context(self.termination.listening())
            output: TrainOutput = super().train(resume, **kwargs)
            with saving(Path(self.args.output_dir), self.args.should_save) as drafts:
                if self.args.should_save:
                    self.state.save_to_json(str(drafts / STATE))
        return output

    def create_scheduler(self, *args: Any, **kwargs: Any) -> LRScheduler:
        """transformers calls this just before it loads a checkpoint's optimizer and scheduler."""
        scheduler = super().create_scheduler(*args, **kwargs)
        self._current_options.remember(scheduler)
        return scheduler

    def get_batch_samples(self, batches: Iterator[Any], count: int, device: torch.device) -> tuple[list[Any], Any]:
        if self.state.global_step >= self.state.max_steps:  # resumed at its end, transformers would take one more step
            self.control.should_training_stop = True
            return [], None
        return super().get_batch_samples(batches, count, device)

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        """One forward and backward pass."""
        with self.backend.scoring(self.model):
            return Trainer.training_step(self, *args, **kwargs)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Saves the adapter or model with its settings, whole or not at all, and over none of the user's files."""
        folder = Path(output_dir or self.args.output_dir)
        if folder.parent.name == DRAFTS:  # part of a checkpoint
            return self._write_model(folder)
        self._check_weights()
        with saving(folder, self.args.should_save) as drafts:
            self._write_model(drafts)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        """transformers and trl write it straight into `output_dir`, where the user may have a README."""
        folder = self.args.output_dir
        with TemporaryDirectory(prefix=DRAFTS, dir=folder) as self.args.output_dir:
            try:
                super().create_model_card(*args, **kwargs)
                publish_save(Path(self.args.output_dir), Path(folder))
            finally:
                self.args.output_dir = folder

    @contextmanager
    def keeping_progress(self) -> Iterator[None]:
        """For a block that fails on all ranks or none, with the weights as the last step left them."""
        try:
            yield
        except (Exception, Terminated) as error:
            if self.state.global_step > self._saved_step and self.can_resume_here:
                self._save_checkpoint(self.model_wrapped, None)
            if self._saved_step and self.args.should_save:
                cause = "a signal" if isinstance(error, Terminated) else "an error"
                print(
                    f"Stopped by {cause}. Step {self._saved_step} is saved; go on with --resume_from_checkpoint latest",
                    file=sys.stderr,
                )
            raise

    def stop_if_asked(self) -> None:
        """After a signal, gives up the step in progress: launchers kill their workers within seconds."""
        if self.can_resume_here and any(ranks.gather(self.termination.requested)):
            with self.keeping_progress():
                raise Terminated

    def check_finite(self, loss: Tensor) -> Tensor:
        """Call before the backward pass, because DeepSpeed updates the weights within it."""
        if bad := [rank for rank, finite in enumerate(ranks.gather(bool(loss.isfinite()))) if not finite]:
            raise InputError(
                f"the loss of step {self.state.global_step + 1} is not finite on rank {bad[0]}, so it was not applied. "
                "Go on from the last checkpoint, perhaps with a lower learning_rate"
            )
        return loss

    def _checkpoint_to_resume(self, asked: str | bool | None) -> str | None:
        """Also refuses, before anything is written, a run that would ignore an option or replace a user's file."""
        args, folder = self.args, Path(self.args.output_dir)
        resume = checkpoint_to_resume(folder, asked)
        if args.should_save:
            lora = self.model.active_peft_config.to_dict() if isinstance(self.model, PeftModel) else None
            data = self.task if isinstance(args, RTWIConfig) else self.train_dataset.scripts
            self._run_record = record_of(args, self.environment, data, lora)
            if resume:
                *_, steps = self.set_initial_training_values(args, self.get_train_dataloader())
                refuse_changed_run(Path(resume), self._run_record, args, steps)
            refuse_users_files(folder, self.processing_class, lora is not None)
        in_folder = resume and Path(resume).resolve().parent == folder.resolve()
        self._saved_step = read_json(Path(resume, STATE))["global_step"] if resume and in_folder else 0
        return resume

    def _write_model(self, folder: Path) -> None:
        super().save_model(str(folder), _internal_call=True)
        if self.args.should_save:
            grader = self.task.grader if isinstance(self.args, RTWIConfig) else None
            save_settings(folder, self.environment.settings, self.environment.toolbox.names, grader and grader.name)
            for hook in self.hooks:
                hook.on_write(folder)

    @torch.no_grad()
    def _check_weights(self) -> None:
        shards = (getattr(weight, "ds_tensor", weight) for weight in self.model.parameters() if weight.requires_grad)
        if not all(ranks.gather(all(shard.isfinite().all() for shard in shards))):
            raise InputError(
                f"the weights after step {self.state.global_step} are not finite, so they were not saved. "
                "Go on from the last checkpoint, perhaps with a lower learning_rate"
            )

    def _save_checkpoint(self, model: nn.Module, trial: object) -> None:
        folder, step = Path(self.args.output_dir), self.state.global_step
        if step == self._saved_step:
            return
        self._check_weights()
        with saving(folder, self.args.should_save) as drafts:
            Trainer._save_checkpoint(self, model, trial)
            if self.state.best_global_step == step:  # transformers noted the draft's path
                self.state.best_model_checkpoint = str(folder / f"checkpoint-{step}")
            if self.args.should_save:
                self.state.save_to_json(str(drafts / f"checkpoint-{step}" / STATE))
                write_json(drafts / f"checkpoint-{step}" / RECORD, self._run_record)
        self._saved_step = step
        if self.args.push_to_hub and self.args.hub_strategy != "end":
            self.save_model(_internal_call=True)  # the push copies the same files there, unchecked
            Trainer._push_from_checkpoint(self, str(folder / f"checkpoint-{step}"))
        if self.args.should_save and (self.args.save_total_limit or 0) > 0:
            spared = [step for hook in self.hooks for step in hook.checkpoints_to_keep()]
            keep_latest(folder, self.args.save_total_limit, [self.state.best_global_step, *spared])

    def _determine_best_metric(self, metrics: dict[str, float], trial: object) -> bool:
        """The best step is saved even if no save is due, or there would be nothing to load at the end."""
        if any(hook.has_chosen_the_result for hook in self.hooks):
            return False
        is_best: bool = super()._determine_best_metric(metrics, trial)
        self.control.should_save |= is_best and self.args.keeps_best
        return is_best

    def _get_output_dir(self, trial: object) -> str:
        """Where transformers writes a checkpoint."""
        return str(Path(self.args.output_dir, DRAFTS))

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        """Does nothing: `_save_checkpoint` pushes a checkpoint once it is whole."""


class _CurrentOptions(TrainerCallback):
    """Loading a checkpoint brings back its learning rate, intervals and so on. This puts the run's own in force."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._scheduler: Any = None  # torch's or DeepSpeed's

    def remember(self, scheduler: LRScheduler) -> None:
        """Notes a new scheduler and its optimizer's hyperparameters, as they are before the first step."""
        scheduler = getattr(scheduler, "scheduler", scheduler)  # inside accelerate's wrapper, if any
        if scheduler is not self._scheduler:
            self._scheduler, self._start = scheduler, deepcopy(scheduler.state_dict())
            groups = scheduler.optimizer.param_groups
            self._groups = [{name: group[name] for name in HYPERPARAMETERS if name in group} for group in groups]

    def on_train_begin(self, args: RunOptions, state: TrainerState, control: TrainerControl, **_: object) -> None:
        state.compute_steps(args, state.max_steps)
        if not state.global_step or isinstance(self._scheduler, ReduceLROnPlateau | GreedyLR):
            return
        if args.zero_stage:  # ZeRO's checkpoint holds the clipping norm too
            self._run.deepspeed.optimizer.clip_grad = self._run.deepspeed.gradient_clipping()
        for group, values in zip(self._scheduler.optimizer.param_groups, self._groups, strict=True):
            group.update(values)
        # The schedule is replayed from its start. It lags behind the run where fp16 has skipped a step.
        steps = getattr(self._scheduler, "last_epoch", state.global_step)
        self._scheduler.load_state_dict(self._start)
        with warnings.catch_warnings(action="ignore"):  # that the optimizer has not stepped
            for _step in range(steps):
                self._scheduler.step()


class _Saves(TrainerCallback):
    """Moves each save to the next step that a run can resume from."""

    def __init__(self, run: Run) -> None:
        self._run, self._due = run, False

    def on_step_end(self, args: RunOptions, state: TrainerState, control: TrainerControl, **_: object) -> None:
        due = self._due or control.should_save
        control.should_save = due and (self._run.can_resume_here or control.should_training_stop)
        self._due = due and not control.should_save
