"""What Qwen2.5-VL and Qwen3-VL share: the patch grid, three-axis positions, and calls as JSON between tags."""

import json
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
from PIL.Image import Image, Resampling
from torch import Tensor

from rtwi_train.models.families.base import Call, Family, fit_grid, read_json
from rtwi_train.models.segment import Picture, Segment

_CALL = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)


class Qwen(Family):
    end_of_turn = "<|im_end|>"
    placeholders = ("<|image_pad|>", "<|video_pad|>", "<|vision_pad|>", "<|vision_start|>", "<|vision_end|>")
    vision_modules = ("visual",)

    def __init__(self, config: Any, processor: Any) -> None:
        super().__init__(config, processor)
        self.stop_ids.add(self.tokens.special["<|endoftext|>"])
        self._unit: int = config.vision_config.patch_size * config.vision_config.spatial_merge_size
        self._image_id: int = config.image_token_id

    def picture(self, image: Image, min_pixels: int, max_pixels: int) -> Picture:
        columns, rows = fit_grid(image.size, self._unit, min_pixels, max_pixels)
        resized = image.resize((columns * self._unit, rows * self._unit), Resampling.BICUBIC)
        return Picture(resized, self.processor.image_token * (columns * rows))

    def encode(self, backbone: Any, pictures: list[Picture]) -> list[tuple[Tensor, ...]]:
        images = [picture.image for picture in pictures]
        inputs = self.processor.image_processor(images, do_resize=False, return_tensors="pt").to(backbone.device)
        output = backbone.get_image_features(**inputs, return_dict=True)
        return list(zip(output.pooler_output, *output.get("deepstack_features", ()), strict=True))

    def positions(self, segment: Segment, start: int) -> tuple[np.ndarray, int]:
        """Time, row and column. Text advances all three; an image takes up as many positions as its longer side."""
        positions, done = np.empty((3, len(segment)), dtype=np.int64), 0
        for picture in segment.pictures:
            first = segment.ids.index(self._image_id, done)
            positions[:, done:first] = start + np.arange(first - done)
            start += first - done
            rows, columns = picture.image.height // self._unit, picture.image.width // self._unit
            done = first + rows * columns
            positions[:, first:done] = start + np.indices((1, rows, columns)).reshape(3, -1)
            start += max(rows, columns)
        positions[:, done:] = start + np.arange(len(segment) - done)
        return positions, start + len(segment) - done

    def read_calls(self, reply: str) -> list[Call]:
        calls = []
        for match in _CALL.finditer(reply):
            call = written if isinstance(written := read_json(match[1]), dict) else {}
            calls.append(Call(call.get("name"), call.get("arguments", {}), match.span()))
        return calls


def tagged_zooms(arguments: Iterable[dict[str, Any]]) -> str:
    calls = (json.dumps({"name": "image_zoom_in_tool", "arguments": each}) for each in arguments)
    return "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in calls)
