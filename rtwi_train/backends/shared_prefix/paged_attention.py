"""Attention over the paged cache, for one new token of each row. A group's queries read their prompt together.

Each part of a row's context gives an output and the log of its softmax's denominator (`lse`), by which the parts are
merged. The query heads that share a key head are treated as that many queries: [rows, queries, key heads, head size].
"""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import groupby

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import varlen

from rtwi_train.backends.shared_prefix import cpu
from rtwi_train.backends.shared_prefix.cache import CachedTokens, PagedCache

MIN_TABLE_PAGES = 64  # so that a table's shape seldom changes
MASKED = -1e30  # not minus infinity, which would make NaN of a page that is still empty

Rows = Sequence[tuple[CachedTokens, CachedTokens]]  # each row's prompt and its own tokens; a prompt's rows are together


class PagedAttention(ABC):
    """Made for each token, from `tables` on the device and each row's number of own tokens, the new one included."""

    @staticmethod
    @abstractmethod
    def tables(cache: PagedCache, rows: Rows) -> list[np.ndarray]:
        """Which row reads which pages. That stays the same until pages are given out again."""

    @abstractmethod
    def __init__(self, cache: PagedCache, tables: Sequence[Tensor], lengths: Tensor) -> None: ...

    @abstractmethod
    def read(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        """`keys` and `values` are one layer's pools: [pages, page's tokens, key heads, head size]."""

    def __call__(
        self,
        keys: Tensor,
        values: Tensor,
        slots: Tensor,
        _: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
    ) -> Tensor:
        """With a layer's pools and the new tokens' slots bound, this is an `Attend`."""
        places = slots // keys.size(1), slots % keys.size(1)  # compiled, a write through a view may copy the pool
        keys[places], values[places] = key, value
        queries = query.unflatten(1, (key.size(1), -1)).transpose(1, 2)
        return self.read(queries, keys, values, scale).to(query.dtype).transpose(1, 2).flatten(1, 2)


class FlashAttention(PagedAttention):
    """Two calls of torch's FlashAttention: for the prompts, and for the rows' own tokens. Its shapes are fixed."""

    @staticmethod
    def fits(cache: PagedCache) -> bool:
        takes_pages = "block_table" in inspect.signature(varlen.varlen_attn).parameters  # not in older torch
        on_gpu = cache.device.type == "cuda" and torch.cuda.get_device_capability(cache.device) >= (8, 0)
        return takes_pages and on_gpu and cache.keys[0].dtype.itemsize == 2

    @staticmethod
    def tables(cache: PagedCache, rows: Rows) -> list[np.ndarray]:
        """There are as many groups as rows. Those past the last prompt have no queries."""
        prompts, sizes = zip(*((prompt, len([*same])) for prompt, same in groupby(row[0] for row in rows)), strict=True)
        bounds = np.pad(np.cumsum([0, *sizes]), (0, len(rows) - len(sizes)), "edge")
        prompts += prompts[-1:] * (len(rows) - len(prompts))
        lengths = np.array([prompt.length for prompt in prompts])
        return [bounds, lengths, _page_table(prompts), _page_table([own for _, own in rows])]

    def __init__(self, cache: PagedCache, tables: Sequence[Tensor], lengths: Tensor) -> None:
        bounds, prompt_lengths, prompt_pages, own_pages = (table.int() for table in tables)
        each_row = torch.arange(len(bounds), dtype=torch.int32, device=bounds.device)
        self._prompts, self._own = (bounds, prompt_lengths, prompt_pages), (each_row, lengths.int(), own_pages)

    def read(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        flat, (rows, a_row) = queries.flatten(0, 1).contiguous(), queries.shape[:2]

        def part(bounds: Tensor, lengths: Tensor, pages: Tensor, max_rows: int) -> tuple[Tensor, Tensor]:
            starts = bounds * a_row
            output, lse = varlen.varlen_attn(
                flat,
                keys,
                values,
                cu_seq_q=starts,
                cu_seq_k=starts,  # required, but `seqused_k` overrules it
                max_q=max_rows * a_row,
                max_k=pages.size(1) * keys.size(1),
                seqused_k=lengths,
                block_table=pages,
                num_splits=1,  # which also keeps cuDNN out
                scale=scale,
                return_aux=varlen.AuxRequest(lse=True),
            )
            return output.float(), lse.T[..., None]

        (shared, shared_lse), (own, own_lse) = part(*self._prompts, rows), part(*self._own, 1)
        return shared.lerp(own, (own_lse - shared_lse).sigmoid()).view(queries.shape)


class PageByPage(PagedAttention):
    """For any device and dtype: every page in use meets the queries of the rows that read it, where it lies."""

    @staticmethod
    def tables(cache: PagedCache, rows: Rows) -> list[np.ndarray]:
        """A page gives one partial result for each of its readers. `parts` lists those of each row, padded with -1."""
        groups = [[*members] for _, members in groupby(range(len(rows)), lambda row: rows[row][0])]
        size, first = max(map(len, groups)), cache.prompt_pages.start
        readers, filled = (
            np.zeros((len(cache.prompt_pages), size), np.int64),
            np.zeros(len(cache.prompt_pages), np.int64),
        )
        owners, starts = np.zeros((2, len(cache.trace_pages)), np.int64)
        parts = np.full((len(rows), max(len(prompt.pages) + len(own.pages) for prompt, own in rows)), -1)
        for members in groups:
            prompt = rows[members[0]][0]
            pages = np.array(prompt.pages) - first
            readers[pages, : len(members)] = members
            filled[pages] = prompt.length - np.arange(len(pages)) * cache.page_tokens
            parts[members, : len(pages)] = len(owners) + pages * size + np.arange(len(members))[:, None]
        for row, (prompt, own) in enumerate(rows):
            owners[own.pages], starts[own.pages] = row, range(0, len(own.pages) * cache.page_tokens, cache.page_tokens)
            parts[row, len(prompt.pages) :][: len(own.pages)] = own.pages
        return [readers, filled, owners, starts, parts]

    def __init__(self, cache: PagedCache, tables: Sequence[Tensor], lengths: Tensor) -> None:
        self._readers, filled, self._owners, starts, parts = tables
        places = torch.arange(cache.page_tokens, device=lengths.device)
        self._shared_mask, self._own_mask = (
            (places >= tokens.view(-1, 1, 1, 1)) * MASKED for tokens in (filled, lengths[self._owners] - starts)
        )
        self._parts, self._padding = parts.clamp(min=0).flatten(), (parts < 0)[..., None, None] * MASKED

    def read(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        def parts(readers: Tensor, pages: slice, mask: Tensor) -> tuple[Tensor, Tensor]:
            asked = queries.index_select(0, readers.flatten()).view(len(readers), -1, *queries.shape[2:])
            by_head = (states.transpose(1, 2) for states in (asked, keys[pages], values[pages]))
            output, lse = (result.transpose(1, 2) for result in _attend(*by_head, mask=mask, scale=scale))
            return output.reshape(-1, *queries.shape[1:]), lse.reshape(-1, *queries.shape[1:3])

        own = parts(self._owners, slice(len(self._owners)), self._own_mask)
        shared = parts(self._readers, slice(len(keys) - len(self._readers), None), self._shared_mask)
        outputs, lses = (
            torch.cat(both).index_select(0, self._parts).unflatten(0, (len(queries), -1))
            for both in zip(own, shared, strict=True)
        )
        return (outputs * (lses + self._padding).softmax(1)[..., None]).sum(1)


def _attend(query: Tensor, key: Tensor, value: Tensor, *, mask: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """The output [pages, heads, queries, head size] and its lse [pages, heads, queries]."""
    if cpu.is_tuned(query.device):
        return cpu.attention_with_lse(query, key, value, attn_mask=mask, scale=scale)
    with torch.autocast(query.device.type, enabled=False):  # 16-bit scores would drown in Qwen2.5's large key bias
        scores = query.float() @ key.float().mT * scale + mask
        return scores.softmax(-1) @ value.float(), scores.logsumexp(-1)


def _page_table(holders: Sequence[CachedTokens]) -> np.ndarray:
    longest = max(len(holder.pages) for holder in holders)
    table = np.zeros((len(holders), max(MIN_TABLE_PAGES, 1 << (longest - 1).bit_length())), np.int64)
    for row, holder in zip(table, holders, strict=True):
        row[: len(holder.pages)] = holder.pages
    return table
