"""What all traces of a run have in common, and how a question becomes a prompt."""

import re
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

from jinja2 import TemplateError
from PIL import Image

from rtwi_train.core.conversation import OPTIONS, QUESTION, as_described
from rtwi_train.core.errors import InputError
from rtwi_train.core.plugins import Function
from rtwi_train.core.question import IMAGE_MARKER, ZOOM_TOOL, Question
from rtwi_train.core.settings import CROP_WITHHELD, NO_TOOL, ZOOM_ADVICE, Settings, load_settings, overridden
from rtwi_train.data.images import question_image
from rtwi_train.models.families.base import Family, Message, Shape
from rtwi_train.models.segment import Picture, Segment
from rtwi_train.rollout.dialogue import Dialogue, dialogue_for
from rtwi_train.rollout.tools import Toolbox
from rtwi_train.rollout.zoom import View


@dataclass(frozen=True)
class Environment:
    family: Family
    settings: Settings
    toolbox: Toolbox
    dialogue: Dialogue = field(default_factory=Dialogue)
    control: str | None = None  # one of CONTROLS
    cache_tokens: int | None = None  # the engine's, if traces are to end where its cache does

    @classmethod
    def load(
        cls,
        family: Family,
        adapter: str | None,
        tools: Iterable[str | Function],
        overrides: Mapping[str, object],
        untrained: Mapping[str, object] | None = None,
    ) -> "Environment":
        """With the settings saved beside the adapter or the model, or else the `untrained` ones; then `overrides`."""
        toolbox = Toolbox(tools, family.boxes_in_pixels)
        if (toolbox.user_tools or toolbox.pool) and not family.reads_images:
            raise InputError(f"a {family.name} model makes no calls, so its tools would be ignored")
        if overrides.get("zoom") and not toolbox.has_zoom:
            raise InputError(f"zoom asks for the built-in {ZOOM_TOOL}, and one of the tools has that name")
        default = overridden(Settings(system_prompt=family.system_prompt), untrained or {})
        saved = load_settings(adapter, family.config.name_or_path, tool_names=[*toolbox.user_tools], default=default)
        settings = overridden(saved, overrides)
        family = family.with_thinking(settings.thinking)
        toolbox.has_zoom &= settings.zoom
        settings = replace(settings, zoom=toolbox.has_zoom)
        if overrides.get("zoom_schema") and not (settings.describe_tools and settings.zoom and family.reads_images):
            raise InputError("zoom_schema would be ignored: it needs describe_tools, the built-in zoom and images")
        if overrides.get("after_results") and not (toolbox.names and family.reads_images):
            raise InputError("after_results would be ignored: this model has no tool to call")
        if settings.after_results and family.reads_images:
            family.observation([family.blank_picture()], settings.after_results)  # raises if it cannot be shown
        return cls(family, settings, toolbox, dialogue_for(settings))

    @property
    def context_length(self) -> int:
        """The most tokens that a trace may have, with its prompt."""
        return min(self.family.context_length, self.cache_tokens or self.family.context_length)

    def open_image(self, question: Question, index: int = 0) -> "SourceImage | None":
        """One of the question's images; None if it has none."""
        return SourceImage(self, question_image(question, index)) if question.images else None

    def prompt(self, question: Question, opened: "Sequence[SourceImage | None]" = (), added: str = "") -> "Prompt":
        """`opened` holds the question's images, where they are open already. `added` ends the last message."""
        known = enumerate(opened or [None] * len(question.images))
        sources = [source or SourceImage(self, question_image(question, index)) for index, source in known]
        turns = _worded_turns(question, self.settings)
        turns[-1][1].extend([_text(added)] if added else [])
        turns.sort(key=lambda turn: turn[0] != "system")
        try:
            question.check_markers()
            if added == IMAGE_MARKER:
                raise ValueError(f"the tools' reset returned {IMAGE_MARKER}, which would place an image")
            shape = ((role, tuple(part and (part.before, part.after) for part in parts)) for role, parts in turns)
            template = self._template(tuple(shape))
        except (ValueError, TemplateError) as error:
            raise InputError(f"question {question.id!r}: {error}") from None
        overviews = (source.overview for source in sources)
        contents = [part.text if part else next(overviews) for _, parts in turns for part in parts]
        tokens = self.family.fill(template, contents)
        limit = f"the model reads {self.context_length:,}"
        if self.context_length < self.family.context_length:
            limit = f"the cache holds {self.context_length:,} tokens (cache_gb sets its size)"
            if len(tokens) < self.context_length < len(tokens) + self.settings.max_completion_length:
                warnings.warn(f"{limit}, so a longer trace ends as token_limit", stacklevel=1)
        if len(tokens) >= self.context_length:
            raise InputError(
                f"question {question.id!r}: its prompt has {len(tokens):,} tokens, and {limit}. "
                "Shorten it or lower max_pixels"
            )
        return Prompt(self, question, tokens, sources)

    def picture(self, image: Image.Image) -> Picture:
        """A tool's result at the size the model sees."""
        if self.control == CROP_WITHHELD:
            image = Image.new("RGB", image.size, "grey")
        return self.family.picture(image, self.settings.crop_min_pixels, self.settings.crop_max_pixels)

    def write_calls(self, calls: Sequence[tuple[str, Message]]) -> str:
        """From each call's name and arguments. Zooms keep to the schema that the prompt shows."""
        if schema := self.settings.zoom_schema:
            calls = [(name, as_described(given, schema) if name == ZOOM_TOOL else given) for name, given in calls]
        return self.family.write_calls(calls)

    def write_zooms(self, boxes: Sequence[Sequence[int]]) -> str:
        """Calls that zoom into the first image."""
        calls = [(ZOOM_TOOL, {"bbox_2d": list(box)}) for box in boxes]
        return self.write_calls(calls) if self.settings.zoom_schema else self.family.write_zooms(boxes)

    @cached_property
    def _template(self) -> Callable[[Shape], str]:
        return lru_cache(maxsize=256)(self._render)

    def _render(self, shape: Shape) -> str:
        system, describe = self.settings.system_prompt, self.settings.describe_tools
        if system == self.family.system_prompt and ZOOM_TOOL not in self.toolbox.names:
            system = system.replace(ZOOM_ADVICE, "")
        if describe and self.dialogue.instruction:
            system = f"{system} {self.dialogue.instruction}".lstrip()
        several = sum(parts.count(None) for _, parts in shape) > 1
        schemas = self.toolbox.described(self.settings.zoom_schema, several)
        return self.family.prompt_template(system, schemas if describe and self.control != NO_TOOL else [], shape)


