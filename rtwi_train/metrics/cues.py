"""Measures of where traces looked: the RTWI paper's Eqs. 13 to 15 and its Table 5."""

import math
from collections.abc import Sequence

import numpy as np

from rtwi_train.core.trace import Trace


def overlaps(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Intersection over union, for every pair of boxes."""
    sides = np.minimum(first[:, None, 2:], second[:, 2:]) - np.maximum(first[:, None, :2], second[:, :2])
    shared = sides.clip(0).prod(-1)
    areas = [(boxes[:, 2:] - boxes[:, :2]).prod(-1) for boxes in (first, second)]
    return shared / (areas[0][:, None] + areas[1] - shared)


def cue_measures(traces: Sequence[Trace]) -> tuple[float, float]:
    """mIoU with the gold boxes, and consistency between traces. Traces without a crop are left out."""
    owned = [(index, *crop) for index, trace in enumerate(traces) for turn in trace.turns for crop in turn.crops]
    if not owned:
        return math.nan, math.nan
    table = np.array(owned)
    owners, images, boxes = table[:, 0].astype(int), table[:, 1], table[:, 2:]
    miou = consistency = math.nan
    if gold := traces[0].gold_boxes:
        best = overlaps(boxes, np.array(gold)).max(1) * (images == 0)  # gold boxes are on the first image
        miou = float(np.average(best, weights=1 / np.bincount(owners)[owners]))
    if (others := owners[:, None] != owners).any():
        consistency = float((overlaps(boxes, boxes) * (images[:, None] == images))[others].mean())
    return miou, consistency


def call_entropy_share(trace: Trace, k: int) -> float:
    """How many of the mining stage's k largest entropies lie inside tool calls, as a share."""
    turns = trace.turns[:-1]
    if not turns or sum(len(turn.token_lengths) for turn in turns) != trace.turn_boundaries[-1][0]:
        return math.nan
    inside = []
    for turn in turns:
        ends = np.cumsum(turn.token_lengths)
        starts, spans = ends - turn.token_lengths, np.array(turn.call_spans).reshape(-1, 2)
        inside.append(((ends[:, None] > spans[:, 0]) & (starts[:, None] < spans[:, 1])).any(1))
    largest = np.argsort(trace.entropy[: trace.turn_boundaries[-1][0]])[-k:]
    return float(np.concatenate(inside)[largest].mean())
