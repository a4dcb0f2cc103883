"""Keys and values in pages, under a budget. A prompt's pages serve all the traces that continue it.

Recurrent layers have no keys. For them, each prompt and each trace holds a slot with one state a layer.
"""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig

from rtwi_train.backends.shared_prefix import cpu
from rtwi_train.backends.shared_prefix.attention import Attend
from rtwi_train.backends.shared_prefix.recurrence import Recur, Run, Scan, States, recurrent_layers
from rtwi_train.backends.shared_prefix.spans import Span, Spans

PAGE_TOKENS = 256  # FlashAttention takes no smaller ones
NO_SLOT = 0  # a slot that nobody holds. Rows whose turn has ended write their states there
STATE_SHARE = 0.5  # of the budget, at most


@dataclass(eq=False)
class CachedTokens:
    """The part of a prompt, or of what follows it in one trace, that the model has read."""

    pages: list[int] = field(default_factory=list)
    length: int = 0
    pictures: int = 0
    next_position: int = 0
    state_slot: int = NO_SLOT


def head_shape(config: PreTrainedConfig) -> tuple[int, int]:
    """Of one token's keys in one layer: heads, and their size."""
    text = config.get_text_config()
    return text.num_key_value_heads, getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads


def bytes_a_token(config: PreTrainedConfig, dtype: torch.dtype) -> int:
    heads, size = head_shape(config)
    return 2 * len(_attention_layers(config)) * heads * size * dtype.itemsize


def bytes_a_state(config: PreTrainedConfig) -> int:
    """Of one prompt or trace in all recurrent layers, whatever its length."""
    return sum(part.nbytes for _ in recurrent_layers(config) for part in States.zeros(config, 1, torch.device("meta")))


def state_slots(config: PreTrainedConfig, max_bytes: float, batch_size: int) -> int:
    """How many states a cache holds, beside `NO_SLOT`'s: if they fit, one for each trace and one for its prompt."""
    size = bytes_a_state(config)
    return min(max(int(STATE_SHARE * max_bytes / size), 2), 2 * batch_size) if size else sys.maxsize


def _attention_layers(config: PreTrainedConfig) -> list[int]:
    return sorted(set(range(config.get_text_config().num_hidden_layers)).difference(recurrent_layers(config)))


class PagedCache:
    """Traces' pages fill the pool from its start and prompts' from its end, both without gaps."""

    def __init__(
        self, config: PreTrainedConfig, dtype: torch.dtype, device: torch.device, max_bytes: int, batch_size: int = 1
    ) -> None:
        self.device, self.page_tokens = device, cpu.PAGE_TOKENS if cpu.is_tuned(device) else PAGE_TOKENS
        self.state_slots = state_slots(config, max_bytes, batch_size)
        self.states = {layer: States.zeros(config, 1 + self.state_slots, device) for layer in recurrent_layers(config)}
        page_bytes = max(max_bytes - (1 + self.state_slots) * bytes_a_state(config), 0)
        self.capacity = page_bytes // (self.page_tokens * bytes_a_token(config, dtype))  # in pages
        shape, layers = (self.capacity, self.page_tokens, *head_shape(config)), _attention_layers(config)
        self.keys, self.values = ([torch.empty(shape, dtype=dtype, device=device) for _ in layers] for _ in "kv")
        self.pools = dict(zip(layers, zip(self.keys, self.values, strict=True), strict=True))  # the same, by layer
        self._last_layer = config.get_text_config().num_hidden_layers - 1
        self.trace_pages = self.prompt_pages = range(0)

    @property
    def state_pools(self) -> list[Tensor]:
        return [pool for states in self.states.values() for pool in states]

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
        if self.states:
            self._give_slots([*prompts, *traces])

    def branch(self, pairs: Sequence[tuple[CachedTokens, CachedTokens]]) -> None:
        """Let each pair's trace go on from where its prompt ends."""
        for prompt, trace in pairs:
            trace.next_position = prompt.next_position
        if pairs and self.states:
            slots = [(prompt.state_slot, trace.state_slot) for prompt, trace in pairs]
            sources, targets = torch.tensor(slots, device=self.device).T
            for pool in self.state_pools:
                pool[targets] = pool[sources]

    def slots(self, holder: CachedTokens, start: int, end: int) -> np.ndarray:
        """Where these of its tokens lie in a pool whose pages are laid end to end."""
        pages, offsets = np.divmod(np.arange(start, end), self.page_tokens)
        return np.array(holder.pages, dtype=np.int64)[pages] * self.page_tokens + offsets

    def extend(self, parts: Sequence[tuple[CachedTokens, CachedTokens, int]]) -> tuple[Attend, Recur | None]:
        """For a packed pass that only fills the cache. A part is a context, a holder and its new tokens."""
        spans, runs, written, start = [], [], [], 0
        for context, holder, count in parts:
            held = self.slots(holder, 0, holder.length + count)
            spans.append(Span(start + np.arange(count), np.concatenate([self.slots(context, 0, context.length), held])))
            runs.append(Run(spans[-1].queries, holder.state_slot, holder.state_slot))
            written.append(held[-count:])
            start += count
        attention, slots = Spans(spans, self.device), torch.from_numpy(np.concatenate(written)).to(self.device)

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            keys, values = (pool.flatten(0, 1) for pool in self.pools[layer])
            keys.index_copy_(0, slots, key)
            values.index_copy_(0, slots, value)
            is_last = layer == self._last_layer  # whose output no later layer reads
            return torch.zeros_like(query) if is_last else attention(layer, query, keys, values, scale)

        if not self.states:
            return attend, None
        scan = Scan(runs, self.device)
        return attend, lambda layer, inputs, kernel: scan(self.states[layer], inputs, kernel)

    def _give_slots(self, holders: list[CachedTokens]) -> None:
        """Those that have no slot get one, with empty states."""
        free = set(range(1, self.state_slots + 1)).difference(holder.state_slot for holder in holders)
        if new := [holder for holder in holders if holder.state_slot == NO_SLOT]:
            for holder in new:
                holder.state_slot = free.pop()
            slots = torch.tensor([holder.state_slot for holder in new], device=self.device)
            for pool in self.state_pools:
                pool.index_fill_(0, slots, 0)
