"""The decoder layer that all families have, written for packed sequences."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GradientCheckpointingLayer, PreTrainedModel

from rtwi_train.backends.shared_prefix import cpu, delta_net
from rtwi_train.backends.shared_prefix.attention import Layout, rotary_tables
from rtwi_train.backends.shared_prefix.lora import Forward

ForwardOf = Callable[[nn.Module], Forward]  # says how to run each part of a layer


class PackedLayer:
    """Stands in for `layer.forward`."""

    def __init__(self, layer: GradientCheckpointingLayer, forward_of: ForwardOf) -> None:
        self._layer = layer
        self._norms = forward_of(layer.input_layernorm), forward_of(layer.post_attention_layernorm)
        self._attention = (_Linear if hasattr(layer, "linear_attn") else _Full)(layer, forward_of)
        self._mlp: Forward = partial(_as_batch, layer.mlp)  # a mixture of experts
        if hasattr(mlp := layer.mlp, "gate_proj"):
            self._mlp = partial(_dense, [*map(forward_of, (mlp.gate_proj, mlp.act_fn, mlp.up_proj, mlp.down_proj))])

    def __call__(self, states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        layer, layout = self._layer, kwargs.get("layout")
        if layout is None:
            return type(layer).forward(layer, states, *args, **kwargs)
        if isinstance(self._attention, _Full):
            layout.rotation = layout.rotation or rotary_tables(*kwargs["position_embeddings"])
        if layer.gradient_checkpointing and layer.training and torch.is_grad_enabled():
            return layer._gradient_checkpointing_func(partial(self._forward, layout), states)
        return self._forward(layout, states)

    def _forward(self, layout: Layout, batch: Tensor) -> Tensor:
        """From and to hidden states of shape [1, tokens, hidden size]."""
        states = batch.squeeze(0)
        attended, read = self._attention(layout, self._norms[0](states))
        if read is None:
            return cpu.in_blocks(self._finish, states, attended).unsqueeze(0)
        finished = cpu.in_blocks(self._finish, states.index_select(0, read), attended)
        return finished.new_zeros(batch.shape).index_copy_(1, read, finished.unsqueeze(0))

    def _finish(self, states: Tensor, attended: Tensor) -> Tensor:
        """All that follows attention: its output projection and the MLP."""
        states = states + self._attention.output(attended)
        return states + self._mlp(self._norms[1](states))


class _Full:
    """Full attention, up to its output projection. Qwen3.5 gates it, and rotates only a part of each head."""

    def __init__(self, layer: GradientCheckpointingLayer, forward_of: ForwardOf) -> None:
        attention: PreTrainedModel = layer.self_attn
        self._index, self._is_last = attention.layer_idx, attention.layer_idx == attention.config.num_hidden_layers - 1
        self._heads, self._head_size = attention.config.num_attention_heads, attention.head_dim
        self._scale = attention.scaling
        self._head_norms = hasattr(attention, "q_norm") and (forward_of(attention.q_norm), forward_of(attention.k_norm))
        self._qkv = [forward_of(part) for part in (attention.q_proj, attention.k_proj, attention.v_proj)]
        self.output = forward_of(attention.o_proj)

    def __call__(self, layout: Layout, states: Tensor) -> tuple[Tensor, Tensor | None]:
        """The result, and the tokens that it is for, unless that is all of them."""
        query, key, value = (project(states).view(states.size(0), -1, self._head_size) for project in self._qkv)
        if is_gated := query.size(1) > self._heads:
            query, gate = query.unflatten(1, (-1, 2)).unbind(2)
        if self._head_norms:
            query, key = self._head_norms[0](query), self._head_norms[1](key)
        query, key = (_rotate(heads, *layout.rotation) for heads in (query, key))
        # After the last layer, only the tokens that are read matter.
        read = layout.read.unique() if layout.read is not None and self._is_last else None
        attended = layout.attention(self._index, query, key, value, self._scale, read)
        if is_gated:
            attended = attended * (gate if read is None else gate.index_select(0, read)).sigmoid()
        return attended.flatten(1), read


class _Linear:
    """The same for linear attention."""

    def __init__(self, layer: GradientCheckpointingLayer, forward_of: ForwardOf) -> None:
        self._module, self.output = layer.linear_attn, forward_of(layer.linear_attn.out_proj)
        self._projections = [forward_of(part) for part in delta_net.projections(self._module)]

    def __call__(self, layout: Layout, states: Tensor) -> tuple[Tensor, None]:
        assert layout.recur is not None
        return delta_net.mix(self._module, self._projections, states, layout.recur), None


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    size = cos.size(-1)
    if size < heads.size(-1):
        rotated, rest = heads.split([size, heads.size(-1) - size], -1)
        return torch.cat([_rotate(rotated, cos, sin), rest], -1)
    return torch.addcmul(heads * cos, heads.roll(size // 2, -1), sin)


def _dense(parts: list[Forward], states: Tensor) -> Tensor:
    gate, activation, up, down = parts
    return down(activation(gate(states)) * up(states))


def _as_batch(module: nn.Module, states: Tensor) -> Tensor:
    return module(states[None])[0]
