"""The same arithmetic in fewer operations, for the modules where that matters most."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from torch.nn.functional import linear

_NORMS = ("LlamaRMSNorm", "Qwen2RMSNorm", "Qwen3RMSNorm", "Qwen2_5_VLRMSNorm", "Qwen3VLTextRMSNorm")
_PATCH_EMBEDDINGS = ("Qwen2_5_VisionPatchEmbed", "Qwen3VLVisionPatchEmbed")
MERGE_BYTES = 2**31


class Shortcuts:
    """A context in which the model runs with its active adapter, as it was when this was made.

    With checkpointing, the backward pass must be inside too. For `sampling`, the weights must not change meanwhile.
    """

    def __init__(self, model: nn.Module, sampling: bool, may_merge: bool = False) -> None:
        self._forwards: dict[nn.Module, Callable[[Tensor], Tensor]] = {}
        # Merging needs a copy of the weights, and in 16 bits would round the adapter away.
        may_merge = may_merge and sum(each.nbytes for each in model.parameters()) <= MERGE_BYTES
        for module in model.modules():
            if "forward" in vars(module):  # someone else's wrapper
                continue
            if _is_plain_lora(module):
                merging = may_merge and module.get_parameter("base_layer.weight").dtype == torch.float32
                self._forwards[module] = _merged_forward(module) if merging else _lora_forward(module, sampling)
            elif type(module).__name__ in _PATCH_EMBEDDINGS and type(module.proj) is nn.Conv3d:
                self._forwards[module] = partial(_embed_patches, module.proj)
            elif sampling and type(module).__name__ in _NORMS:
                self._forwards[module] = _norm_forward(module)

    def __enter__(self) -> None:
        for module, forward in self._forwards.items():
            vars(module)["forward"] = forward

    def __exit__(self, *_: object) -> None:
        for module in self._forwards:
            vars(module).pop("forward", None)


def _is_plain_lora(module: Any) -> bool:
    if type(module) is not lora.Linear or type(module.base_layer) is not nn.Linear:
        return False
    if module.disable_adapters or module.merged or module.lora_variant or len(module.active_adapters) != 1:
        return False
    [name] = module.active_adapters
    return name in module.lora_A and module.lora_B[name].bias is None and not getattr(module.lora_dropout[name], "p", 0)


def _lora_forward(module: Any, sampling: bool) -> Callable[[Tensor], Tensor]:
    [name], weight, bias = module.active_adapters, module.base_layer.weight, module.base_layer.bias
    down, up, scale = module.lora_A[name].weight, module.lora_B[name].weight, module.scaling[name]
    if sampling:
        down, up = down.detach().to(weight.dtype), up.detach().to(weight.dtype)

    def forward(states: Tensor) -> Tensor:
        rows = states.flatten(0, -2)
        output = linear(rows, weight, bias)
        first, second = (down, up) if up.dtype == output.dtype else (down.to(output.dtype), up.to(output.dtype))
        return output.addmm_(linear(rows, first), second.T, alpha=scale).view(*states.shape[:-1], -1)

    return forward


@torch.no_grad()
def _merged_forward(module: Any) -> Callable[[Tensor], Tensor]:
    [name], base = module.active_adapters, module.base_layer
    weight = base.weight.addmm(module.lora_B[name].weight, module.lora_A[name].weight, alpha=module.scaling[name])
    return partial(linear, weight=weight, bias=base.bias)


def _embed_patches(convolution: Any, patches: Tensor) -> Tensor:
    """Its kernel is as large as a patch, so it is a linear layer."""
    weight = convolution.weight.flatten(1)
    return linear(patches.view(-1, weight.size(1)).to(weight.dtype), weight, convolution.bias)


def _norm_forward(module: Any) -> Callable[[Tensor], Tensor]:
    weight, epsilon = module.weight, module.variance_epsilon
    return lambda states: torch.rms_norm(states.to(weight.dtype), weight.shape, weight, epsilon)
