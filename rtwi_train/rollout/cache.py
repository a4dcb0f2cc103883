"""A key-value cache that holds each prompt once, however many traces continue it."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from rtwi_train.models.attention import Attend, Spans

GROWTH = 64  # spare slots a row


class SharedCache:
    """Row r continues prompt r // group_size. Each method returns the attention for one forward pass.

    Each layer has one flat store. The prompts come first, token-major, so that decoding reads them without a copy.
    The rows' tokens follow in the order that they came, so one very long trace costs only its own tokens.
    """

    def __init__(self, prompt_lengths: Sequence[int], group_size: int, device: torch.device) -> None:
        self._prompt_lengths = np.array(prompt_lengths)
        self._groups, self._group_size, self._device = len(prompt_lengths), group_size, device
        self._width = max(prompt_lengths)
        self._used = self._width * self._groups
        self._lengths = np.zeros(self._groups * group_size, dtype=np.int64)
        self._slots = np.zeros((len(self._lengths), 0), dtype=np.int64)  # of each row's tokens
        self._stores: dict[int, Tensor] = {}  # by layer: [keys and values, slots, heads, head size]

    def prefill(self) -> Attend:
        """For all prompts, one after another."""
        slots = [self._prompt_slots(group) for group in range(self._groups)]
        return self._extension(slots, [len(own) for own in slots])

    def append(self, rows: Sequence[int], counts: Sequence[int]) -> Attend:
        """For `counts[i]` more tokens of each of `rows`, one row after another."""
        active, first = np.array(rows), self._used
        self._lengths[active] += counts
        longest = int(self._lengths[active].max())
        if longest > self._slots.shape[1]:
            self._slots = np.pad(self._slots, [(0, 0), (0, longest)])
        for row, count in zip(rows, counts, strict=True):
            self._slots[row, self._lengths[row] - count : self._lengths[row]] = range(self._used, self._used + count)
            self._used += count
        if max(counts) > 1:
            own = (self._slots[row, : self._lengths[row]] for row in rows)
            prompts = (self._prompt_slots(row // self._group_size) for row in rows)
            return self._extension([np.concatenate(pair) for pair in zip(prompts, own, strict=True)], counts)
        prompt_padding = np.arange(self._width) >= self._prompt_lengths[active // self._group_size, None]
        padding = np.hstack([prompt_padding, np.arange(longest) >= self._lengths[active, None]])[:, None, None]
        places = np.stack(np.divmod(active, self._group_size))
        arrays = np.arange(first, self._used), self._slots[active, :longest].T.ravel(), places, padding
        return partial(self._decode, tuple(map(self._tensor, arrays)))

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
        self, step: tuple[Tensor, ...], layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float
    ) -> Tensor:
        """One token a row. Tensors are [row, key head, query head of that key head, ...]."""
        new_slots, own_slots, (group, member), padding = step
        store, (rows, heads, size) = self._write(layer, new_slots, key, value), key.shape
        prompt = store[:, : self._width * self._groups].view(2, self._width, -1, size).transpose(1, 2)
        own = [states.index_select(0, own_slots).view(-1, rows * heads, size).transpose(0, 1) for states in store]

        def by_group(left: Tensor, right: Tensor) -> Tensor:
            """A group's rows meet their prompt in one matrix product."""
            grid = left.new_zeros(self._groups, heads, self._group_size, *left.shape[2:])
            grid[group, :, member] = left
            return torch.bmm(grid.flatten(2, 3).flatten(0, 1), right).view(*grid.shape[:-1], -1)[group, :, member]

        def by_row(left: Tensor, right: Tensor) -> Tensor:
            return torch.bmm(left.flatten(0, 1), right).unflatten(0, (rows, heads))

        query = (query * scale).unflatten(1, (heads, -1))
        scores = torch.cat([by_group(query, prompt[0].mT), by_row(query, own[0].mT)], -1)
        weights = scores.masked_fill_(padding, -torch.inf).softmax(-1, dtype=torch.float32).to(value.dtype)
        output = by_group(weights[..., : self._width], prompt[1]) + by_row(weights[..., self._width :], own[1])
        return output.flatten(1, 2)

    def _write(self, layer: int, slots: Tensor, key: Tensor, value: Tensor) -> Tensor:
        store = self._stores.get(layer)
        if store is None or store.size(1) < self._used:
            grown = key.new_zeros(2, self._used * 9 // 8 + GROWTH * len(self._lengths), *key.shape[1:])
            if store is not None:
                grown[:, : store.size(1)] = store
            store = self._stores[layer] = grown
        return store.index_copy_(1, slots, torch.stack([key, value]))

    def _prompt_slots(self, group: int) -> np.ndarray:
        return np.arange(self._prompt_lengths[group]) * self._groups + group

    def _tensor(self, values: np.ndarray) -> Tensor:
        return torch.tensor(values, device=self._device)
