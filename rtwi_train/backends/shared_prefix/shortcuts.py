"""The same arithmetic in fewer operations, for the modules where that matters most."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.linalg import vector_norm
from torch.nn.functional import linear

from rtwi_train.backends.shared_prefix.layer import PackedLayer
from rtwi_train.backends.shared_prefix.linear import (
    Forward,
    is_float32_on_cpu,
    is_plain_lora,
    linear_on_cpu,
    lora_for_sampling,
    lora_for_training,
)
from rtwi_train.models.policy import is_sharded

_DECODERS = ("Llama", "Qwen2", "Qwen3", "Qwen2_5_VL", "Qwen3VLText")
_LAYERS, _NORMS = ({name + part for name in _DECODERS} for part in ("DecoderLayer", "RMSNorm"))
_PATCH_EMBEDDINGS = ("Qwen2_5_VisionPatchEmbed", "Qwen3VLVisionPatchEmbed")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
MERGE_BYTES = 2**31


class Shortcuts:
    """A context in which the model runs with its active adapter, as it was when this was made.

    With checkpointing, the backward pass must be inside too. For `sampling`, the weights must not change meanwhile.
    """

    def __init__(self, model: nn.Module, sampling: bool, may_merge: bool = False) -> None:
        self._forwards: dict[nn.Module, Callable[..., Tensor]] = {}
        self._sampling = sampling
        self._may_merge = may_merge and sum(each.nbytes for each in model.parameters()) <= MERGE_BYTES  # it copies
        if sampling or not is_sharded(model):  # ZeRO-3 fetches weights when their own modules are called
            self._add(model)

    def __enter__(self) -> None:
        for module, forward in self._forwards.items():
            vars(module)["forward"] = forward

    def __exit__(self, *_: object) -> None:
        for module in self._forwards:
            vars(module).pop("forward", None)

    def _add(self, module: nn.Module) -> bool:
        """Whether the module is free of others' wrappers and hooks, which its parent's shortcut would go around."""
        parts_are_free = [self._add(part) for part in module.children()]
        if not all(parts_are_free) or "forward" in vars(module):
            return False
        if forward := self._shortcut(module):
            self._forwards[module] = forward
        return not any(getattr(module, hooks) for hooks in _HOOKS)

    def _shortcut(self, module: Any) -> Callable[..., Tensor] | None:
        kind = type(module).__name__
        if is_plain_lora(module):
            return lora_for_sampling(module, self._may_merge) if self._sampling else lora_for_training(module)
        if type(module) is nn.Linear and self._sampling and is_float32_on_cpu(module.weight):
            return lambda states: linear_on_cpu(module.weight, module.bias, states)  # peft may swap the weight
        if kind in _PATCH_EMBEDDINGS and type(module.proj) is nn.Conv3d:
            return partial(_embed_patches, module.proj)
        if kind in _NORMS:
            return _norm_forward(module.weight, module.variance_epsilon, self._sampling)
        if kind in _LAYERS:
            return PackedLayer(module, lambda part: self._forwards.get(part, part))
        return None


def _embed_patches(convolution: Any, patches: Tensor) -> Tensor:
    """Its kernel is as large as a patch, so it is a linear layer."""
    weight = convolution.weight.flatten(1)
    return linear(patches.view(-1, weight.size(1)).to(weight.dtype), weight, convolution.bias)


def _norm_forward(weight: Tensor, epsilon: float, sampling: bool) -> Forward:
    if not (sampling and is_float32_on_cpu(weight)):
        return partial(_fused_norm, weight, epsilon)
    # The CPU has no fused kernel, and its `rms_norm` takes twice as many operations.
    least, gain = torch.tensor(epsilon * len(weight)).sqrt(), weight.detach() * len(weight) ** 0.5
    return lambda states: (states * gain).div_(vector_norm(states, 2, -1, True, dtype=gain.dtype).hypot_(least))


def _fused_norm(weight: Tensor, epsilon: float, states: Tensor) -> Tensor:
    # CUDA's autocast would return float32, which 4-bit layers would hand on to the residual stream.
    device = weight.device.type
    with torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else nullcontext():
        return torch.rms_norm(states.to(weight.dtype), weight.shape, weight, epsilon)
