"""The cold start: supervised training on demonstrations, so that GRPO has something to reward."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Trainer
from trl.trainer.utils import add_fused_lm_head

from rtwi_train.data import DataSource
from rtwi_train.models.policy import without_peft
from rtwi_train.plugins import Function
from rtwi_train.rollout.episode import Episode
from rtwi_train.training.config import ColdStartConfig
from rtwi_train.training.demonstrations import Demonstrations, scripts_from_boxes, scripts_from_traces
from rtwi_train.training.packing import score
from rtwi_train.training.run import Run, prepare_policy, training_questions

Batch = dict[str, list[Episode]]


class ColdStartTrainer(Run, Trainer):
    """Each argument that is left out comes from `args`. The loss is the mean over an update's demonstrated tokens."""

    loss_is_scaled_for_ga = True

    def __init__(
        self,
        model: Any = None,
        args: ColdStartConfig | None = None,
        train_dataset: DataSource | None = None,
        processing_class: Any = None,
        peft_config: Any = None,
        tools: Iterable[str | Function] = (),
        callbacks: list[Any] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
    ) -> None:
        args = args or ColdStartConfig()
        questions = training_questions(args, train_dataset)
        if args.traces:
            scripts = scripts_from_traces(questions, Path(args.traces))
        else:
            scripts = scripts_from_boxes(questions, args.data or "train_dataset")
        self.policy, self.environment = prepare_policy(model, args, processing_class, peft_config, tools)
        add_fused_lm_head(without_peft(self.policy.model))
        super().__init__(
            model=self.policy.model,
            args=args,
            data_collator=_collate,
            train_dataset=Demonstrations(self.environment, scripts),
            processing_class=self.policy.family.processor,
            callbacks=callbacks,
            optimizers=optimizers,
        )

    def get_batch_samples(
        self, batches: Iterator[Batch], count: int, device: torch.device
    ) -> tuple[list[Batch], Tensor]:
        taken, _ = super().get_batch_samples(batches, count, device)
        tokens = sum(len(episode.sampled) for batch in taken for episode in batch["episodes"])
        # The mean over ranks, because their gradients are averaged.
        return taken, self.accelerator.gather(torch.tensor([float(tokens)], device=device)).mean()

    def compute_loss(self, model: nn.Module, inputs: Batch, num_items_in_batch: Tensor, **kwargs: Any) -> Tensor:
        logps, _ = score(self.policy, model, inputs["episodes"])
        return -logps.sum() / num_items_in_batch


def _collate(episodes: list[Episode]) -> Batch:
    return {"episodes": episodes}
