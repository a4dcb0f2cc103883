"""Qwen3.5, and the later models of its architecture. Images and positions are Qwen3-VL's, and calls are XML."""

import json
from collections.abc import Sequence
from functools import partial

from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPooling
from trl.chat_template_utils import qwen3_5_template

from rtwi_train.models.families.base import ZOOM_TOOL, Call, FastFamily, Message, Schema
from rtwi_train.models.families.qwen import CALL, Qwen3VL


class Qwen35(Qwen3VL):
    name = "Qwen3.5"

    def encoder_output(self, features: list[tuple[Tensor, ...]]) -> BaseModelOutputWithPooling:
        """It has no DeepStack."""
        return FastFamily.encoder_output(self, features)

    def read_calls(self, reply: str, schemas: list[Schema]) -> list[Call]:
        """XML has no types, so a value gets the one that its tool's schema names."""
        parse, calls = partial(self.tokenizer.parse_response, schema=qwen3_5_template, prefix="", tools=schemas), []
        for match in CALL.finditer(reply):
            try:
                [call] = parse(match[0])["tool_calls"]
                calls.append(Call(call["function"]["name"], call["function"]["arguments"], match.span()))
            except (ValueError, TypeError, LookupError, RecursionError):
                calls.append(Call(None, None, match.span()))
        return calls

    @staticmethod
    def write_zooms(boxes: Sequence[Sequence[int]]) -> str:
        return "\n".join(_xml(ZOOM_TOOL, {"bbox_2d": list(box), "label": "detail", "img_idx": 0}) for box in boxes)

    def write_calls(self, calls: Sequence[tuple[str, Message]]) -> str:
        return "\n".join(_xml(name, arguments) for name, arguments in calls)

    def write_reply(self, reply: str, reasoning: str = "") -> str:
        """With thinking off, the prompt has closed the thinking already, so any reasoning opens the reply."""
        text, opening, calls = reply.partition("<tool_call>")
        paragraphs = ["" if self.thinking else reasoning, text.strip(), opening + calls]
        return super().write_reply("\n\n".join(filter(None, paragraphs)), reasoning if self.thinking else "")


def _xml(name: str, arguments: Message) -> str:
    lines = ["<tool_call>", f"<function={name}>"]
    for key, value in arguments.items():
        written = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        lines += [f"<parameter={key}>", written, "</parameter>"]
    return "\n".join([*lines, "</function>", "</tool_call>"])
