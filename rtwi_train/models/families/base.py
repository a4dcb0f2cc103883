"""How a model is talked to: its prompts, calls and images, as tokens."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from copy import copy
from functools import cached_property, lru_cache
from itertools import chain, count
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias

import numpy as np
from PIL.Image import Image, new
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedTokenizerBase, ProcessorMixin
from transformers.modeling_outputs import BaseModelOutputWithPooling

from rtwi_train.core.conversation import Schema as Schema
from rtwi_train.core.errors import InputError
from rtwi_train.core.question import ZOOM_TOOL as ZOOM_TOOL
from rtwi_train.core.question import Question
from rtwi_train.core.settings import SYSTEM_PROMPT, Settings
from rtwi_train.models.segment import Picture, Segment
from rtwi_train.models.tokens import Tokens, slot

Processor: TypeAlias = ProcessorMixin | PreTrainedTokenizerBase
Message = dict[str, Any]  # of a chat template, or a part of its content
# Of a prompt: each turn's role and parts. A part is None for an image. For a text, it is what comes before and after:
# the settings' wording, which may hold special tokens, and white space, which a chat template may trim.
Shape = tuple[tuple[str, tuple[tuple[str, str] | None, ...]], ...]

IMAGE_PART = {"type": "image"}
REPLY = "\1"  # stands for what the model wrote, while a template is rendered

_LINE_CALL = re.compile(r'^ *(\w+) (\{["}].*)$', re.MULTILINE)
_LINE_HELP = "To call a tool, write a line with its name, a space, and its arguments as a JSON object. The tools:"


class Call(NamedTuple):
    """A tool call as the model wrote it. Parts that could not be read are None."""

    name: object
    arguments: object
    span: tuple[int, int]  # its characters in the reply


class Family(ABC):
    """Renders a conversation with the model's chat template.

    Unless a subclass has a syntax of its own, a call is one line: the tool's name, then its arguments as JSON.
    """

    name: str
    placeholders: Iterable[str] = ()  # tokens that belong to images, and are never sampled
    markup: Iterable[str] = ()  # special tokens that a reply may hold
    reads_images: ClassVar[bool] = True
    boxes_in_pixels: ClassVar[bool] = False  # of the overview as the model sees it; else from 0 to 1000
    system_prompt: ClassVar[str] = SYSTEM_PROMPT
    after_results: ClassVar[str] = ""  # where the setting of this name is not given

    def __init__(self, config: PreTrainedConfig, processor: Processor) -> None:
        self.config, self.processor = config, processor
        self.tokenizer = processor.tokenizer if self.reads_images else processor
        self.tokens = Tokens(self.tokenizer.backend_tokenizer)
        self.image_token: str = processor.image_token if self.reads_images else "<|image|>"
        self.context_length: int = config.get_text_config().max_position_embeddings
        self._read_template()
        # A turn ends with the template's closing token, or when the model runs on into the next turn's opening one.
        borders = self.tokens.special_in(self._follow_up_template.partition(slot(0))[0])
        self.end_of_turn: str = borders[0] if borders else self.tokenizer.eos_token
        self.end_of_turn_id = self.end_of_call_id = self.tokens.special[self.end_of_turn]
        self.stop_ids = self._ids([*borders[:2], self.tokenizer.eos_token, self.tokenizer.bos_token])

    def with_thinking(self, thinking: bool | None) -> Self:
        """The same family, with its chat template told whether to think. None leaves that to the template."""
        if thinking is not None and "enable_thinking" in self.processor.chat_template:
            switched = copy(self)
            switched._read_template(enable_thinking=thinking)
            return switched
        if thinking not in (None, self.thinking):
            raise InputError(f"thinking cannot be turned {'on' if thinking else 'off'} in this model's chat template")
        return self

    @abstractmethod
    def picture(self, image: Image, min_pixels: int, max_pixels: int) -> Picture:
        """Resize an image for the model. Where the limits conflict, the maximum wins."""

    @cached_property
    def banned_ids(self) -> list[int]:
        return sorted(self._ids(self.placeholders))

    def blank_picture(self) -> Picture:
        return self.picture(new("RGB", (1, 1)), 1, 1)

    def check_questions(self, questions: Iterable[Question]) -> None:
        """Rows without an image may be mixed in, but a vision model that never gets one is a mistake."""
        questions = list(questions)
        with_image = next((question for question in questions if question.image is not None), None)
        if questions and bool(with_image) != self.reads_images:
            need = "needs an image" if self.reads_images else "reads no image; leave it out with columns image=none"
            raise InputError(f"question {(with_image or questions[0]).id!r}: a {self.name} model {need}")

    def check_plain_pass(self, settings: Settings) -> None:  # noqa: B027
        """Raise if the model's own forward pass cannot take the pictures that these settings give."""

    def process(self, images: Sequence[Image], **options: object) -> dict[str, Tensor]:
        """The processor's output for these images, each in a row of its own that holds nothing else."""
        texts, nested = [self.image_token] * len(images), [[image] for image in images]
        options = {"add_special_tokens": False, "padding": True, "return_tensors": "pt", **options}
        return dict(self.processor(text=texts, images=nested, **options))

    # What the model writes.

    def read_reply(self, text: str) -> str:
        """A turn's text without its thinking: calls and answers count only here."""
        _, closed, reply = text.rpartition("</think>")
        return reply if closed or not self.thinking else ""

    def read_calls(self, reply: str, schemas: list[Schema]) -> list[Call]:
        return [Call(match[1], read_json(match[2]), match.span()) for match in _LINE_CALL.finditer(reply)]

    def write_zooms(self, boxes: Sequence[Sequence[int]]) -> str:
        """Calls that zoom into the first image."""
        return self.write_calls([(ZOOM_TOOL, {"bbox_2d": list(box)}) for box in boxes])

    def write_calls(self, calls: Sequence[tuple[str, Message]]) -> str:
        """From each call's name and arguments."""
        return "\n".join(f"{name} {json.dumps(arguments, ensure_ascii=False)}" for name, arguments in calls)

    def write_answer(self, answer: str) -> str:
        return f"\\boxed{{{answer}}}"

    def write_reply(self, reply: str, reasoning: str = "") -> str:
        """The text that the model would have to sample to give this reply."""
        if self.thinking:
            return f"{reasoning}\n</think>\n\n{reply}"
        return f"<think>{reasoning}</think>\n{reply}" if reasoning else reply

    # What the model reads.

    def prompt_template(self, system: str, schemas: list[Schema], shape: Shape | None = None) -> str:
        """The first turn's prompt, with an image token for each picture and a slot for each text of `shape`.

        By default that is one image, if the model reads any, and a question. A system turn goes before `system`.
        """
        shape = shape or (("user", (None, ("", "")) if self.reads_images else (("", ""),)),)
        slots, messages, systems = map(slot, count()), [], []
        for role, parts in shape:
            content = [text_part(next(slots).join(edges)) if edges else IMAGE_PART for edges in parts]
            if role == "system":
                systems += [part["text"] for part in content]
            else:
                messages.append(message(role, *content))
        template = self._render_prompt("\n\n".join(filter(None, [*systems, system])), schemas, messages)
        is_image = [edges is None for _, parts in shape for edges in parts]
        if template.count(self.image_token) > sum(is_image) or template.count("\0") > 2 * is_image.count(False):
            raise InputError(
                f"the system prompt, templates and tool descriptions cannot hold {self.image_token} or NUL"
            )
        if template.count(self.image_token) + template.count("\0") // 2 < len(is_image):
            raise InputError("this model's chat template leaves out a part of the prompt")
        return template

    def observation(self, results: Sequence[str | Picture], after: str | None = None) -> Segment:
        """What follows a reply that made calls, from its closing token to the start of the next reply.

        `after` ends the last result, and may hold special tokens.
        """
        is_picture = tuple(isinstance(item, Picture) for item in results)
        template = self._observation_template(is_picture, self.after_results if after is None else after)
        return self.fill(template, results)

    def follow_up(self, text: str) -> Segment:
        """The same, for a message from the user."""
        return self.fill(self._follow_up_template, [text])

    def fill(self, template: str, contents: Sequence[str | Picture]) -> Segment:
        """Tokenise a template. Pictures fill its image tokens, and texts its slots, in order."""
        pictures = [item for item in contents if isinstance(item, Picture)]
        first, *rest = template.split(self.image_token)
        if len(rest) != len(pictures):
            raise InputError(f"this model's chat template shows {len(rest)} of {len(pictures)} images")
        expanded = first + "".join(picture.placeholder + after for picture, after in zip(pictures, rest, strict=True))
        return Segment(self.tokens.template(expanded, [item for item in contents if isinstance(item, str)]), pictures)

    def _read_template(self, **options: object) -> None:
        """`options` go to every rendering from now on."""
        self._template_options = options
        self._observation_template = lru_cache(maxsize=64)(self._render_observation)
        self._follow_up_template = self._after_reply([message("user", text_part(slot(0)))])
        if not self._follow_up_template:
            raise InputError("its chat template does not show earlier turns")
        self.thinking = self._render([message("user", text_part(""))]).rstrip().endswith("<think>")

    def _render_prompt(self, system: str, schemas: list[Schema], turns: list[Message]) -> str:
        if schemas:
            system = "\n".join([system, _LINE_HELP, *(json.dumps(schema["function"]) for schema in schemas)]).lstrip()
        return self._render_with_system(system, turns)

    def _render_with_system(self, system: str, turns: list[Message], **options: object) -> str:
        return self._render([message("system", text_part(system)), *turns] if system else turns, **options)

    def _render_results(self, results: list[list[Message]]) -> str:
        """From the parts of each result."""
        return self._after_reply([message("user", *chain(*results))])

    def _render_observation(self, is_picture: tuple[bool, ...], after: str) -> str:
        slots = map(slot, range(len(is_picture)))
        results = [[IMAGE_PART if picture else text_part(next(slots))] for picture in is_picture]
        if after:
            results[-1].append(text_part(after))
        if after.strip() not in (template := self._render_results(results)):
            raise InputError("this model's chat template leaves out after_results")
        return template

    def _after_reply(self, messages: list[Message]) -> str:
        history = [message("user", text_part("?")), message("assistant", text_part(REPLY))]
        return self._render(history + messages).partition(REPLY)[2]

    def _render(self, messages: list[Message], **options: object) -> str:
        options |= self._template_options
        return self.processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **options)

    def _ids(self, tokens: Iterable[str | None]) -> set[int]:
        return {self.tokens.special[token] for token in tokens if token in self.tokens.special}


