"""A model with its family, run on packed sequences."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rtwi_train.backends.shared_prefix import attention
from rtwi_train.core.errors import InputError
from rtwi_train.models.device import use_local_kernels
from rtwi_train.models.families.base import Family
from rtwi_train.models.families.qwen2_5_vl import Qwen25VL
from rtwi_train.models.families.qwen3_vl import Qwen3VL
from rtwi_train.models.families.smolvlm import SmolVLM
from rtwi_train.models.families.text import Text
from rtwi_train.models.segment import Picture, Segment

FAMILIES: dict[str, type[Family]] = {"qwen3_vl": Qwen3VL, "qwen2_5_vl": Qwen25VL, "idefics3": SmolVLM}
FAMILIES |= dict.fromkeys(("llama", "qwen2", "qwen3"), Text)


def family_of(config: Any) -> type[Family]:
    if config.model_type not in FAMILIES:
        known = ", ".join(f"{family.name} ({model_type})" for model_type, family in FAMILIES.items())
        raise InputError(f"models of type {config.model_type!r} are not supported. Known families: {known}")
    return FAMILIES[config.model_type]


def without_peft(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def is_sharded(model: nn.Module) -> bool:
    """Whether ZeRO-3 holds the weights in parts, so that every module's call is a collective."""
    return hasattr(next(model.parameters()), "ds_id")


def vision_parameters(model: Any) -> list[nn.Parameter]:
    backbone = without_peft(model).model
    return [p for name in family_of(model.config).vision_modules for p in getattr(backbone, name).parameters()]


class Policy:
    def __init__(self, model: Any, family: Family, mixed_precision: bool = False) -> None:
        self.model, self.family, self.mixed_precision = model, family, mixed_precision
        # Features from the rollout serve every later pass, unless training changes the tower that made them.
        self.reuses_features = not any(parameter.requires_grad for parameter in vision_parameters(model))
        self.autocast: Callable[[], AbstractContextManager[Any]] = nullcontext  # a trainer sets its accelerator's
        self.bare = without_peft(model)
        self.decoder = self.bare.get_decoder()
        use_local_kernels(model)
        attention.install(self.bare)

    @property
    def device(self) -> torch.device:
        return self.model.device

    def forward(
        self,
        model: nn.Module,
        tokens: Segment,
        positions: np.ndarray,
        attend: attention.Attend,
        read: Sequence[int] | None = None,
        most: Callable[[int], int] = int,
        **kwargs: Any,
    ) -> Any:
        """Run one packed sequence through `model`: this policy's, a wrapper around it, or its reference.

        Ranks that hold parts of one model must all call the vision tower equally often: `most` says how often.
        """
        to_device = partial(torch.as_tensor, dtype=torch.long, device=self.device)
        encode = partial(self._encode, tokens.pictures, most) if tokens.pictures else None
        return model(
            input_ids=to_device(tokens.ids)[None],
            position_ids=to_device(positions).unsqueeze(-2),
            attention_mask=to_device([[[[1]]]]),  # given a 4-D mask, transformers builds none of its own
            use_cache=False,
            layout=attention.Layout(attend, None if read is None else to_device(read), encode),
            **kwargs,
        )

    def decode(self, ids: Sequence[int], positions: np.ndarray, attend: attention.Attend) -> Tensor:
        """The logits after each of these text tokens. This runs for every token, so it goes straight to the layers."""
        decoder, layout = self.decoder, attention.Layout(attend, None, None)
        to_device = partial(torch.as_tensor, dtype=torch.long, device=self.device)
        states = decoder.embed_tokens(to_device([ids]))
        rotation = decoder.rotary_emb(states, to_device(positions).unsqueeze(-2))
        for layer in decoder.layers:
            states = layer(states, position_embeddings=rotation, layout=layout)
        return self.bare.lm_head(decoder.norm(states[0]))

    def _encode(self, pictures: list[Picture], most: Callable[[int], int], backbone: nn.Module) -> Any:
        features = {picture: picture.features for picture in pictures if picture.features}
        batches = self.family.batches([picture for picture in dict.fromkeys(pictures) if picture not in features])
        idle = [[self.family.blank_picture()] for _ in range(most(len(batches)) - len(batches))]
        learning = torch.is_grad_enabled() and not self.reuses_features
        with torch.inference_mode(False), torch.set_grad_enabled(learning):  # features may be kept for the update
            for batch in batches + idle:
                features.update(zip(batch, self.family.encode(backbone, batch), strict=True))
        if self.reuses_features:
            for picture in pictures:
                picture.features = features[picture]
        elif idle:  # they must take part in the backward pass too
            nothing = 0 * sum(part.sum() for [blank] in idle for part in features[blank])
            features[pictures[0]] = tuple(part + nothing for part in features[pictures[0]])
        return self.family.encoder_output([features[picture] for picture in pictures])
