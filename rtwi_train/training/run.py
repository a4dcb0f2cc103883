"""What both trainers do so that a run survives: whole saves, resuming, and stopping on all ranks together."""

import json
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import Trainer, TrainerCallback
from transformers.trainer_utils import TrainOutput

from rtwi_train.backends import ranks
from rtwi_train.backends.shared_prefix.shortcuts import Shortcuts
from rtwi_train.core.errors import InputError, Terminated
from rtwi_train.core.files import occupying
from rtwi_train.core.settings import load_settings, save_settings
from rtwi_train.rollout.episode import Environment
from rtwi_train.training.checkpoints import DRAFTS, STATE, checkpoint_to_resume, keep_latest, saving
from rtwi_train.training.termination import Termination


class Run(Trainer):
    """Comes first among the bases of both trainers."""

    environment: Environment
    control: Any

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.termination = Termination()
        self._saved_step = 0
        self.add_callback(_Saves(self))

    @property
    def can_resume_here(self) -> bool:
        """Whether a run that resumed from this step would go on as this one does."""
        return True

    def train(self, resume_from_checkpoint: str | bool | None = None, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            with ranks.together():
                if ranks.rank() == 0:
                    stack.enter_context(occupying(Path(self.args.output_dir), "run"))
                resume = self._checkpoint_to_resume(resume_from_checkpoint or self.args.resume_from_checkpoint)
            stack.enter_context(self.termination.listening())
            output: TrainOutput = super().train(resume, **kwargs)
            with saving(Path(self.args.output_dir), self.args.should_save) as drafts:
                if self.args.should_save:
                    self.state.save_to_json(str(drafts / STATE))
        return output

    def get_batch_samples(self, batches: Iterator[Any], count: int, device: torch.device) -> tuple[list[Any], Any]:
        if self.state.global_step >= self.state.max_steps:  # resumed at its end, transformers would take one more step
            self.control.should_training_stop = True
            return [], None
        return super().get_batch_samples(batches, count, device)

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        """One forward and backward pass."""
        with Shortcuts(self.model, sampling=False):
            return Trainer.training_step(self, *args, **kwargs)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        folder = Path(output_dir or self.args.output_dir)
        if folder.parent.name == DRAFTS:  # part of a checkpoint
            return self._write_model(folder)
        self._check_weights()
        with saving(folder, self.args.should_save) as drafts:
            self._write_model(drafts)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    @contextmanager
    def keeping_progress(self) -> Iterator[None]:
        """For a block that fails on all ranks or none, with the weights as the last step left them."""
        try:
            yield
        except (Exception, Terminated) as error:
            if self.state.global_step > self._saved_step and self.can_resume_here:
                self._save_checkpoint(self.model_wrapped, None)
            if self._saved_step and self.args.should_save:
                cause = "SIGTERM" if isinstance(error, Terminated) else "an error"
                print(
                    f"Stopped by {cause}. Step {self._saved_step} is saved; go on with --resume_from_checkpoint latest",
                    file=sys.stderr,
                )
            raise

    def stop_if_asked(self) -> None:
        """The step that has begun is given up: launchers kill their workers soon after SIGTERM."""
        if self.can_resume_here and any(ranks.gather(self.termination.requested)):
            with self.keeping_progress():
                raise Terminated

    def check_finite(self, loss: Tensor) -> Tensor:
        """Before the backward pass, in which DeepSpeed may already step."""
        if bad := [rank for rank, finite in enumerate(ranks.gather(bool(loss.isfinite()))) if not finite]:
            raise InputError(
                f"the loss of step {self.state.global_step + 1} is not finite on rank {bad[0]}, so it was not applied. "
                "Go on from the last checkpoint, perhaps with a lower learning_rate"
            )
        return loss

    def _checkpoint_to_resume(self, asked: str | bool | None) -> str | None:
        resume, settings = checkpoint_to_resume(Path(self.args.output_dir), asked), self.environment.settings
        saved = vars(load_settings(resume, tool_names=self.environment.toolbox.names, default=settings))
        if changed := [f"{name} {value!r:.60}" for name, value in saved.items() if value != getattr(settings, name)]:
            raise InputError(
                f"{resume} was trained with {', '.join(changed)}; to change that, start from it as `adapter`"
            )
        own = resume and Path(resume).resolve().parent == Path(self.args.output_dir).resolve()
        self._saved_step = json.loads(Path(resume, STATE).read_bytes())["global_step"] if resume and own else 0
        return resume

    def _write_model(self, folder: Path) -> None:
        super().save_model(str(folder), _internal_call=True)
        if self.args.should_save:
            save_settings(folder, self.environment.settings, self.environment.toolbox.names)

    @torch.no_grad()
    def _check_weights(self) -> None:
        trained = (getattr(each, "ds_tensor", each) for each in self.model.parameters() if each.requires_grad)
        if not all(ranks.gather(all(each.isfinite().all() for each in trained))):
            raise InputError(
                f"the weights after step {self.state.global_step} are not finite, so they were not saved. "
                "Go on from the last checkpoint, perhaps with a lower learning_rate"
            )

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        folder, step = Path(self.args.output_dir), self.state.global_step
        if step == self._saved_step:
            return
        self._check_weights()
        with saving(folder, self.args.should_save):
            Trainer._save_checkpoint(self, model, trial)
        self._saved_step = step
        if self.args.push_to_hub:
            Trainer._push_from_checkpoint(self, str(folder / f"checkpoint-{step}"))
        if self.args.should_save and (self.args.save_total_limit or 0) > 0:
            keep_latest(folder, self.args.save_total_limit)

    def _get_output_dir(self, trial: Any) -> str:
        """Where transformers writes a checkpoint."""
        return str(Path(self.args.output_dir, DRAFTS))

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        """Not while it is a draft."""


class _Saves(TrainerCallback):
    """Moves each save to the next step that a run can resume from."""

    def __init__(self, run: Run) -> None:
        self._run, self._due = run, False

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        due = self._due or control.should_save
        control.should_save = due and (self._run.can_resume_here or control.should_training_stop)
        self._due = due and not control.should_save
