"""Qwen3.5's linear-attention module, written for packed sequences.

transformers' own would carry one state through the whole sequence, from each trace into the next.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import softplus
from transformers import PreTrainedModel

from rtwi_train.backends.shared_prefix.attention import compute_dtype
from rtwi_train.backends.shared_prefix.lora import Forward
from rtwi_train.backends.shared_prefix.recurrence import Inputs, Recur


class DeltaNetForward:
    """Stands in for `module.forward`, for good, as our attention does. Without a layout it changes nothing."""

    def __init__(self, module: PreTrainedModel) -> None:
        self._module = module

    def __call__(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        module, layout = self._module, kwargs.get("layout")
        if layout is None:
            return type(module).forward(module, hidden_states, *args, **kwargs)
        return module.out_proj(mix(module, projections(module), hidden_states[0], layout.recur))[None]


def install(model: PreTrainedModel) -> None:
    """Teach a model's linear-attention modules, if it has any, the `layout` keyword."""
    for layer in model.get_decoder().layers:
        if module := getattr(layer, "linear_attn", None):
            module.forward = DeltaNetForward(module)


def projections(module: PreTrainedModel) -> list[nn.Module]:
    return [module.in_proj_qkv, module.in_proj_z, module.in_proj_b, module.in_proj_a]


def mix(module: PreTrainedModel, project: Sequence[Forward], states: Tensor, recur: Recur) -> Tensor:
    """All but the output projection, for states of shape [tokens, hidden size]. `project` runs the `projections`."""
    mixed, gate, beta, rate = (forward(states) for forward in project)
    decay = -module.A_log.float().exp() * softplus(rate.float() + module.dt_bias)
    dtype = compute_dtype(mixed)  # 4-bit layers may leave theirs in float32
    output = recur(module.layer_idx, Inputs(mixed.to(dtype), decay, beta.to(dtype).sigmoid()), module.conv1d.weight)
    return module.norm(output, gate.view(output.shape)).flatten(1)
