"""Continuous batching: traces join and leave at any time, and the newest are parked while memory is short."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from rtwi_train.backends.base import Request, Transcript
from rtwi_train.backends.local import TokenChooser
from rtwi_train.backends.shared_prefix.attention import compute_dtype
from rtwi_train.backends.shared_prefix.cache import CachedTokens, PagedCache, bytes_a_state, bytes_a_token
from rtwi_train.backends.shared_prefix.decoding import BURST, Burst, Decoder
from rtwi_train.backends.shared_prefix.fast_layers import FastLayers
from rtwi_train.core.batching import batches_within
from rtwi_train.core.errors import InputError
from rtwi_train.core.sampling import Sampling
from rtwi_train.models.segment import Segment

if TYPE_CHECKING:
    from rtwi_train.backends.shared_prefix.backend import SharedPrefixBackend

TOKENS_AT_ONCE = 8192  # of prompts or observations in one forward pass, unless one alone has more
CONTEXT_WEIGHT = 1 / 16  # of a token that such a pass only attends to, beside one that it reads
HEADROOM = 0.05  # the share of the cache that must stay free when a trace joins, so that it is not parked at once


@dataclass(eq=False)
class Row:
    """A trace in the engine. Its own tokens start with the prompt's last, so that every turn has one to decode from."""

    request: Request
    own: CachedTokens = field(default_factory=CachedTokens)

    @property
    def prompt(self) -> Segment:
        return self.request.transcript.prompt

    @property
    def length(self) -> int:
        return 1 + len(self.request.transcript.suffix) + len(self.request.sample.ids)

    @property
    def last_token(self) -> int:
        return (self.request.sample.ids or self.request.transcript.suffix.ids or self.prompt.ids)[-1]

    def unread(self) -> Segment:
        """All that the cache lacks, but the last token."""
        suffix = self.request.transcript.suffix
        ids = self.prompt.ids[-1:] + suffix.ids + self.request.sample.ids
        return Segment(ids[self.own.length : -1], suffix.pictures[self.own.pictures :])


class Reading(NamedTuple):
    context: CachedTokens
    holder: CachedTokens
    segment: Segment

    def cost(self) -> int:
        return len(self.segment) + int(CONTEXT_WEIGHT * (self.context.length + self.holder.length))


