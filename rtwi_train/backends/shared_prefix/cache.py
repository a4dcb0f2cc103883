"""Keys and values in pages, under a budget. A prompt's pages serve all the traces that continue it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig

from rtwi_train.backends.shared_prefix import cpu
from rtwi_train.backends.shared_prefix.attention import Attend
from rtwi_train.backends.shared_prefix.spans import Span, Spans

PAGE_TOKENS = 256  # FlashAttention takes no smaller ones


@dataclass(eq=False)
class CachedTokens:
    """The part of a prompt, or of what follows it in one trace, that the model has read."""

    pages: list[int] = field(default_factory=list)
    length: int = 0
    pictures: int = 0
    next_position: int = 0


def head_shape(config: PreTrainedConfig) -> tuple[int, int]:
    """Of one token's keys in one layer: heads, and their size."""
    text = config.get_text_config()
    return text.num_key_value_heads, getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads


def bytes_a_token(config: PreTrainedConfig, dtype: torch.dtype) -> int:
    heads, size = head_shape(config)
    return 2 * config.get_text_config().num_hidden_layers * heads * size * dtype.itemsize


class PagedCache:
    """Traces' pages fill the pool from its start and prompts' from its end, both without gaps."""

    def __init__(self, config: PreTrainedConfig, dtype: torch.dtype, device: torch.device, max_bytes: int) -> None:
        self.device, self.page_tokens = device, cpu.PAGE_TOKENS if cpu.is_tuned(device) else PAGE_TOKENS
        self.capacity = max_bytes // (self.page_tokens * bytes_a_token(config, dtype))  # in pages
        shape, layers = (
            (self.capacity, self.page_tokens, *head_shape(config)),
            config.get_text_config().num_hidden_layers,
        )
        self.keys, self.values = ([torch.empty(shape, dtype=dtype, device=device) for _ in range(layers)] for _ in "kv")
        self.trace_pages = self.prompt_pages = range(0)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_tokens)

    def arrange(self, prompts: Mapping[CachedTokens, int], traces: Mapping[CachedTokens, int]) -> None:
        """Give each of these its number of pages, and take back all others. Pages move to close the gaps."""
        self.trace_pages = range(sum(traces.values()))
        self.prompt_pages = range(self.capacity - sum(prompts.values()), self.capacity)
        moved, new = [], []
        for holders, region in ((traces, self.trace_pages), (prompts, self.prompt_pages)):
            gaps = sorted(set(region).difference(page for holder in holders for page in holder.pages))
            for holder, count in holders.items():
                for at, page in enumerate(holder.pages):
                    if page not in region:
                        holder.pages[at] = gaps.pop()
                        moved.append((page, holder.pages[at]))
                while len(holder.pages) < count:
                    holder.pages.append(gaps.pop())
                    new.append(holder.pages[-1])
        if moved:
            sources, targets = torch.tensor(moved, device=self.device).T
            for pool in self.keys + self.values:
                pool[targets] = pool[sources]
        if new:  # attention gives unwritten places no weight, but zero times a stray NaN is NaN
            pages = torch.tensor(new, device=self.device)
            for pool in self.keys + self.values:
                pool.index_fill_(0, pages, 0)

    def slots(self, holder: CachedTokens, start: int, end: int) -> np.ndarray:
        """Where these of its tokens lie in a pool whose pages are laid end to end."""
        pages, offsets = np.divmod(np.arange(start, end), self.page_tokens)
        return np.array(holder.pages, dtype=np.int64)[pages] * self.page_tokens + offsets

    def extend(self, parts: Sequence[tuple[CachedTokens, CachedTokens, int]]) -> Attend:
        """Attention for a packed pass that only fills the cache. A part is a context, a holder and its new tokens."""
        spans, written, start = [], [], 0
        for context, holder, count in parts:
            held = self.slots(holder, 0, holder.length + count)
            spans.append(Span(start + np.arange(count), np.concatenate([self.slots(context, 0, context.length), held])))
            written.append(held[-count:])
            start += count
        attention, slots = Spans(spans, self.device), torch.from_numpy(np.concatenate(written)).to(self.device)

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            keys = self.keys[layer].flatten(0, 1).index_copy_(0, slots, key)
            values = self.values[layer].flatten(0, 1).index_copy_(0, slots, value)
            is_last = layer == len(self.keys) - 1  # whose output no later layer reads
            return torch.zeros_like(query) if is_last else attention(layer, query, keys, values, scale)

        return attend
