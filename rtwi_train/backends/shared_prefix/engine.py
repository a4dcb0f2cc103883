"""Sampling with each prompt read once, and every trace's cache kept between its turns."""

from collections import defaultdict
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from rtwi_train.backends.base import Request, Transcript
from rtwi_train.backends.local import TokenChooser
from rtwi_train.backends.shared_prefix.attention import Attend
from rtwi_train.backends.shared_prefix.cache import SharedCache
from rtwi_train.backends.shared_prefix.fast_layers import FastLayers
from rtwi_train.core.batching import batches_within
from rtwi_train.core.sampling import Sampling
from rtwi_train.models.segment import Segment

if TYPE_CHECKING:
    from rtwi_train.backends.shared_prefix.backend import SharedPrefixBackend

TOKENS_AT_ONCE = 8192  # of prompts or observations in one forward pass, unless one alone has more


@dataclass(eq=False)
class Row:
    """A trace's place in the batch."""

    request: Request
    index: int  # in the cache
    position: int  # of the first unread token
    unread: Segment
    pictures_read: int = 0  # of the suffix


class SharedPrefixEngine:
    """Traces start together, as a batch, and leave it one by one."""

    def __init__(self, backend: "SharedPrefixBackend", sampling: Sampling, batch_size: int) -> None:
        self._backend, self._batch_size, self._choose = backend, batch_size, TokenChooser(backend, sampling)
        self._position_axes = backend.family.positions(Segment(), 0)[0].shape[:-1]
        with backend.autocast():
            mixed = torch.is_autocast_enabled(backend.device.type)
        self._fast_layers = FastLayers(backend.model, sampling=True, may_merge=not mixed)
        self.close()

    def close(self) -> None:
        self._starting: list[Request] = []
        self._rows: list[Row] = []
        self._between_turns: dict[Transcript, Row] = {}
        self._prompts: dict[Segment, tuple[int, int]] = {}  # each one's group in the cache, and its last position
        self._cache = SharedCache([], 0, self._backend.device)

    @property
    def room(self) -> int:
        return 0 if self._rows else self._batch_size - len(self._starting)

    def submit(self, request: Request) -> None:
        if row := self._between_turns.pop(request.transcript, None):
            suffix, read = request.transcript.suffix, self._cache.length(row.index) - 1
            row.request, row.unread = request, Segment(suffix.ids[read:], suffix.pictures[row.pictures_read :])
            row.pictures_read = len(suffix.pictures)
            self._rows.append(row)
        else:
            self._starting.append(request)

    @torch.inference_mode()
    def collect(self) -> list[Request]:
        self._between_turns.clear()
        with self._fast_layers, self._backend.autocast():
            if self._starting:
                self._start_batch()
            self._rows.sort(key=lambda row: row.index)
            self._cache.keep([row.index for row in self._rows])
            ready = self._ready_rows()
            while not self._between_turns:
                self._step(ready)
        self._rows = [row for row in self._rows if row.request.transcript not in self._between_turns]
        return [row.request for row in self._between_turns.values()]

    def _start_batch(self) -> None:
        groups = defaultdict(list)
        for request in self._starting:
            groups[request.transcript.prompt].append(request)
        size = max(map(len, groups.values()))
        self._prefill(list(groups), size)
        for prompt, requests in groups.items():
            group, position = self._prompts[prompt]
            for index, request in enumerate(requests, group * size):
                self._rows.append(Row(request, index, position, Segment(prompt.ids[-1:])))
        self._starting = []

    def _prefill(self, prompts: list[Segment], group_size: int) -> None:
        """A prompt's last token is left to its rows, so that every turn starts with something to read."""
        cache = SharedCache([len(prompt) - 1 for prompt in prompts], group_size, self._backend.device)
        known = {group: self._prompts[prompt] for group, prompt in enumerate(prompts) if prompt in self._prompts}
        cache.take_prompts(self._cache, {group: earlier for group, (earlier, _) in known.items()})
        self._cache, self._prompts = cache, {prompts[group]: (group, end) for group, (_, end) in known.items()}
        new = [group for group in range(len(prompts)) if group not in known]
        for chunk in batches_within(new, lambda group: len(prompts[group]), TOKENS_AT_ONCE):
            segments = [Segment(prompts[group].ids[:-1], prompts[group].pictures) for group in chunk]
            _, ends = self._read(segments, [0] * len(segments), cache.prefill(chunk))
            self._prompts |= {prompts[group]: (group, end) for group, end in zip(chunk, ends, strict=True)}

    def _ready_rows(self) -> list[Row]:
        """Every row of the cache is as long as its longest. One with far more to read than the rest waits for them."""
        needs = {row: self._cache.length(row.index) + len(row.unread) for row in self._rows}
        limit = max(self._cache.affordable_length(sum(needs.values())), min(needs.values()))
        return [row for row, need in needs.items() if need <= limit or len(row.unread) == 1]

    def _step(self, rows: list[Row]) -> None:
        """One more token for each."""
        reading = [row for row in rows if len(row.unread) > 1]
        writing = [row for row in rows if len(row.unread) == 1]
        parts = [self._observe(chunk) for chunk in batches_within(reading, lambda row: len(row.unread), TOKENS_AT_ONCE)]
        parts += [self._decode(writing)] if writing else []
        self._choose(torch.cat(parts) if reading else parts[0], [row.request for row in reading + writing])
        for row in reading + writing:
            row.unread = Segment(row.request.sample.ids[-1:])
            if row.request.is_over:
                self._between_turns[row.request.transcript] = row

    def _observe(self, rows: list[Row]) -> Tensor:
        attend = self._cache.extend([row.index for row in rows], [len(row.unread) for row in rows])
        logits, ends = self._read([row.unread for row in rows], [row.position for row in rows], attend)
        for row, end in zip(rows, ends, strict=True):
            row.position = end
        return logits

    def _decode(self, rows: list[Row]) -> Tensor:
        positions = np.tile([row.position for row in rows], (*self._position_axes, 1))
        for row in rows:
            row.position += 1
        attend = self._cache.decode([row.index for row in rows])
        return self._backend.decode([row.unread.ids[0] for row in rows], positions, attend)

    def _read(self, segments: list[Segment], starts: list[int], attend: Attend) -> tuple[Tensor, tuple[int, ...]]:
        """The logits after each segment, and the position that follows it."""
        backend = self._backend
        positions, ends = zip(*map(backend.family.positions, segments, starts), strict=True)
        last = np.cumsum([len(segment) for segment in segments]) - 1
        output = backend.forward(backend.model, Segment.join(segments), np.concatenate(positions, -1), attend, last)
        return output.logits[0], ends
