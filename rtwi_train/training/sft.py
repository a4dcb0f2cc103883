"""The cold start: supervised training on demonstrations, so that GRPO has something to reward."""

import math
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from pathlib import Path

import torch
from peft import PeftConfig
from torch import Tensor, nn
from transformers import TrainerCallback
from trl.trainer.utils import add_fused_lm_head

from rtwi_train.backends import ranks
from rtwi_train.core.errors import InputError
from rtwi_train.core.plugins import Function
from rtwi_train.data import DataSource
from rtwi_train.models.families.base import Processor
from rtwi_train.models.parts import Model
from rtwi_train.rollout.episode import Episode
from rtwi_train.training.config import ColdStartConfig
from rtwi_train.training.demonstrations import Demonstrations, held_out_scripts, load_scripts
from rtwi_train.training.preparing import Optimizers, Setup
from rtwi_train.training.run import Run

Batch = dict[str, list[Episode]]


class ColdStartTrainer(Run):
    """Each argument that is left out comes from `args`. The loss is the mean over an update's demonstrated tokens."""

    loss_is_scaled_for_ga = True

    def __init__(
        self,
        model: str | Path | Model | None = None,
        args: ColdStartConfig | None = None,
        train_dataset: DataSource | None = None,
        processing_class: Processor | None = None,
        peft_config: PeftConfig | None = None,
        tools: Iterable[str | Function] = (),
        callbacks: list[TrainerCallback] | None = None,
        optimizers: Optimizers = (None, None),
    ) -> None:
        args = args or ColdStartConfig()
        with ranks.together():
            scripts, held_out = load_scripts(args, train_dataset), held_out_scripts(args)
            setup = Setup(args, model, processing_class, tools, (script.question for script in scripts + held_out))
            validation = Demonstrations(setup.environment, held_out) if held_out else None
            in_thread = not args.dataloader_num_workers  # worker processes render ahead anyway
            demonstrations = (_RenderedAhead if in_thread else Demonstrations)(setup.environment, scripts)
        self.environment, self.backend = setup.environment, setup.load(peft_config)
        add_fused_lm_head(self.backend.bare)
        super().__init__(
            model=self.backend.model,
            args=args,
            data_collator=_collate,
            train_dataset=demonstrations,
            eval_dataset=validation,
            processing_class=self.backend.family.processor,
            callbacks=callbacks,
            optimizers=optimizers,
        )

    def get_batch_samples(
        self, batches: Iterator[Batch], count: int, device: torch.device
    ) -> tuple[list[Batch], Tensor]:
        self.stop_if_asked()
        with self.keeping_progress(), ranks.together():
            taken, _ = super().get_batch_samples(batches, count, device)
            for batch in taken:
                batch["episodes"] = [row.result() if isinstance(row, Future) else row for row in batch["episodes"]]
        tokens = sum(len(episode.sampled) for batch in taken for episode in batch["episodes"])
        # The mean over ranks, because their gradients are averaged.
        return taken, self.accelerator.gather(torch.tensor([float(tokens)], device=device)).mean()

    def compute_loss(self, model: nn.Module, inputs: Batch, num_items_in_batch: Tensor, **kwargs: object) -> Tensor:
        logps, _ = self.backend.score(inputs["episodes"], model)
        return self.check_finite(-logps.sum() / num_items_in_batch)

    @torch.no_grad()
    def evaluate(self, *_: object, metric_key_prefix: str = "eval", **__: object) -> dict[str, float]:
        """The loss on `eval_data`: the mean over all its demonstrated tokens. It leaves training as it was."""
        if not (rows := self.eval_dataset):
            raise InputError("there is nothing to evaluate on; set eval_data")
        size, total, tokens = self.args.per_device_train_batch_size, 0.0, 0
        share = range(ranks.rank(), len(rows), ranks.count())
        was_training = self.model.training
        self.model.eval()
        # Under ZeRO-3 all ranks must run every pass, so one that is out of rows runs a row that does not count.
        for start in range(0, math.ceil(len(rows) / ranks.count()), size):
            indices = share[start : start + size]
            with self.keeping_progress(), ranks.together():
                episodes = [rows[index] for index in indices or [0]]
            with self.backend.scoring(self.model):
                logps, _entropies = self.backend.score(episodes, self.model)
            if indices:
                total, tokens = total - logps.double().sum().item(), tokens + len(logps)
        self.model.train(was_training)
        metrics = {f"{metric_key_prefix}_loss": sum(ranks.gather(total)) / sum(ranks.gather(tokens))}
        self.log(metrics)
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics


class _RenderedAhead(Demonstrations):
    """accelerate's data loader fetches one batch ahead, so that batch's images are decoded during the step before."""

    @cached_property
    def _thread(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(1)

    def __getitems__(self, indices: list[int]) -> list[Future[Episode]]:
        return [self._thread.submit(self.__getitem__, index) for index in indices]


def _collate(episodes: list[Episode]) -> Batch:
    return {"episodes": episodes}
