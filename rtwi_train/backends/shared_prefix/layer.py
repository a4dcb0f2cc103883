"""The decoder layer that all families have, written for packed sequences."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GradientCheckpointingLayer

from rtwi_train.backends.shared_prefix import cpu
from rtwi_train.backends.shared_prefix.attention import Layout, rotary_tables
from rtwi_train.backends.shared_prefix.lora import Forward


class PackedLayer:
    """Stands in for `layer.forward`. `forward_of` says how to run each of its parts."""

    def __init__(self, layer: GradientCheckpointingLayer, forward_of: Callable[[nn.Module], Forward]) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        self._layer, self._index = layer, attention.layer_idx
        self._is_last = attention.layer_idx == attention.config.num_hidden_layers - 1
        self._head_size, self._scale = attention.head_dim, attention.scaling
        self._norms = forward_of(layer.input_layernorm), forward_of(layer.post_attention_layernorm)
        self._head_norms = hasattr(attention, "q_norm") and (forward_of(attention.q_norm), forward_of(attention.k_norm))
        self._qkv = [forward_of(part) for part in (attention.q_proj, attention.k_proj, attention.v_proj)]
        self._output = forward_of(attention.o_proj)
        self._mlp = [forward_of(part) for part in (mlp.gate_proj, mlp.act_fn, mlp.up_proj, mlp.down_proj)]

    def __call__(self, states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        layer, layout = self._layer, kwargs.get("layout")
        if layout is None:
            return type(layer).forward(layer, states, *args, **kwargs)
        layout.rotation = layout.rotation or rotary_tables(*kwargs["position_embeddings"])
        if layer.gradient_checkpointing and layer.training and torch.is_grad_enabled():
            return layer._gradient_checkpointing_func(partial(self._forward, layout), states)
        return self._forward(layout, states)

    def _forward(self, layout: Layout, batch: Tensor) -> Tensor:
        """From and to hidden states of shape [1, tokens, hidden size]."""
        states, (cos, sin), size = batch.squeeze(0), layout.rotation, self._head_size
        normed = self._norms[0](states)
        query, key, value = (project(normed).view(states.size(0), -1, size) for project in self._qkv)
        if self._head_norms:
            query, key = self._head_norms[0](query), self._head_norms[1](key)
        query, key = (torch.addcmul(heads * cos, heads.roll(size // 2, -1), sin) for heads in (query, key))
        # After the last layer, only the tokens that are read matter.
        read = layout.read.unique() if layout.read is not None and self._is_last else None
        attended = layout.attention(self._index, query, key, value, self._scale, read).flatten(1)
        if read is None:
            return cpu.in_blocks(self._finish, states, attended).unsqueeze(0)
        finished = cpu.in_blocks(self._finish, states.index_select(0, read), attended)
        return finished.new_zeros(batch.shape).index_copy_(1, read, finished.unsqueeze(0))

    def _finish(self, states: Tensor, attended: Tensor) -> Tensor:
        """All that follows attention: its output projection and the MLP."""
        gate, activation, up, down = self._mlp
        normed = self._norms[1](states := states + self._output(attended))
        return states + down(activation(gate(normed)) * up(normed))
