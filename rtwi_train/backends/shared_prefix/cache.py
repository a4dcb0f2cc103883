"""A key-value cache that holds each prompt once, however many traces continue it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from rtwi_train.backends.shared_prefix.attention import Attend
from rtwi_train.backends.shared_prefix.spans import Span, Spans, attend_causally

SPARE_TOKENS = 64  # when the rows grow, they get this many tokens of room, plus a quarter of their length
FREE_BYTES = 2**30  # a cache this small may be mostly padding


class SharedCache:
    """Row r continues prompt r // group_size. `prefill`, `extend` and `decode` give the attention of one forward pass.

    Rows sit in a grid of groups by members, which decoding reads in place. It shrinks as rows leave.
    """

    def __init__(self, prompt_lengths: Sequence[int], group_size: int, device: torch.device) -> None:
        self._device, self._prompt_lengths = device, np.array(prompt_lengths, dtype=np.int64)  # by line of the grid
        self._group_lines = np.arange(len(prompt_lengths))
        self._grid = len(prompt_lengths), group_size
        self._lines, self._members = np.indices(self._grid).reshape(2, -1)  # of each row
        self._lengths = np.zeros(len(self._lines), dtype=np.int64)
        self._capacity = 0  # tokens a row
        # Softmax ignores what all keys have in common. Left in, Qwen2.5's large bias would swamp 16-bit scores.
        self._mean_keys: dict[int, Tensor] = {}
        # By layer. The first axis is keys, then values.
        self._prompts: dict[int, Tensor] = {}  # [2, line, head, token, head size]
        self._own: dict[int, Tensor] = {}  # [2, line, head, member, token, head size]

    def take_prompts(self, other: "SharedCache", groups: Mapping[int, int]) -> None:
        """Copy prompts from a cache that is no longer needed. `groups` maps ours to theirs."""
        other._own.clear()
        self._mean_keys = other._mean_keys
        while groups and other._prompts:
            layer, theirs = other._prompts.popitem()
            ours = self._prompt_store(layer, theirs[0, 0].transpose(0, 1))
            for group, source in groups.items():
                length = self._prompt_lengths[group]
                ours[:, group, :, :length] = theirs[:, other._group_lines[source], :, :length]

    def length(self, row: int) -> int:
        return int(self._lengths[row])

    def affordable_length(self, needed: int) -> int:
        """How long the rows may get, if the grid is to be half full with `needed` tokens."""
        token_bytes = sum(prompts[:, 0, :, 0].nbytes for prompts in self._prompts.values())
        return max(2 * needed, FREE_BYTES // token_bytes) // (self._grid[0] * self._grid[1])

    def prefill(self, groups: Sequence[int]) -> Attend:
        """For these prompts, one after another."""
        counts = self._prompt_lengths[groups]
        spans = Spans([Span(run, run) for run in _runs(counts)], self._device)
        lines, places = self._tensors(np.repeat(groups, counts), np.concatenate([np.arange(n) for n in counts]))

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            if layer not in self._mean_keys:
                self._mean_keys[layer] = key.mean(0)
            self._prompt_store(layer, key)[:, lines, :, places] = self._entries(layer, key, value).transpose(0, 1)
            return spans(layer, query, key, value, scale)

        return attend

    def extend(self, rows: Sequence[int], counts: Sequence[int]) -> Attend:
        """For `counts[i]` more tokens of each of `rows`, one row after another."""
        places = np.concatenate([self._lengths[row] + np.arange(n) for row, n in zip(rows, counts, strict=True)])
        cells = self._tensors(np.repeat(self._lines[rows], counts), np.repeat(self._members[rows], counts), places)
        self._lengths[rows] += counts
        by_shape = defaultdict(list)
        for row, tokens in zip(rows, _runs(counts), strict=True):
            line = self._lines[row]
            by_shape[self._prompt_lengths[line], self._lengths[row], len(tokens)].append(
                (line, self._members[row], tokens)
            )
        alike = {shape: self._tensors(*zip(*each, strict=True)) for shape, each in by_shape.items()}
        self._reserve(int(self._lengths[rows].max()))

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            own, output = self._own[layer], torch.empty_like(query)
            own[:, cells[0], :, cells[1], cells[2]] = self._entries(layer, key, value).transpose(0, 1)
            for (shared, length, _), (lines, members, tokens) in alike.items():
                prompt = self._prompts[layer][:, :, :, :shared][:, lines]
                seen = torch.cat([prompt, own[..., :length, :][:, lines, :, members].transpose(0, 1)], -2)
                output[tokens] = attend_causally(query[tokens].transpose(1, 2), seen[0], seen[1], scale).transpose(1, 2)
            return output

        return attend

    def decode(self, rows: Sequence[int]) -> Attend:
        """For one more token of each of `rows`.

        A group's queries meet their prompt in one matrix product, and each row's own tokens in another.
        """
        (groups, members), heads, size = self._grid, self._prompts[0].size(2), self._prompts[0].size(4)
        self._lengths[rows] += 1
        lengths, shared = np.zeros(self._grid, dtype=np.int64), self._prompt_lengths[:groups]
        lengths[self._lines[rows], self._members[rows]] = self._lengths[rows]
        width, longest = int(shared.max()), int(lengths.max())
        self._reserve(longest)
        cells = (self._lines[rows, None] * heads + np.arange(heads)) * members + self._members[rows, None]
        places, slots = self._tensors(cells.ravel(), (cells * self._capacity + self._lengths[rows, None] - 1).ravel())
        padding = np.arange(width) >= shared[:, None, None], np.arange(longest) >= lengths[..., None]
        shared_padding, own_padding = (
            self._tensors(each[:, None, :, None])[0] if each.any() else None for each in padding
        )

        lines, cell_count = groups * heads, groups * heads * members
        grids: list[Tensor] = []

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            store = self._own[layer].view(2, -1, size)
            store.index_copy_(1, slots, self._entries(layer, key, value).view(2, -1, size))
            own_keys, own_values = store.view(2, cell_count, -1, size).narrow(2, 0, longest).unbind()
            keys, values = self._prompts[layer].flatten(1, 2)[:, :lines, :width].unbind()
            if not grids:  # all layers fill the same cells
                grids.append(query.new_zeros(cell_count, query.size(1) // heads, size))
            grid = grids[0].index_copy_(0, places, (query * scale).reshape(len(rows) * heads, -1, size))
            scores = torch.bmm(grid.view(lines, -1, size), keys.mT).view(cell_count, -1, width)
            own_scores = torch.bmm(grid, own_keys.mT)
            for part, mask in ((scores, shared_padding), (own_scores, own_padding)):
                if mask is not None:
                    part.view(groups, heads, members, *part.shape[1:]).masked_fill_(mask, -torch.inf)
            weights = torch.cat([scores, own_scores], -1).softmax(-1)
            weights, own_weights = weights.to(values.dtype).split_with_sizes([width, longest], -1)
            output = torch.bmm(weights.view(lines, -1, width), values).view_as(grid)
            return output.baddbmm_(own_weights, own_values).index_select(0, places).view(query.shape)

        return attend

    def keep(self, rows: Sequence[int]) -> None:
        """All other rows are over. Once that frees a quarter of the grid, close the gaps."""
        live, lines, counts = np.unique(self._lines[rows], return_inverse=True, return_counts=True)
        grid = len(live), int(counts.max())
        if not self._own or 4 * np.prod(grid) > 3 * np.prod(self._grid):
            return
        members = np.array([np.count_nonzero(lines[:at] == line) for at, line in enumerate(lines)])
        old, new = self._tensors(self._lines[rows], self._members[rows]), self._tensors(lines, members)
        self._capacity = min(self._capacity, _with_room(int(self._lengths[rows].max())))
        for layer, own in self._own.items():
            self._own[layer] = own.new_zeros(2, grid[0], own.size(2), grid[1], self._capacity, own.size(5))
            self._own[layer][:, new[0], :, new[1]] = own[:, old[0], :, old[1], : self._capacity]
        if live[-1] >= len(live):  # prompts that are done go last: a later batch may want them
            order = np.concatenate([live, np.setdiff1d(np.arange(len(self._prompt_lengths)), live)])
            for layer, prompts in self._prompts.items():
                self._prompts[layer] = prompts.index_select(1, *self._tensors(order))
            self._prompt_lengths, self._group_lines = self._prompt_lengths[order], order.argsort()[self._group_lines]
        self._lines[rows], self._members[rows], self._grid = lines, members, grid

    def _entries(self, layer: int, key: Tensor, value: Tensor) -> Tensor:
        return torch.stack([key - self._mean_keys[layer], value])

    def _reserve(self, tokens: int) -> None:
        if tokens > self._capacity:
            held, self._capacity = self._capacity, _with_room(tokens)
            for layer, prompts in self._prompts.items():
                (groups, members), heads, size = self._grid, prompts.size(2), prompts.size(4)
                grown = prompts.new_zeros(2, groups, heads, members, self._capacity, size)
                if held:
                    grown[..., :held, :] = self._own[layer]
                self._own[layer] = grown

    def _prompt_store(self, layer: int, key: Tensor) -> Tensor:
        if layer not in self._prompts:
            lengths, (_, heads, size) = self._prompt_lengths, key.shape
            self._prompts[layer] = key.new_zeros(2, len(lengths), heads, lengths.max(), size)
        return self._prompts[layer]

    def _tensors(self, *arrays: np.ndarray | Sequence) -> list[Tensor]:
        return [torch.as_tensor(np.asarray(array), device=self._device) for array in arrays]


def _with_room(tokens: int) -> int:
    return tokens * 5 // 4 + SPARE_TOKENS


def _runs(counts: Sequence[int] | np.ndarray) -> list[np.ndarray]:
    return np.split(np.arange(sum(counts)), np.cumsum(counts)[:-1])