class FastFamily(Family):
    """A family whose images and positions we can work out ourselves, as the shared-prefix back end needs."""

    @abstractmethod
    def encode(self, backbone: nn.Module, pictures: list[Picture]) -> list[tuple[Tensor, ...]]:
        """Call the vision tower once. Each picture gets one or more tensors of shape [its tokens, hidden size]."""

    def batch_key(self, picture: Picture) -> int:
        """Only pictures with the same key can go through the vision tower together."""
        return 0

    def encoder_output(self, features: list[tuple[Tensor, ...]]) -> BaseModelOutputWithPooling:
        """Encoded pictures in the form that the backbone takes as `mm_encoder_outputs`."""
        return BaseModelOutputWithPooling(pooler_output=[tokens for (tokens,) in features])

    def positions(self, segment: Segment, start: int) -> tuple[np.ndarray, int]:
        """The segment's position ids, of shape [tokens] or [axes, tokens], and the position that follows it."""
        return np.arange(start, start + len(segment)), start + len(segment)


def message(role: str, *parts: Message) -> Message:
    return {"role": role, "content": list(parts)}


def text_part(text: str) -> Message:
    return {"type": "text", "text": text}


def read_json(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def fit_grid(size: tuple[int, int], unit: int, min_pixels: int, max_pixels: int) -> tuple[int, int]:
    """Columns and rows of `unit`-pixel cells: as near the image's size and shape as the limits allow."""
    cells = np.array(size) / unit
    grid, max_cells = np.maximum(cells.round(), 1), max(max_pixels // unit**2, 1)
    if grid.prod() * unit**2 < min_pixels:
        grid = np.ceil(cells * np.sqrt(min_pixels / unit**2 / cells.prod()) - 1e-9)
    if grid.prod() > max_cells:
        grid = np.floor(cells * np.sqrt(max_cells / cells.prod()) + 1e-9).clip(1, max_cells)
    return int(grid[0]), int(grid[1])
