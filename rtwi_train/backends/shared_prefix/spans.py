"""Attention within a packed sequence, in which each run of tokens sees its own context and no other."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import pad, scaled_dot_product_attention

from rtwi_train.backends.shared_prefix import cpu


class Span(NamedTuple):
    """Indices of a run of queries, and of its keys: some context that it sees whole, then itself, seen causally."""

    queries: np.ndarray
    keys: np.ndarray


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


def attend_causally(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """The queries are the last of the keys' tokens. Tensors are [batch, heads, tokens, head size]."""
    queries, context = query.size(2), key.size(2) - query.size(2)
    if cpu.is_tuned(query.device) and 0 < context < queries:
        # The CPU's kernel skips the masked half only of a square, which is worth some blank queries.
        return attend_causally(pad(query, (0, 0, context, 0)), key, value, scale)[:, :, context:]
    mask = causal_lower_right(queries, key.size(2))
    return scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=True)
