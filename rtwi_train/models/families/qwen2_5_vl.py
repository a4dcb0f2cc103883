"""Qwen2.5-VL, in DeepEyes' dialect: boxes in pixels of the overview, and the answer between tags."""

import json
from collections.abc import Sequence

from rtwi_train.models.families.base import Message, Schema, message, system_messages, text_part
from rtwi_train.models.families.qwen import Qwen, tagged_zooms

_FORMAT = "Reason inside <think></think>. Then either call a tool, or put the answer alone inside <answer></answer>."
_CALL_HELP = 'Write a call as <tool_call>\n{"name": NAME, "arguments": {...}}\n</tool_call>'


class Qwen25VL(Qwen):
    name = "Qwen2.5-VL"
    markup = ("<tool_call>", "</tool_call>")
    boxes_in_pixels = True
    system_prompt = (
        "Answer the question about the image. When a detail is too small to see, zoom in on it first. "
        f"{_FORMAT} If there are options, give the letter."
    )

    @staticmethod
    def write_zooms(boxes: Sequence[Sequence[int]]) -> str:
        return tagged_zooms({"bbox_2d": list(box), "label": "detail"} for box in boxes)

    def write_answer(self, answer: str) -> str:
        return f"<answer>{answer}</answer>"

    def _render_prompt(self, system: str, schemas: list[Schema], user: Message) -> str:
        if schemas:  # the chat template ignores its `tools`
            system = "\n".join([system, "<tools>", *map(json.dumps, schemas), "</tools>", _CALL_HELP]).lstrip()
        return self._render([*system_messages(system), user])

    def _result_messages(self, results: list[Message]) -> list[Message]:
        return [message("user", text_part("<tool_response>"), *results, text_part(f"{_FORMAT}</tool_response>"))]
