"""The engine that samples from the transformers model itself, keeping every trace's cache between turns."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from rtwi_train.backends.sampling import DECIMALS, Sample, Sampling, Watch, draw, measure
from rtwi_train.backends.shared_prefix.attention import Attend
from rtwi_train.backends.shared_prefix.cache import SharedCache
from rtwi_train.backends.shared_prefix.shortcuts import Shortcuts
from rtwi_train.core.batching import batches_within
from rtwi_train.core.errors import InputError
from rtwi_train.models.policy import Policy
from rtwi_train.models.segment import Segment
from rtwi_train.rollout.episode import Episode

TOKENS_AT_ONCE = 8192  # of prompts or observations in one forward pass, unless one alone has more


@dataclass(eq=False)
class Row:
    episode: Episode
    index: int  # in the cache
    position: int  # of the first unread token
    unread: Segment
    known: tuple[int, int] = (0, 0)  # how many of the suffix's tokens and pictures are read or in `unread`
    sample: Sample = field(default_factory=Sample)
    max_tokens: int = 0
    watch: Watch | None = None


class LocalEngine:
    """Traces start together, as a batch, and leave it one by one."""

    def __init__(self, policy: Policy, sampling: Sampling, batch_size: int) -> None:
        self._policy, self._sampling, self.batch_size = policy, sampling, batch_size
        self._banned = torch.tensor(policy.family.banned_ids, dtype=torch.long, device=policy.device)
        self._position_axes = policy.family.positions(Segment(), 0)[0].shape[:-1]
        self._shortcuts = Shortcuts(policy.model, sampling=True, may_merge=not policy.mixed_precision)
        self.close()

    def close(self) -> None:
        self._starting: dict[Episode, Watch | None] = {}
        self._rows: list[Row] = []
        self._between_turns: dict[Episode, Row] = {}
        self._prompts: dict[Segment, tuple[int, int]] = {}  # each one's group in the cache, and its last position
        self._cache = SharedCache([], 0, self._policy.device)

    @property
    def room(self) -> int:
        return 0 if self._rows else self.batch_size - len(self._starting)

    def submit(self, episode: Episode, watch: Watch | None) -> None:
        if row := self._between_turns.pop(episode, None):
            self._start_turn(row, watch)
        else:
            self._starting[episode] = watch

    @torch.inference_mode()
    def collect(self) -> list[tuple[Episode, Sample]]:
        self._between_turns.clear()
        with self._shortcuts, self._policy.autocast():
            if self._starting:
                self._start_batch()
            self._rows.sort(key=lambda row: row.index)
            self._cache.keep([row.index for row in self._rows])
            ready = self._ready_rows()
            while not self._between_turns:
                self._step(ready)
        self._rows = [row for row in self._rows if row.episode not in self._between_turns]
        return [(episode, row.sample) for episode, row in self._between_turns.items()]

    def draw(self, logits: Tensor, rows: list[Row]) -> Tensor:
        return draw(logits, self._sampling, self._banned)

    def _start_batch(self) -> None:
        groups = defaultdict(list)
        for episode in self._starting:
            groups[episode.prompt].append(episode)
        size = max(map(len, groups.values()))
        self._read_prompts(list(groups), size)
        for prompt, episodes in groups.items():
            group, position = self._prompts[prompt]
            for index, episode in enumerate(episodes, group * size):
                self._start_turn(Row(episode, index, position, Segment(prompt.ids[-1:])), self._starting[episode])
        self._starting = {}

    def _read_prompts(self, prompts: list[Segment], group_size: int) -> None:
        """A prompt's last token is left to its rows, so that every turn starts with something to read."""
        earlier, cache = (
            self._prompts,
            SharedCache([len(each) - 1 for each in prompts], group_size, self._policy.device),
        )
        self._prompts = {each: (group, earlier[each][1]) for group, each in enumerate(prompts) if each in earlier}
        cache.take_prompts(self._cache, {group: earlier[each][0] for each, (group, _) in self._prompts.items()})
        self._cache = cache
        new = [group for group, each in enumerate(prompts) if each not in earlier]
        for chunk in batches_within(new, lambda group: len(prompts[group]), TOKENS_AT_ONCE):
            segments = [Segment(prompts[group].ids[:-1], prompts[group].pictures) for group in chunk]
            _, ends = self._read(segments, [0] * len(segments), cache.prefill(chunk))
            self._prompts |= {prompts[group]: (group, end) for group, end in zip(chunk, ends, strict=True)}

    def _start_turn(self, row: Row, watch: Watch | None) -> None:
        suffix, (tokens, pictures) = row.episode.suffix, row.known
        row.unread.extend(Segment(suffix.ids[tokens + len(row.sample.ids) :], suffix.pictures[pictures:]))
        row.known = len(suffix), len(suffix.pictures)
        row.sample, row.max_tokens, row.watch = Sample(), row.episode.max_turn_tokens, watch
        self._rows.append(row)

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
        rows, logits = reading + writing, torch.cat(parts) if reading else parts[0]
        tokens = self.draw(logits, rows)
        measured = measure(logits, tokens, self._sampling.temperature).cpu().double().round(decimals=DECIMALS).tolist()
        for row, token, (*own, tempered) in zip(rows, tokens.tolist(), measured, strict=True):
            if math.isnan(tempered):
                raise InputError(f"question {row.episode.trace.qid!r}: the model's output is not finite")
            row.unread = Segment([token])
            row.sample.add(token, own, tempered, row.watch)
            if row.sample.is_over(self._policy.family.stop_ids, row.max_tokens):
                self._between_turns[row.episode] = row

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
        return self._policy.decode([row.unread.ids[0] for row in rows], positions, attend)

    def _read(self, segments: list[Segment], starts: list[int], attend: Attend) -> tuple[Tensor, Sequence[int]]:
        """The logits after each segment, and the position that follows it."""
        positions, ends = zip(*map(self._policy.family.positions, segments, starts), strict=True)
        packed = Segment()
        for segment in segments:
            packed.extend(segment)
        last = [end - 1 for end in accumulate(map(len, segments))]
        output = self._policy.forward(self._policy.model, packed, np.concatenate(positions, axis=-1), attend, last)
        return output.logits[0], ends
