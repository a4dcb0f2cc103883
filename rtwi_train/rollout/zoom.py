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
    extent: tuple[int, int] = (SCALE, SCALE)  # a call's x and y run from 0 to these

    @classmethod
    def whole(cls, source: Image, extent: tuple[int, int] = (SCALE, SCALE)) -> "View":
        return cls(source, (0, 0, *source.size), extent)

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
    if not images:
        raise ValueError("there is no image to zoom into")
    if type(img_idx) not in (int, float) or img_idx not in range(len(images)):
        raise ValueError(f"img_idx must be from 0 to {len(images) - 1}")
    return _zoom(images[int(img_idx)], bbox_2d)


def zoom_by_pixels(images: list[View], bbox_2d: list[float], label: str = "", img_idx: int = 0) -> View:
    """Show part of an image at full resolution.

    Args:
        bbox_2d: The part, as [x1, y1, x2, y2] in pixels from the top left corner.
        label: What the part shows.
        img_idx: Which image to zoom into. 0 is the first, and each crop takes the next number.
    """
    return image_zoom_in_tool(images, bbox_2d, label, img_idx)


def zoom_first_by_pixels(images: list[View], bbox_2d: list[float], label: str = "") -> View:
    """Show part of the first image at full resolution.

    Args:
        bbox_2d: The part, as [x1, y1, x2, y2] in pixels from the top left corner.
        label: What the part shows.
    """
    return zoom_by_pixels(images, bbox_2d, label)


def box_for_call(box: Sequence[float], size: tuple[int, int], extent: tuple[int, int] = (SCALE, SCALE)) -> list[int]:
    """The call's box that covers a box in pixels."""
    scaled = zip(box, size * 2, extent * 2, strict=True)
    x1, y1, x2, y2 = (min(max(round(n * most / side, 6), 0), most) for n, side, most in scaled)
    return [math.floor(x1), math.floor(y1), math.ceil(x2), math.ceil(y2)]


def _zoom(view: View, box: list[float]) -> View:
    if not isinstance(box, list) or len(box) != 4 or not all(type(n) in (int, float) for n in box):
        raise ValueError("bbox_2d must be four numbers")
    x1, y1, x2, y2 = (min(max(n, 0), most) for n, most in zip(box, view.extent * 2, strict=True))
    if not (x1 < x2 and y1 < y2):
        limits = " and ".join(map(str, dict.fromkeys(view.extent)))
        raise ValueError(f"bbox_2d needs x1 < x2 and y1 < y2, from 0 to {limits}")
    left, right = _to_pixels((x1, x2), view.extent[0], *view.box[0::2], view.source.width)
    top, bottom = _to_pixels((y1, y2), view.extent[1], *view.box[1::2], view.source.height)
    return View(view.source, (left, top, right, bottom))


def _to_pixels(ends: tuple[float, float], extent: int, start: int, end: int, limit: int) -> tuple[int, int]:
    first, last = (start + round(n * (end - start) / extent) for n in ends)
    length = min(max(last - first, MIN_CROP_SIDE), limit)
    first = min(max((first + last - length) // 2, 0), limit - length)
    return first, first + length
