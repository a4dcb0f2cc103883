"""The zoom tool."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from PIL.Image import Image

SCALE = 1000  # boxes in calls run from 0 to this, across the image that they name
MIN_CROP_SIDE = 32  # in pixels of the source


@dataclass(frozen=True, eq=False)
class View:
    """An image of the conversation, as a box on its full-resolution source."""

    source: Image
    box: tuple[int, int, int, int]

    @classmethod
    def whole(cls, source: Image) -> "View":
        return cls(source, (0, 0, *source.size))

    @property
    def image(self) -> Image:
        return self.source.crop(self.box)


def image_zoom_in_tool(images: list[View], bbox_2d: list[float], label: str = "", img_idx: int = 0) -> View:
    """Show part of an image at full resolution.

    Args:
        bbox_2d: The part, as [x1, y1, x2, y2] from the top left corner, each from 0 to 1000.
        label: What the part shows.
        img_idx: Which image to zoom into. 0 is the first, and each crop takes the next number.
    """
    if type(img_idx) not in (int, float) or img_idx not in range(len(images)):
        raise ValueError(f"img_idx must be from 0 to {len(images) - 1}")
    if not isinstance(bbox_2d, list) or len(bbox_2d) != 4 or not all(type(n) in (int, float) for n in bbox_2d):
        raise ValueError("bbox_2d must be four numbers")
    x1, y1, x2, y2 = (min(max(n, 0), SCALE) for n in bbox_2d)
    if not (x1 < x2 and y1 < y2):
        raise ValueError(f"bbox_2d needs x1 < x2 and y1 < y2, from 0 to {SCALE}")
    view = images[int(img_idx)]
    left, right = _to_pixels(x1, x2, *view.box[0::2], view.source.width)
    top, bottom = _to_pixels(y1, y2, *view.box[1::2], view.source.height)
    return View(view.source, (left, top, right, bottom))


def box_for_call(box: Sequence[float], size: tuple[int, int]) -> list[int]:
    """The call's box that covers a box in pixels."""
    x1, y1, x2, y2 = (min(max(round(n * SCALE / side, 6), 0), SCALE) for n, side in zip(box, size * 2, strict=True))
    return [math.floor(x1), math.floor(y1), math.ceil(x2), math.ceil(y2)]


def _to_pixels(low: float, high: float, start: int, end: int, limit: int) -> tuple[int, int]:
    first, last = (start + round(n * (end - start) / SCALE) for n in (low, high))
    length = min(max(last - first, MIN_CROP_SIDE), limit)
    first = min(max((first + last - length) // 2, 0), limit - length)
    return first, first + length
