"""LoRA layers in fewer operations than peft takes."""

from collections.abc import Callable

import torch
from peft.tuners import lora
from torch import Tensor, nn
from torch.nn.functional import linear

from rtwi_train.backends.shared_prefix import cpu
from rtwi_train.backends.shared_prefix.attention import compute_dtype

Forward = Callable[[Tensor], Tensor]


def is_plain_lora(module: lora.Linear) -> bool:
    """Whether the module computes W x + b + scale B A x, and nothing else."""
    if not (type(module) is lora.Linear and type(module.base_layer) is nn.Linear):
        return False
    if module.disable_adapters or module.merged or module.lora_variant or len(module.active_adapters) != 1:
        return False
    [name] = module.active_adapters
    return name in module.lora_A and module.lora_B[name].bias is None and not getattr(module.lora_dropout[name], "p", 0)


def lora_for_training(module: lora.Linear) -> Forward:
    weight, bias, down, up, scale = _parts(module)

    def forward(states: Tensor) -> Tensor:
        dtype = compute_dtype(weight)
        rows = states.flatten(0, -2).to(dtype)
        output = linear(linear(rows, down.to(dtype)) * scale, up.to(dtype), bias)
        # The large product goes last. The backward pass does not need its result, so checkpointing does not redo it.
        return output.addmm_(rows, weight.to(dtype).T).view(*states.shape[:-1], -1)

    return forward


@torch.no_grad()
def lora_for_sampling(module: lora.Linear, may_merge: bool) -> Forward:
    """With the adapter as it is now, cast once. It is merged only in float32: 16 bits would round it away."""
    weight, bias, down, up, scale = _parts(module)
    down, up = down.to(weight.dtype), up.to(weight.dtype).T

    def forward(states: Tensor) -> Tensor:
        rows = states.flatten(0, -2)
        output = linear(rows, weight, bias)
        return output.addmm_(linear(rows, down), up.to(output.dtype), alpha=scale).view(*states.shape[:-1], -1)

    if may_merge and weight.dtype == torch.float32 and cpu.is_tuned(weight.device):
        return cpu.merged_linear(weight.addmm(up.T, down, alpha=scale), bias, forward)
    return forward


def _parts(module: lora.Linear) -> tuple[Tensor, Tensor | None, Tensor, Tensor, float]:
    [name], base = module.active_adapters, module.base_layer
    return base.weight, base.bias, module.lora_A[name].weight, module.lora_B[name].weight, module.scaling[name]
