"""Language models without a vision tower, and so without tools: Llama, Qwen2 and Qwen3."""

from typing import Any, NoReturn

from rtwi_train.core.errors import InputError
from rtwi_train.models.families.base import Call, Family, Message, Schema, system_messages


class Text(Family):
    name = "text-only"
    placeholders = vision_modules = ()
    markup = ("<think>", "</think>")
    system_prompt = "Think, then end with the answer alone inside \\boxed{}; if there are options, give the letter."

    def __init__(self, config: Any, processor: Any) -> None:
        self.end_of_turn = processor.eos_token
        super().__init__(config, processor)
        if not processor.chat_template or not self.follow_up("?").ids:
            raise InputError(f"{config.name_or_path} needs a chat template that ends each turn with {self.end_of_turn}")
        if getattr(config, "sliding_window", None):
            raise InputError(f"{config.name_or_path} has sliding-window attention, which is not supported")

    def read_calls(self, reply: str) -> list[Call]:
        return []

    def _render_prompt(self, system: str, schemas: list[Schema], user: Message) -> str:
        return self._render([*system_messages(system), user])

    def _render(self, messages: list[Message], **options: Any) -> str:
        plain = [{**each, "content": "".join(part["text"] for part in each["content"])} for each in messages]
        return super()._render(plain, **options)

    def _needs_vision(self, *_: Any, **__: Any) -> NoReturn:
        raise InputError("this model reads only text")

    picture = encode = write_zooms = _result_messages = _needs_vision
