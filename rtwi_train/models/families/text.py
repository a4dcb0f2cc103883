"""Language models without a vision tower, and so without tools: Llama, Qwen2 and Qwen3."""

from typing import NoReturn

from rtwi_train.core.errors import InputError
from rtwi_train.models.families.base import Call, FastFamily, Message, Schema


class Text(FastFamily):
    name = "text-only"
    reads_images = False
    markup = ("<think>", "</think>")
    system_prompt = "Think, then end with the answer alone inside \\boxed{}; if there are options, give the letter."

    def read_calls(self, reply: str, schemas: list[Schema]) -> list[Call]:
        return []

    def _render_prompt(self, system: str, schemas: list[Schema], turns: list[Message]) -> str:
        return self._render_with_system(system, turns)

    def _render(self, messages: list[Message], **options: object) -> str:
        """These templates take a message's content as one string."""
        joined = [{**turn, "content": "".join(part["text"] for part in turn["content"])} for turn in messages]
        return super()._render(joined, **options)

    def _needs_vision(self, *_: object, **__: object) -> NoReturn:
        raise InputError("this model reads only text")

    picture = encode = _needs_vision
