"""The same arithmetic in fewer operations, for the modules where that matters most."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers import PreTrainedModel

from rtwi_train.backends.shared_prefix.delta_net import DeltaNetForward
from rtwi_train.backends.shared_prefix.layer import PackedLayer
from rtwi_train.backends.shared_prefix.lora import is_plain_lora, lora_for_sampling, lora_for_training
from rtwi_train.models.parts import is_sharded

_DECODERS = ("Llama", "Qwen2", "Qwen3", "Qwen2_5_VL", "Qwen3VLText", "Qwen3VLMoeText", "Qwen3_5", "Qwen3_5Moe")
_LAYERS, _NORMS = ({name + part for name in _DECODERS} for part in ("DecoderLayer", "RMSNorm"))
_ZERO_CENTRED_NORMS = ("Qwen3_5RMSNorm", "Qwen3_5MoeRMSNorm")  # they multiply by 1 + weight
_PATCH_EMBEDDINGS = {
    name + "VisionPatchEmbed" for name in ("Qwen2_5_", "Qwen3VL", "Qwen3VLMoe", "Qwen3_5", "Qwen3_5Moe")
}
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
MERGE_BYTES = 2**31


class FastLayers:
    """A context in which modules have faster `forward` methods, for the adapter that was active when this was made.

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
        """Whether the module is free of others' wrappers and hooks, which its parent's fast forward would skip."""
        parts_are_free = [self._add(part) for part in module.children()]
        is_wrapped = "forward" in vars(module) and not isinstance(module.forward, DeltaNetForward)
        if not all(parts_are_free) or is_wrapped:
            return False
        if forward := self._fast_forward(module):
            self._forwards[module] = forward
        return not any(getattr(module, hooks) for hooks in _HOOKS)

    def _fast_forward(self, module: PreTrainedModel) -> Callable[..., Tensor] | None:
        kind = type(module).__name__
        if is_plain_lora(module):
            return lora_for_sampling(module, self._may_merge) if self._sampling else lora_for_training(module)
        if kind in _PATCH_EMBEDDINGS and type(module.proj) is nn.Conv3d:
            return partial(_embed_patches, module.proj)
        if kind in _ZERO_CENTRED_NORMS:
            return partial(_zero_centred_norm, module.weight, module.eps)
        if kind in _NORMS:
            return partial(_fused_norm, module.weight, module.variance_epsilon)
        if kind in _LAYERS:
            return PackedLayer(module, lambda part: self._forwards.get(part, part))
        return None


def _embed_patches(convolution: nn.Conv3d, patches: Tensor) -> Tensor:
    """Its kernel is as large as a patch, so it is a linear layer."""
    weight = convolution.weight.flatten(1)
    return linear(patches.view(-1, weight.size(1)).to(weight.dtype), weight, convolution.bias)


def _zero_centred_norm(weight: Tensor, epsilon: float, states: Tensor) -> Tensor:
    """In float32, because 1 + weight in 16 bits would lose most of the weight's digits."""
    return _fused_norm(1 + weight.float(), epsilon, states).to(weight.dtype)


def _fused_norm(weight: Tensor, epsilon: float, states: Tensor) -> Tensor:
    # CUDA's autocast would return float32, which 4-bit layers would hand on to the residual stream.
    device = weight.device.type
    with torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else nullcontext():
        return torch.rms_norm(states.to(weight.dtype), weight.shape, weight, epsilon)
