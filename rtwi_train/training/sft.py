"""The cold start: supervised training on demonstrations, so that GRPO has something to reward."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from trl.trainer.utils import add_fused_lm_head

from rtwi_train.backends import ranks
from rtwi_train.backends.shared_prefix.packing import score
from rtwi_train.core.plugins import Function
from rtwi_train.data import DataSource
from rtwi_train.rollout.episode import Episode
from rtwi_train.training.config import ColdStartConfig
from rtwi_train.training.demonstrations import Demonstrations, load_scripts
from rtwi_train.training.preparing import chosen_model, prepare_environment, prepare_policy
from rtwi_train.training.run import Run

Batch = dict[str, list[Episode]]


class ColdStartTrainer(Run):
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
        with ranks.together():
            scripts = load_scripts(args, train_dataset)
            model = chosen_model(model, args)
            self.environment = prepare_environment(model, args, processing_class, tools)
            self.environment.family.check_questions(script.question for script in scripts)
        self.policy = prepare_policy(model, args, self.environment.family, peft_config)
        add_fused_lm_head(self.policy.bare)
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
        self.stop_if_asked()
        with self.keeping_progress(), ranks.together():
            taken, _ = super().get_batch_samples(batches, count, device)
        tokens = sum(len(episode.sampled) for batch in taken for episode in batch["episodes"])
        # The mean over ranks, because their gradients are averaged.
        return taken, self.accelerator.gather(torch.tensor([float(tokens)], device=device)).mean()

    def compute_loss(self, model: nn.Module, inputs: Batch, num_items_in_batch: Tensor, **kwargs: Any) -> Tensor:
        logps, _ = score(self.policy, model, inputs["episodes"])
        return self.check_finite(-logps.sum() / num_items_in_batch)


def _collate(episodes: list[Episode]) -> Batch:
    return {"episodes": episodes}
