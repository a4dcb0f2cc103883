"""Whether a trace looked at its question's gold boxes."""

from statistics import fmean

from rtwi_train.core.trace import Trace

HELD_FROM = 0.5  # of a gold box's area, within one crop


def share_held(trace: Trace) -> float:
    """The share of the gold boxes that some crop of the trace held. They are on the first image."""
    crops = [box for turn in trace.turns for image, *box in turn.crops if image == 0]
    return fmean(any(_holds(crop, gold) for crop in crops) for gold in trace.gold_boxes)


def _holds(crop: list[int], gold: list[float]) -> bool:
    width, height = (max(min(crop[axis + 2], gold[axis + 2]) - max(crop[axis], gold[axis]), 0) for axis in (0, 1))
    return width * height >= HELD_FROM * (gold[2] - gold[0]) * (gold[3] - gold[1])
