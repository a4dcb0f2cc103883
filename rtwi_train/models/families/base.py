"""What a model family must say about itself, and the rendering that all families share."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from typing import Any, ClassVar, NamedTuple

import numpy as np
from PIL.Image import Image, new
from torch import Tensor, accelerator, nn
from transformers.modeling_outputs import BaseModelOutputWithPooling

from rtwi_train.core.batching import batches_within
from rtwi_train.core.errors import InputError
from rtwi_train.core.question import Question
from rtwi_train.core.settings import SYSTEM_PROMPT
from rtwi_train.models.segment import Picture, Segment
from rtwi_train.models.tokens import Tokens, slot

Message = dict[str, Any]
Schema = dict[str, Any]

PIXELS_AT_ONCE, CPU_PIXELS_AT_ONCE = 2048 * 2048, 512 * 1024


class Call(NamedTuple):
    """A tool call as the model wrote it. Parts that could not be read are None."""

    name: Any
    arguments: Any
    span: tuple[int, int]  # its characters in the reply


class Family(ABC):
    name: ClassVar[str]
    end_of_turn: str
    placeholders: ClassVar[tuple[str, ...]]  # never sampled
    markup: ClassVar[tuple[str, ...]] = ()  # special tokens that a reply may hold
    vision_modules: ClassVar[tuple[str, ...]]  # children of the backbone
    boxes_in_pixels: ClassVar[bool] = False  # of the overview as the model sees it; else from 0 to 1000
    system_prompt: ClassVar[str] = SYSTEM_PROMPT

    def __init__(self, config: Any, processor: Any) -> None:
        self.config, self.processor = config, processor
        tokenizer = processor.tokenizer if self.vision_modules else processor
        self.tokens = Tokens(tokenizer)
        self.end_of_turn_id = self.tokens.special[self.end_of_turn]
        self.stop_ids = {self.end_of_turn_id, tokenizer.eos_token_id} - {None}
        self.banned_ids = [self.tokens.special[token] for token in self.placeholders if token in self.tokens.special]
        self.image_token: str = processor.image_token if self.vision_modules else "<|image|>"
        self.context_length: int = config.get_text_config().max_position_embeddings
        self._observation_template = lru_cache(maxsize=64)(self._render_observation)

    @abstractmethod
    def picture(self, image: Image, min_pixels: int, max_pixels: int) -> Picture:
        """Resize an image for the model. Where the limits conflict, the maximum wins."""

    @abstractmethod
    def encode(self, backbone: nn.Module, pictures: list[Picture]) -> list[tuple[Tensor, ...]]:
        """Call the vision tower once, on one of `batches`."""

    @abstractmethod
    def read_calls(self, reply: str) -> list[Call]: ...

    @abstractmethod
    def write_zooms(self, boxes: Sequence[Sequence[int]]) -> str:
        """Calls that zoom into the first image."""

    @abstractmethod
    def _render_prompt(self, system: str, schemas: list[Schema], user: Message) -> str: ...

    @abstractmethod
    def _result_messages(self, results: list[Message]) -> list[Message]: ...

    @cached_property
    def thinking(self) -> bool:
        return self._render([message("user", text_part(""))]).rstrip().endswith("<think>")

    def positions(self, segment: Segment, start: int) -> tuple[np.ndarray, int]:
        """The segment's position ids, with tokens on the last axis, and the position that follows it."""
        return np.arange(start, start + len(segment)), start + len(segment)

    def check_questions(self, questions: Iterable[Question]) -> None:
        if unfit := next((each for each in questions if (each.image is None) == bool(self.vision_modules)), None):
            need = "needs an image" if self.vision_modules else "reads no image; leave it out with columns image=none"
            raise InputError(f"question {unfit.id!r}: a {self.name} model {need}")

    def blank_picture(self) -> Picture:
        return self.picture(new("RGB", (1, 1)), 1, 1)

    def batches(self, pictures: list[Picture]) -> list[list[Picture]]:
        """Pictures that can go through the vision tower together."""
        pixels = PIXELS_AT_ONCE if accelerator.is_available() else CPU_PIXELS_AT_ONCE
        return list(batches_within(pictures, lambda each: each.image.width * each.image.height, pixels))

    def encoder_output(self, features: list[tuple[Tensor, ...]]) -> Any:
        """Encoded pictures in the form that the backbone takes as `mm_encoder_outputs`."""
        return BaseModelOutputWithPooling(pooler_output=[own for (own,) in features])

    def write_answer(self, answer: str) -> str:
        return f"\\boxed{{{answer}}}"

    def write_reply(self, reply: str) -> str:
        """The text that the model would have to sample to give this reply."""
        return reply

    def read_reply(self, text: str) -> str:
        """A turn's text without its thinking: calls and answers count only here."""
        _, closed, reply = text.rpartition("</think>")
        return reply if closed or not self.thinking else ""

    def prompt_template(self, system: str, schemas: list[Schema]) -> str:
        images = [{"type": "image"}] if self.vision_modules else []
        template = self._render_prompt(system, schemas, message("user", *images, text_part(slot(0))))
        if template.count(self.image_token) != len(images) or template.count("\0") != 2:
            raise InputError(f"the system prompt and tool descriptions cannot hold {self.image_token} or NUL")
        return template

    def observation(self, results: Sequence[str | Picture]) -> Segment:
        """Everything between the end of a turn that made calls and the start of the next."""
        return self.fill(self._observation_template(tuple(isinstance(item, Picture) for item in results)), results)

    def follow_up(self, text: str) -> Segment:
        """The same, for a message from the user."""
        return self.fill(self._follow_up_template, [text])

    @cached_property
    def _follow_up_template(self) -> str:
        return self._between_turns([message("user", text_part(slot(0)))])

    def fill(self, template: str, contents: Sequence[str | Picture]) -> Segment:
        """Tokenise a template. Pictures fill its image tokens, and texts its slots, in order."""
        pictures = [item for item in contents if isinstance(item, Picture)]
        first, *rest = template.split(self.image_token)
        if len(rest) != len(pictures):
            raise InputError(f"this model's chat template shows {len(rest)} of {len(pictures)} images")
        expanded = first + "".join(picture.placeholder + after for picture, after in zip(pictures, rest, strict=True))
        return Segment(self.tokens.template(expanded, [item for item in contents if isinstance(item, str)]), pictures)

    def _render_observation(self, is_picture: tuple[bool, ...]) -> str:
        slots = map(slot, range(len(is_picture)))
        results = [{"type": "image"} if picture else text_part(next(slots)) for picture in is_picture]
        return self._between_turns(self._result_messages(results))

    def _between_turns(self, messages: list[Message]) -> str:
        history = [message("user", text_part("?")), message("assistant", text_part("\1"))]
        return self._render(history + messages).partition("\1" + self.end_of_turn)[2]

    def _render(self, messages: list[Message], **options: Any) -> str:
        return self.processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **options)


def message(role: str, *parts: Message) -> Message:
    return {"role": role, "content": list(parts)}


def text_part(text: str) -> Message:
    return {"type": "text", "text": text}


def system_messages(system: str) -> list[Message]:
    return [message("system", text_part(system))] if system else []


def read_json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def fit_grid(size: tuple[int, int], unit: int, min_pixels: int, max_pixels: int) -> tuple[int, int]:
    """Columns and rows of `unit`-pixel cells: as near the image's size and shape as the limits allow."""
    cells = np.array(size) / unit
    grid, most = np.maximum(cells.round(), 1), max(max_pixels // unit**2, 1)
    if grid.prod() * unit**2 < min_pixels:
        grid = np.ceil(cells * np.sqrt(min_pixels / unit**2 / cells.prod()) - 1e-9)
    if grid.prod() > most:
        grid = np.floor(cells * np.sqrt(most / cells.prod()) + 1e-9).clip(1, most)
    return int(grid[0]), int(grid[1])
