"""Attention over a packed sequence, driven by a `layout` keyword of the forward pass.

It is installed once and never switched off: gradient checkpointing runs each layer again during the backward pass,
with the same keywords but whatever attention is installed then. Without a layout the model is plain SDPA.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.utils import ModelOutput

NAME = "rtwi_shared_prefix"

# (layer, query, key, value, scale) -> output. Tensors are [tokens, heads, head size].
Attend = Callable[[int, Tensor, Tensor, Tensor, float], Tensor]


class Span(NamedTuple):
    """Indices of a run of queries, and of its keys: some context that it sees whole, then itself, seen causally."""

    queries: np.ndarray
    keys: np.ndarray


class Layout:
    """How to read one packed sequence. Not a dataclass, so that distributed wrappers pass it on untouched."""

    def __init__(
        self, attend: Attend, read: Tensor | None = None, encode: Callable[[nn.Module], ModelOutput] | None = None
    ) -> None:
        self.attend = attend
        self.read = read  # the tokens whose hidden states reach the output head; None for all
        self.encode = encode  # gives the image features, from the backbone
        self.rotation: tuple[Tensor, ...] = ()  # the rotary tables, which the first `PackedLayer` prepares for all

    def attention(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, wanted: Tensor | None = None
    ) -> Tensor:
        """The output at all tokens, or at the sorted indices `wanted`."""
        # Under autocast, norms, the rotary embedding and 4-bit layers may each leave theirs in float32.
        dtype = compute_dtype(value)
        operands = layer, query.to(dtype), key.to(dtype), value.to(dtype), scale
        if wanted is None:
            return self.attend(*operands)
        fewer = self.attend.only(wanted) if isinstance(self.attend, Spans) else None
        return fewer(*operands) if fewer else self.attend(*operands)[wanted]


class Spans:
    """An `Attend` for a sequence that is cut into spans.

    Spans of one shape go through SDPA together, so nothing is padded and no trace is scored against another.
    """

    def __init__(self, spans: Sequence[Span], device: torch.device) -> None:
        self._spans, by_shape = spans, defaultdict(list)
        for queries, keys in spans:
            by_shape[len(queries), len(keys)].append((queries, keys))
        self._shapes = [(len(alike), *shape) for shape, alike in by_shape.items()]
        ordered = [span for alike in by_shape.values() for span in alike]
        self._queries, self._keys = (
            torch.from_numpy(np.concatenate(indices)).to(device) for indices in zip(*ordered, strict=True)
        )
        self._unsort = self._queries.argsort()

    def only(self, tokens: Tensor) -> "Spans | None":
        """Attention for these queries alone. None if they form so many runs that copying each one's keys costs more."""
        wanted, runs = np.isin(np.arange(len(self._queries)), tokens.cpu().numpy()), []
        for queries, keys in self._spans:
            edges = np.flatnonzero(np.diff(wanted[queries], prepend=False, append=False))
            context = len(keys) - len(queries)
            runs += [Span(queries[start:end], keys[: context + end]) for start, end in edges.reshape(-1, 2)]
        return Spans(runs, tokens.device) if sum(len(keys) for _, keys in runs) <= 2 * len(self._keys) else None

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        # One gather, then a split: the backward pass of a gather for each shape would cost a whole sequence each.
        queries = query.index_select(0, self._queries).split([count * length for count, length, _ in self._shapes])
        key_counts = [count * seen for count, _, seen in self._shapes]
        keys, values = (states.index_select(0, self._keys).split(key_counts) for states in (key, value))
        outputs = []
        for (count, _, _), *flat in zip(self._shapes, queries, keys, values, strict=True):
            q, k, v = (states.unflatten(0, (count, -1)).transpose(1, 2) for states in flat)
            outputs.append(attend_causally(q, k, v, scale).transpose(1, 2).flatten(0, 1))
        return torch.cat(outputs).index_select(0, self._unsort)


def compute_dtype(operand: Tensor) -> torch.dtype:
    """Autocast's dtype if it is on, else the operand's."""
    device = operand.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else operand.dtype


def attend_causally(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """The queries are the last of the keys' tokens. Tensors are [batch, heads, tokens, head size]."""
    mask = causal_lower_right(query.size(2), key.size(2))
    return scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=True)


def install(model: PreTrainedModel) -> None:
    """Teach a transformers model the `layout` keyword."""
    AttentionInterface.register(NAME, _attention)
    AttentionMaskInterface.register(NAME, AttentionMaskInterface()["sdpa"])
    model.set_attn_implementation({"text_config": NAME} if model.config.sub_configs else NAME)
    if not getattr(model.model, "reads_layouts", False):
        model.model.reads_layouts = True
        model.model.register_forward_pre_hook(_add_image_features, with_kwargs=True)
        model.model.register_forward_hook(_keep_read_tokens, with_kwargs=True)


def _attention(
    module: PreTrainedModel,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    layout: Layout | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    if layout is None:
        return AttentionInterface()["sdpa"](module, query, key, value, mask, **kwargs)
    q, k, v = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
    return layout.attention(module.layer_idx, q, k, v, kwargs["scaling"])[None], None


def _add_image_features(
    backbone: nn.Module, args: tuple[object, ...], kwargs: dict[str, Any]
) -> tuple[object, dict[str, Any]]:
    # Done inside the forward pass, where autocast and the distributed wrappers apply to the vision tower too.
    if (layout := kwargs.get("layout")) and layout.encode:
        kwargs = {**kwargs, "mm_encoder_outputs": {"image": layout.encode(backbone)}}
    return args, kwargs


def _keep_read_tokens(
    backbone: nn.Module, args: tuple[object, ...], kwargs: dict[str, Any], output: ModelOutput
) -> None:
    if (layout := kwargs.get("layout")) and layout.read is not None:
        output.last_hidden_state = output.last_hidden_state.index_select(1, layout.read)
