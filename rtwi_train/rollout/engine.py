"""The transformers engine: samples turns for a batch of groups, keeping every trace's cache between turns."""

from collections.abc import Mapping, Sequence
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


class Request(NamedTuple):
    """Read an observation, then sample a turn."""

    observation: Segment
    max_tokens: int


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
        """A turn for each requested row. It ends with a stop token, or at the request's limit."""
        samples = {row: Sample() for row in requests}
        inputs = {row: request.observation for row, request in requests.items()}
        while inputs:
            tokens, measures = draw(self._advance(inputs), self._sampling, self._banned)
            drawn, inputs = zip(inputs, tokens.tolist(), measures.tolist(), strict=True), {}
            for row, token, measured in drawn:
                self._unread[row] = token
                samples[row].ids.append(token)
                samples[row].measures.append(measured)
                if token not in self._policy.family.stop_ids and len(samples[row].ids) < requests[row].max_tokens:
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
