"""The shared-prefix pass: each prompt once, followed by the suffixes that continue it."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from trl.kernels import chunked_logprob

from rtwi_train.backends import ranks
from rtwi_train.backends.shared_prefix.attention import Spans
from rtwi_train.models.policy import Policy, is_sharded
from rtwi_train.models.segment import Segment
from rtwi_train.rollout.episode import Episode

CPU_TILE_TOKENS = 128  # without Triton, trl's head makes a dozen copies of each tile of logits


class Continuation(Protocol):
    @property
    def prompt(self) -> Segment: ...

    @property
    def suffix(self) -> Segment: ...


Row = TypeVar("Row", bound=Continuation)


def split_by_tokens(episodes: Sequence[Row], budget: int) -> list[list[Row]]:
    """Packs of at most `budget` tokens. A group is split only if it exceeds the budget, and a trace never."""
    packs: list[list[Row]] = []
    room = 0
    for prompt, members in groupby(episodes, lambda episode: episode.prompt):
        group = list(members)
        if len(prompt) + sum(len(episode.suffix) for episode in group) > room:
            room = 0
        else:
            room -= len(prompt)
        for episode in group:
            if len(episode.suffix) > room:
                packs.append([])
                room = budget - len(prompt)
            packs[-1].append(episode)
            room -= len(episode.suffix)
    return packs


def pack(policy: Policy, rows: Sequence[Continuation]) -> tuple[Segment, np.ndarray, Spans, list[np.ndarray]]:
    """One sequence. Each suffix attends to its prompt and to itself, at the positions that it would have alone.

    Last come each row's places in it: of its prompt's last token, then of its suffix.
    """
    packed, positions, spans, places = Segment(), [], [], []

    def place(segment: Segment, start: int, context: np.ndarray) -> tuple[np.ndarray, int]:
        indices = np.arange(len(packed), len(packed) + len(segment))
        own_positions, end = policy.family.positions(segment, start)
        packed.extend(segment)
        positions.append(own_positions)
        spans.append((indices, np.concatenate([context, indices])))
        return indices, end

    for prompt, group in groupby(rows, lambda row: row.prompt):
        shared, end = place(prompt, 0, np.arange(0))
        places += [np.concatenate([shared[-1:], place(row.suffix, end, shared)[0]]) for row in group]
    return packed, np.concatenate(positions, axis=-1), Spans(spans, policy.device), places


def score(policy: Policy, model: nn.Module, episodes: Sequence[Episode]) -> tuple[Tensor, Any]:
    """Log-probabilities and entropies of the sampled tokens, episode after episode, from one forward pass.

    `model` needs trl's fused head, which computes logits in chunks.
    """
    packed, positions, spans, places = pack(policy, episodes)
    # A token is predicted from the one before it.
    read = [at for own, episode in zip(places, episodes, strict=True) for at in own[episode.sampled].tolist()]
    targets = torch.tensor([[token for episode in episodes for token in episode.trace.token_ids]], device=policy.device)
    if policy.device.type == "cpu":
        chunked_logprob.TOKEN_CHUNK_SIZE = CPU_TILE_TOKENS
    most = ranks.most if is_sharded(model) else int
    output = policy.forward(model, packed, positions, spans, read, most, shift_labels=targets, fused_lm_head=True)
    return output.log_probs[0], None if output.entropy is None else output.entropy[0]
