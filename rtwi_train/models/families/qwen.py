"""Qwen3-VL and Qwen2.5-VL. They share the patch grid, three-axis positions, and calls as JSON between tags."""

import json
import re
from collections.abc import Iterable, Sequence

import numpy as np
from PIL.Image import Image, Resampling
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.models.qwen3_vl.modeling_qwen3_vl import BaseModelOutputWithDeepstackFeatures

from rtwi_train.models.families.base import (
    ZOOM_TOOL,
    Call,
    FastFamily,
    Message,
    Processor,
    Schema,
    fit_grid,
    message,
    read_json,
    text_part,
)
from rtwi_train.models.segment import Picture, Segment

CALL = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)
_FORMAT = "Reason inside <think></think>. Then either call a tool, or put the answer alone inside <answer></answer>."
_CALL_HELP = 'Write a call as <tool_call>\n{"name": NAME, "arguments": {...}}\n</tool_call>'


class Qwen(FastFamily):
    placeholders = ("<|image_pad|>", "<|video_pad|>", "<|vision_pad|>", "<|vision_start|>", "<|vision_end|>")

    def __init__(self, config: PreTrainedConfig, processor: Processor) -> None:
        super().__init__(config, processor)
        self.stop_ids |= self._ids(["<|endoftext|>"])
        self._token_side: int = config.vision_config.patch_size * config.vision_config.spatial_merge_size  # in pixels

    def picture(self, image: Image, min_pixels: int, max_pixels: int) -> Picture:
        columns, rows = fit_grid(image.size, self._token_side, min_pixels, max_pixels)
        resized = image.resize((columns * self._token_side, rows * self._token_side), Resampling.BICUBIC)
        return Picture(resized, self.image_token * (columns * rows))

    def process(self, images: Sequence[Image], **options: object) -> dict[str, Tensor]:
        return super().process(images, do_resize=False)

    def encode(self, backbone: PreTrainedModel, pictures: list[Picture]) -> list[tuple[Tensor, ...]]:
        images = [picture.image for picture in pictures]
        inputs = self.processor.image_processor(images, do_resize=False, return_tensors="pt").to(backbone.device)
        output = backbone.get_image_features(**inputs, return_dict=True)
        return list(zip(output.pooler_output, *output.get("deepstack_features", ()), strict=True))

    def positions(self, segment: Segment, start: int) -> tuple[np.ndarray, int]:
        """Time, row and column. Text advances all three; an image takes up as many positions as its longer side."""
        positions, done = np.empty((3, len(segment)), dtype=np.int64), 0
        for picture in segment.pictures:
            first = segment.ids.index(self.config.image_token_id, done)
            positions[:, done:first] = start + np.arange(first - done)
            start += first - done
            rows, columns = picture.image.height // self._token_side, picture.image.width // self._token_side
            done = first + rows * columns
            positions[:, first:done] = start + np.indices((1, rows, columns)).reshape(3, -1)
            start += max(rows, columns)
        positions[:, done:] = start + np.arange(len(segment) - done)
        return positions, start + len(segment) - done

    def read_calls(self, reply: str, schemas: list[Schema]) -> list[Call]:
        calls = []
        for match in CALL.finditer(reply):
            call = written if isinstance(written := read_json(match[1]), dict) else {}
            calls.append(Call(call.get("name"), call.get("arguments", {}), match.span()))
        return calls

    def write_calls(self, calls: Sequence[tuple[str, Message]]) -> str:
        return _tagged(calls)


class Qwen3VL(Qwen):
    """Instruct and Thinking."""

    name = "Qwen3-VL"
    markup = ("<tool_call>", "</tool_call>", "<think>", "</think>")

    def encoder_output(self, features: list[tuple[Tensor, ...]]) -> BaseModelOutputWithDeepstackFeatures:
        merged, *deepstack = zip(*features, strict=True)
        return BaseModelOutputWithDeepstackFeatures(pooler_output=merged, deepstack_features=deepstack)

    @staticmethod
    def write_zooms(boxes: Sequence[Sequence[int]]) -> str:
        return _tagged((ZOOM_TOOL, {"bbox_2d": list(box), "label": "detail", "img_idx": 0}) for box in boxes)

    def _render_prompt(self, system: str, schemas: list[Schema], turns: list[Message]) -> str:
        return self._render_with_system(system, turns, tools=schemas or None)

    def _render_results(self, results: list[list[Message]]) -> str:
        return self._after_reply([message("tool", *result) for result in results])


class Qwen25VL(Qwen):
    """In DeepEyes' dialect: boxes in pixels of the overview, and the answer between tags."""

    name = "Qwen2.5-VL"
    markup = ("<tool_call>", "</tool_call>")
    boxes_in_pixels = True
    system_prompt = (
        "Answer the question about the image. When a detail is too small to see, zoom in on it first. "
        f"{_FORMAT} If there are options, give the letter."
    )
    after_results = _FORMAT

    def write_zooms(self, boxes: Sequence[Sequence[int]]) -> str:
        return _tagged((ZOOM_TOOL, {"bbox_2d": list(box), "label": "detail"}) for box in boxes)

    def write_answer(self, answer: str) -> str:
        return f"<answer>{answer}</answer>"

    def _render_prompt(self, system: str, schemas: list[Schema], turns: list[Message]) -> str:
        if schemas:  # the chat template ignores its `tools`
            system = "\n".join([system, "<tools>", *map(json.dumps, schemas), "</tools>", _CALL_HELP]).lstrip()
        return self._render_with_system(system, turns)

    def _render_results(self, results: list[list[Message]]) -> str:
        return super()._render_results([[text_part("<tool_response>")], *results, [text_part("</tool_response>")]])


def _tagged(calls: Iterable[tuple[str, Message]]) -> str:
    written = (json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False) for name, arguments in calls)
    return "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in written)