class _Text(NamedTuple):
    before: str  # white space, and the settings' words, which may hold special tokens
    text: str  # from the data, so it can spell none
    after: str


def _text(piece: str) -> _Text | None:
    start, text = len(piece) - len(piece.lstrip()), piece.strip()
    return None if piece == IMAGE_MARKER else _Text(piece[:start], text, piece[start + len(text) :])


def _worded_turns(question: Question, settings: Settings) -> list[tuple[str, list[_Text | None]]]:
    """Roles and parts, with None for an image. The template opens at the last turn's first words."""
    opening, _, closing = settings.question_template.partition(QUESTION)
    if question.options:
        heading, _, ending = settings.options_template.partition(OPTIONS)
        question = replace(question, question=question.question + heading + question.option_lines, options=())
        closing = ending + closing
    turns = [(role, [*map(_text, filter(None, re.split(f"({IMAGE_MARKER})", text)))]) for role, text in question.turns]
    parts = turns[-1][1]
    for index, part in enumerate(parts):
        if part and part.text:
            parts[index], opening = part._replace(before=part.before + opening), ""
    if parts and (last := parts[-1]):
        parts[-1] = last._replace(after=last.after + opening + closing)
    elif opening or closing:
        parts.append(_Text(opening, "", closing))
    return turns


@dataclass(frozen=True)
class Prompt:
    """A question as the model reads it. All episodes of its group start from this."""

    environment: Environment
    question: Question
    tokens: Segment
    sources: "list[SourceImage]"
    _extended: dict[str, Segment] = field(default_factory=dict)

    def tokens_with(self, added: str) -> Segment:
        """With a text at the end of the last message. Episodes that add the same text share the result."""
        if added and added not in self._extended:
            self._extended.setdefault(added, self.environment.prompt(self.question, self.sources, added).tokens)
        return self._extended.get(added, self.tokens)


class SourceImage:
    """A question's image at full resolution, and the pictures made from it. Each is made once."""

    def __init__(self, environment: Environment, image: Image.Image) -> None:
        family, settings = environment.family, environment.settings
        self._environment, self.image = environment, image
        self.overview = family.picture(image, settings.min_pixels, settings.max_pixels)
        self.view = View.whole(image, self.overview.image.size) if family.boxes_in_pixels else View.whole(image)
        self._crops: dict[tuple[int, ...], Picture] = {}

    def picture(self, view: View) -> Picture:
        """A crop of it, at the size the model sees."""
        if view.box not in self._crops:
            self._crops[view.box] = self._environment.picture(view.image)
        return self._crops[view.box]