class SharedPrefixEngine:
    def __init__(self, backend: "SharedPrefixBackend", sampling: Sampling, batch_size: int) -> None:
        self._backend, self._batch_size, self._chooser = backend, batch_size, TokenChooser(backend, sampling)
        config, embeddings = backend.family.config, backend.bare.get_input_embeddings().weight
        with backend.autocast():
            dtype = compute_dtype(embeddings)
        self._fast_layers = FastLayers(backend.model, sampling=True, may_merge=dtype == embeddings.dtype)
        longest = (backend.family.context_length + 256) * bytes_a_token(config, dtype) + 2 * bytes_a_state(config)
        max_bytes = min(backend.claim_memory(), 2 * batch_size * longest)
        self._cache = PagedCache(config, dtype, backend.device, max_bytes, batch_size)
        # The prompt's last page may be almost empty, and a burst needs room to its end.
        self.cache_tokens: int | None = max((self._cache.capacity - 1) * self._cache.page_tokens - BURST, 0)
        self._decoder = Decoder(backend, self._cache, self._chooser)
        self._rows: dict[Transcript, Row] = {}  # oldest first
        self._prompts: dict[Segment, CachedTokens] = {}
        self._is_full = False

    @property
    def room(self) -> int:
        running = sum(not row.request.is_over for row in self._rows.values())
        return 0 if self._is_full and running else self._batch_size - running

    def submit(self, request: Request) -> None:
        self._rows.setdefault(request.transcript, Row(request)).request = request

    @torch.inference_mode()
    def collect(self) -> list[Request]:
        self._rows = {transcript: row for transcript, row in self._rows.items() if not transcript.trace.stop_reason}
        with self._fast_layers, self._backend.autocast():
            rows = self._schedule()
            self._prefill(rows)
            self._decode(rows)
        return [row.request for row in rows if row.request.is_over]

    def close(self) -> None:
        """The update needs the memory."""
        self._decoder.close()
        del self._cache, self._decoder, self._fast_layers

    def _schedule(self) -> list[Row]:
        """The oldest rows that fit in the cache. The others lose their pages, and later read their tokens again."""
        cache, free = self._cache, self._cache.capacity
        rows = [row for row in self._rows.values() if not row.request.is_over]
        prompts: dict[Segment, int] = {}
        traces: dict[CachedTokens, int] = {}

        def admit(row: Row, pages: int, headroom: int = 0) -> bool:
            nonlocal free
            shared = 0 if row.prompt in prompts else cache.pages_for(len(row.prompt) - 1)
            holders = len(prompts) + len(traces) + 1 + (row.prompt not in prompts)
            if shared + pages + headroom > free or holders > cache.state_slots:
                return False
            prompts.setdefault(row.prompt, shared)
            traces[row.own], free = pages, free - shared - pages
            return True

        for row in rows:
            pages = max(cache.pages_for(row.length + BURST), len(row.own.pages))
            joins = bool(traces) and not row.own.pages
            if not admit(row, pages, joins * int(HEADROOM * cache.capacity)):
                break
        if not traces:
            qid, tokens = rows[0].request.transcript.trace.qid, len(rows[0].prompt) + rows[0].length
            raise InputError(
                f"question {qid!r}: one trace of {tokens:,} tokens does not fit in a cache of "
                f"{cache.capacity * cache.page_tokens:,}. Lower max_pixels or max_completion_length, or raise cache_gb"
            )
        running, self._is_full = rows[: len(traces)], len(traces) < len(rows)
        for row in self._rows.values():
            waits_for_tool = row.request.is_over and row.own.pages
            if row.own not in traces and not (waits_for_tool and admit(row, len(row.own.pages))):
                row.own = CachedTokens()
        self._prompts = {prompt: self._prompts.get(prompt) or CachedTokens() for prompt in prompts}
        cache.arrange({self._prompts[prompt]: pages for prompt, pages in prompts.items()}, traces)
        return sorted(running, key=lambda row: self._prompts[row.prompt].pages[0])

    def _prefill(self, rows: list[Row]) -> None:
        """Read new prompts, then observations and the tokens of rows that were parked."""
        new = ((prompt, cached) for prompt, cached in self._prompts.items() if not cached.length)
        self._read(
            [Reading(CachedTokens(), cached, Segment(prompt.ids[:-1], prompt.pictures)) for prompt, cached in new]
        )
        self._cache.branch([(self._prompts[row.prompt], row.own) for row in rows if not row.own.length])
        behind = (row for row in rows if row.own.length < row.length - 1)
        self._read([Reading(self._prompts[row.prompt], row.own, row.unread()) for row in behind])

    def _read(self, readings: list[Reading]) -> None:
        backend = self._backend
        for batch in batches_within(readings, Reading.cost, TOKENS_AT_ONCE):
            attend, recur = self._cache.extend([(context, holder, len(segment)) for context, holder, segment in batch])
            positions = []
            for _, holder, segment in batch:
                of_segment, holder.next_position = backend.family.positions(segment, holder.next_position)
                positions.append(of_segment)
                holder.length += len(segment)
                holder.pictures += len(segment.pictures)
            tokens = Segment.join(reading.segment for reading in batch)
            backend.forward(
                backend.bare.model, tokens, np.concatenate(positions, -1), attend, recur, read=np.array([0])
            )

    def _decode(self, rows: list[Row]) -> None:
        """A burst. What a row draws after its turn has ended is dropped."""
        requests = [row.request for row in rows]
        steps = min(BURST, max(request.max_tokens - len(request.sample.ids) for request in requests))
        cached = [(self._prompts[row.prompt], row.own) for row in rows]
        burst = Burst(cached, np.array([row.last_token for row in rows]), *self._chooser.plan(requests, steps))
        self._chooser.record(requests, *self._decoder.run(burst))
        for row in rows:
            row.own.next_position += row.length - 1 - row.own.length
            row.own.length = row.length - 1
