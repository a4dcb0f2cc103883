"""The update's packed sequence: the prompts' common opening once, then each prompt once and its suffixes."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from rtwi_train.backends.base import AnyContinuation, Continuation
from rtwi_train.backends.shared_prefix.spans import Span
from rtwi_train.models.families.base import FastFamily
from rtwi_train.models.segment import Segment


class Pack(NamedTuple):
    tokens: Segment
    positions: np.ndarray  # that each token would have in its row alone
    spans: list[Span]  # each part attends to itself and to the parts before it in its row
    places: list[np.ndarray]  # for each row: where its prompt's last token is, then each token of its suffix


def pack(family: FastFamily, rows: Sequence[Continuation]) -> Pack:
    """Neighbouring rows that hold the same prompt share it."""
    tokens, positions, spans, places = Segment(), [], [], []

    def append(segment: Segment, start: int, context: np.ndarray) -> tuple[np.ndarray, int]:
        indices = np.arange(len(tokens), len(tokens) + len(segment))
        segment_positions, end = family.positions(segment, start)
        tokens.extend(segment)
        positions.append(segment_positions)
        spans.append(Span(indices, np.concatenate([context, indices])))
        return indices, end

    opening, start = np.arange(0), 0
    if common := _common_opening(family, list(dict.fromkeys(row.prompt for row in rows))):
        opening, start = append(Segment(common), start, opening)
    for prompt, group in groupby(rows, lambda row: row.prompt):
        rest, end = append(Segment(prompt.ids[len(common) :], prompt.pictures), start, opening)
        shared = np.concatenate([opening, rest])
        places += [np.concatenate([shared[-1:], append(row.suffix, end, shared)[0]]) for row in group]
    return Pack(tokens, np.concatenate(positions, axis=-1), spans, places)


def _common_opening(family: FastFamily, prompts: list[Segment]) -> list[int]:
    """The text that several prompts start with, such as a system prompt. It stops before an image or a last token."""
    if len(prompts) < 2:
        return []
    image_token, common = family.tokens.special.get(family.image_token), []
    for first, *others in zip(*(prompt.ids[:-1] for prompt in prompts), strict=False):
        if first == image_token or any(token != first for token in others):
            break
        common.append(first)
    return common


def split_by_tokens(rows: Sequence[AnyContinuation], budget: int) -> list[list[AnyContinuation]]:
    """Packs of at most `budget` tokens. A group is split only if it exceeds the budget, and a row never."""
    packs: list[list[AnyContinuation]] = []
    room = 0
    for prompt, members in groupby(rows, lambda row: row.prompt):
        group = list(members)
        fits = len(prompt) + sum(len(row.suffix) for row in group) <= room
        room = room - len(prompt) if fits else 0
        for row in group:
            if len(row.suffix) > room:
                packs.append([])
                room = budget - len(prompt)
            packs[-1].append(row)
            room -= len(row.suffix)
    return packs
