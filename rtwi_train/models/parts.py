"""Finding the parts of a transformers model."""

from typing import TypeAlias

from peft import PeftModel
from torch import nn
from transformers import PreTrainedModel

Model: TypeAlias = PreTrainedModel | PeftModel


def without_peft(model: Model) -> PreTrainedModel:
    return model.get_base_model() if isinstance(model, PeftModel) else model


def is_sharded(model: nn.Module) -> bool:
    """Whether ZeRO-3 holds the weights in parts, so that every module's call is a collective."""
    return hasattr(next(model.parameters()), "ds_id")


def vision_modules(model: Model) -> dict[str, nn.Module]:
    """The vision tower and its projector, by their names in the model: all that lies beside the language model."""
    bare = without_peft(model)
    backbone, decoder = bare.base_model, bare.get_decoder()
    beside = [] if decoder is backbone else [part for part in backbone.children() if part is not decoder]
    return {name: module for name, module in bare.named_modules() if module in beside}


def vision_parameters(model: Model) -> list[nn.Parameter]:
    return [parameter for module in vision_modules(model).values() for parameter in module.parameters()]
