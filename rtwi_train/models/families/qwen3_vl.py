"""Qwen3-VL, Instruct and Thinking."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from transformers.models.qwen3_vl.modeling_qwen3_vl import BaseModelOutputWithDeepstackFeatures

from rtwi_train.models.families.base import Message, Schema, message, system_messages
from rtwi_train.models.families.qwen import Qwen, tagged_zooms


class Qwen3VL(Qwen):
    name = "Qwen3-VL"
    markup = ("<tool_call>", "</tool_call>", "<think>", "</think>")

    def encoder_output(self, features: list[tuple[Tensor, ...]]) -> Any:
        merged, *deepstack = zip(*features, strict=True)
        return BaseModelOutputWithDeepstackFeatures(pooler_output=merged, deepstack_features=deepstack)

    @staticmethod
    def write_zooms(boxes: Sequence[Sequence[int]]) -> str:
        return tagged_zooms({"bbox_2d": list(box), "label": "detail", "img_idx": 0} for box in boxes)

    def write_reply(self, reply: str) -> str:
        return f"\n</think>\n\n{reply}" if self.thinking else reply

    def _render_prompt(self, system: str, schemas: list[Schema], user: Message) -> str:
        return self._render([*system_messages(system), user], tools=schemas or None)

    def _result_messages(self, results: list[Message]) -> list[Message]:
        return [message("tool", result) for result in results]
