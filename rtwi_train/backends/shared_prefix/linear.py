"""Linear layers and LoRA in fewer operations than peft takes."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from torch.nn.functional import linear

from rtwi_train.backends.shared_prefix.attention import compute_dtype

Forward = Callable[[Tensor], Tensor]

FEW_ROWS, MERGED_ROWS, PANEL_WIDTH = 64, 256, 32


def is_plain_lora(module: Any) -> bool:
    if type(module) is not lora.Linear or type(module.base_layer) is not nn.Linear:
        return False
    if module.disable_adapters or module.merged or module.lora_variant or len(module.active_adapters) != 1:
        return False
    [name] = module.active_adapters
    return name in module.lora_A and module.lora_B[name].bias is None and not getattr(module.lora_dropout[name], "p", 0)


def lora_for_training(module: Any) -> Forward:
    weight, bias, down, up, scale = _parts(module)

    def forward(states: Tensor) -> Tensor:
        dtype = compute_dtype(weight)
        rows = states.flatten(0, -2).to(dtype)
        output = linear(linear(rows, down.to(dtype)) * scale, up.to(dtype), bias)
        # The large product goes last: checkpointing then stops short of it at the end of a layer.
        return output.addmm_(rows, weight.to(dtype).T).view(*states.shape[:-1], -1)

    return forward


@torch.no_grad()
def lora_for_sampling(module: Any, may_merge: bool) -> Forward:
    weight, bias, down, up, scale = _parts(module)
    on_cpu = is_float32_on_cpu(weight)
    base = partial(linear_on_cpu, weight, bias) if on_cpu else partial(linear, weight=weight, bias=bias)
    down, across = down.to(weight.dtype), up.to(weight.dtype).T

    def apart(states: Tensor) -> Tensor:
        output = base(rows := states.flatten(0, -2))
        return output.addmm_(linear(rows, down), across.to(output.dtype), alpha=scale).view(*states.shape[:-1], -1)

    if not (may_merge and on_cpu):  # 16 bits would round the adapter away
        return apart
    # A merged copy, in narrow panels that each thread reads straight through.
    width = math.gcd(len(weight), PANEL_WIDTH)
    panels = weight.addmm(across.T, down, alpha=scale).unflatten(0, (-1, width)).mT.contiguous()
    product = torch.bmm if bias is None else partial(torch.baddbmm, bias.view(-1, 1, width))
    count = len(panels)

    def merged(states: Tensor) -> Tensor:
        if states.dim() != 2 or states.size(0) > MERGED_ROWS:
            return apart(states)
        return product(states.expand(count, -1, -1), panels).transpose(0, 1).flatten(1)

    return merged


def is_float32_on_cpu(weight: Tensor) -> bool:
    return weight.is_cpu and weight.dtype == torch.float32


def linear_on_cpu(weight: Tensor, bias: Tensor | None, states: Tensor) -> Tensor:
    """The CPU's library shares out the rows of the left matrix among its threads, so that should be the weight."""
    if states.numel() > FEW_ROWS * states.size(-1):
        return linear(states, weight, bias)
    if states.dim() != 2:
        return linear_on_cpu(weight, bias, states.flatten(0, -2)).view(*states.shape[:-1], -1)
    return (torch.mm(weight, states.T) if bias is None else torch.addmm(bias[:, None], weight, states.T)).T.contiguous()


def _parts(module: Any) -> tuple[Tensor, Tensor | None, Tensor, Tensor, float]:
    [name], base = module.active_adapters, module.base_layer
    return base.weight, base.bias, module.lora_A[name].weight, module.lora_B[name].weight, module.scaling[name]
