"""A key-value cache that holds each prompt once, however many traces continue it."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from rtwi_train.models.attention import Attend, Spans

GROWTH = 64  # tokens a row


class SharedCache:
    """Row r continues prompt r // group_size.

    Each layer has one flat store: all prompts, then all rows, both token-major. So it grows by appending, and
    decoding reads it through strided views without a copy. Each method returns the attention for one forward pass.
    """

    def __init__(self, prompt_lengths: Sequence[int], group_size: int, device: torch.device) -> None:
        self._prompt_lengths = np.array(prompt_lengths)
        self._groups, self._group_size, self._device = len(prompt_lengths), group_size, device
        self._rows = self._groups * group_size
        self._lengths = np.zeros(self._rows, dtype=np.int64)
        self._width = max(prompt_lengths)
        self._rows_start = self._width * self._groups
        self._stores: dict[int, Tensor] = {}  # by layer: [keys and values, slots, heads, head size]
        self._prompt_padding = self._padding(self._prompt_lengths)[:, None, None, None]

    def prefill(self) -> Attend:
        """For all prompts, one after another."""
        slots = [self._prompt_slots(group) for group in range(self._groups)]
        return self._extension(slots, [len(own) for own in slots])

    def append(self, rows: Sequence[int], counts: Sequence[int]) -> Attend:
        """For `counts[i]` more tokens of each of `rows`, one row after another."""
        active = np.array(rows)
        self._lengths[active] += counts
        if max(counts) == 1:
            slots = self._tensor(self._rows_start + (self._lengths[active] - 1) * self._rows + active)
            padding = self._padding(self._lengths).view(self._groups, 1, self._group_size, 1, -1)
            return partial(self._decode, slots, self._tensor(active), padding)
        own = (self._rows_start + np.arange(self._lengths[row]) * self._rows + row for row in rows)
        prompts = (self._prompt_slots(row // self._group_size) for row in rows)
        return self._extension([np.concatenate(pair) for pair in zip(prompts, own, strict=True)], counts)

    def _extension(self, seen: list[np.ndarray], counts: Sequence[int]) -> Attend:
        """The last `counts[i]` slots of `seen[i]` are new."""
        queries = np.split(np.arange(sum(counts)), np.cumsum(counts)[:-1])
        spans = Spans(list(zip(queries, seen, strict=True)), self._device)
        new = self._tensor(np.concatenate([slots[-count:] for slots, count in zip(seen, counts, strict=True)]))

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            store = self._write(layer, new, key, value)
            return spans(layer, query, store[0], store[1], scale)

        return attend

    def _decode(
        self,
        slots: Tensor,
        rows: Tensor,
        padding: Tensor,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
    ) -> Tensor:
        """One token a row. A group's queries meet their prompt's keys in one matrix product."""
        store = self._write(layer, slots, key, value)
        groups, size, heads, head_size, length = self._groups, self._group_size, *key.shape[1:], padding.size(-1)
        prompt = store[:, : self._rows_start].view(2, self._width, groups * heads, head_size).transpose(1, 2)
        own = store[:, self._rows_start :].view(2, -1, self._rows * heads, head_size)[:, :length].transpose(1, 2)
        grid = query.new_zeros(self._rows, *query.shape[1:]).index_copy_(0, rows, query * scale)
        # Everything below is [group, key head, row in group, query head of that key head, ...].
        grid = grid.view(groups, size, heads, -1, head_size).transpose(1, 2)

        def by_group(left: Tensor, right: Tensor) -> Tensor:
            return torch.bmm(left.reshape(groups * heads, -1, left.size(-1)), right).view(*grid.shape[:-1], -1)

        def by_row(left: Tensor, right: Tensor) -> Tensor:
            product = torch.bmm(left.transpose(1, 2).flatten(0, 2), right)
            return product.unflatten(0, (groups, size, heads)).transpose(1, 2)

        scores = (by_group(grid, prompt[0].mT) + self._prompt_padding, by_row(grid, own[0].mT) + padding)
        on_prompt, on_own = torch.cat(scores, -1).softmax(-1).to(value.dtype).split([self._width, length], -1)
        output = by_group(on_prompt, prompt[1]) + by_row(on_own, own[1])
        return output.transpose(1, 2).reshape(self._rows, -1, head_size).index_select(0, rows)

    def _write(self, layer: int, slots: Tensor, key: Tensor, value: Tensor) -> Tensor:
        store = self._stores.get(layer)
        longest = int(self._lengths.max())
        if store is None or store.size(1) < self._rows_start + longest * self._rows:
            grown = key.new_zeros(2, self._rows_start + (longest * 9 // 8 + GROWTH) * self._rows, *key.shape[1:])
            if store is not None:
                grown[:, : store.size(1)] = store
            store = self._stores[layer] = grown
        return store.index_copy_(1, slots, torch.stack([key, value]))

    def _prompt_slots(self, group: int) -> np.ndarray:
        return np.arange(self._prompt_lengths[group]) * self._groups + group

    def _padding(self, lengths: np.ndarray) -> Tensor:
        """0 at the slots in use, minus infinity at the others."""
        unused = torch.arange(int(lengths.max()), device=self._device) >= self._tensor(lengths)[:, None]
        return torch.where(unused, -torch.inf, 0.0)

    def _tensor(self, indices: np.ndarray) -> Tensor:
        return torch.tensor(indices, device=self._device)
