"""The transformers engine: samples turns for a batch of groups, keeping every trace's cache between turns."""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rtwi_train.models.attention import Attend
from rtwi_train.models.policy import Policy
from rtwi_train.models.segment import Segment
from rtwi_train.rollout.cache import SharedCache
from rtwi_train.rollout.sampling import Sample, Sampling, draw

DECIMALS = 7  # float32 holds no more, and trace files are half the size
Watch = Callable[[Sequence[float]], int | None]  # given a turn's next entropies, a true result aborts it


class Request(NamedTuple):
    """Read an observation, then sample a turn."""

    observation: Segment
    max_tokens: int
    watch: Watch | None = None


class TransformersEngine:
    """Row r continues prompt r // group_size."""

    @torch.no_grad()
    def __init__(self, policy: Policy, sampling: Sampling, prompts: Sequence[Segment], group_size: int) -> None:
        self._policy, self._sampling = policy, sampling
        self._banned = torch.tensor(policy.family.banned_ids, device=policy.device)
        # A row's last token stays unread until its next turn. Rows start with their prompt's, so all turns start alike.
        shared = [Segment(prompt.ids[:-1], prompt.pictures) for prompt in prompts]
        self._cache = SharedCache([len(prompt) for prompt in shared], group_size, policy.device)
        _, ends = self._forward(shared, [0] * len(shared), self._cache.prefill())
        self._unread = [prompt.ids[-1] for prompt in prompts for _ in range(group_size)]
        self._next_position = [end for end in ends for _ in range(group_size)]

    @torch.no_grad()
    def sample_turns(self, requests: Mapping[int, Request]) -> dict[int, Sample]:
        """A turn for each requested row. It ends with a stop token, at its limit, or when its watch says so."""
        samples = {row: Sample() for row in requests}
        inputs = {row: request.observation for row, request in requests.items()}
        while inputs:
            tokens, measures = draw(self._advance(inputs), self._sampling, self._banned)
            drawn, inputs = (
                zip(inputs, tokens.tolist(), measures.cpu().double().round(decimals=DECIMALS).tolist(), strict=True),
                {},
            )
            for row, token, measured in drawn:
                self._unread[row] = token
                sample, (_, max_tokens, watch) = samples[row], requests[row]
                sample.ids.append(token)
                sample.measures.append(measured)
                sample.aborted = bool(watch and watch(measured[:1]))
                if not sample.aborted and token not in self._policy.family.stop_ids and len(sample.ids) < max_tokens:
                    inputs[row] = Segment()
        return samples

    def _advance(self, inputs: Mapping[int, Segment]) -> Tensor:
        segments = [Segment([self._unread[row], *new.ids], new.pictures) for row, new in inputs.items()]
        attend = self._cache.append(list(inputs), [len(segment) for segment in segments])
        logits, ends = self._forward(segments, [self._next_position[row] for row in inputs], attend)
        for row, end in zip(inputs, ends, strict=True):
            self._next_position[row] = end
        return logits

    def _forward(self, segments: list[Segment], starts: list[int], attend: Attend) -> tuple[Tensor, Sequence[int]]:
        """The logits after each segment, and the position that follows it."""
        positions, ends = zip(*map(self._policy.family.positions, segments, starts), strict=True)
        packed = Segment()
        for segment in segments:
            packed.extend(segment)
        last = [end - 1 for end in accumulate(map(len, segments))]
        output = self._policy.forward(self._policy.model, packed, np.concatenate(positions, axis=-1), attend, last)
        return output.logits[0], ends
