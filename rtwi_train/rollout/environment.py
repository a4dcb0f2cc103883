"""What all traces of a run have in common, and how a question becomes a prompt."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache

from jinja2 import TemplateError
from PIL import Image

from rtwi_train.core.errors import InputError
from rtwi_train.core.plugins import Function
from rtwi_train.core.question import IMAGE_MARKER, ZOOM_TOOL, Question
from rtwi_train.core.settings import CROP_WITHHELD, NO_TOOL, ZOOM_ADVICE, Settings, load_settings, overridden
from rtwi_train.data.images import question_image
from rtwi_train.models.families.base import Family, Shape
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
        toolbox.has_zoom &= settings.zoom
        settings = replace(settings, zoom=toolbox.has_zoom)
        return cls(family, settings, toolbox, dialogue_for(settings))

    def open_image(self, question: Question, index: int = 0) -> "SourceImage | None":
        """One of the question's images; None if it has none."""
        return SourceImage(self, question_image(question, index)) if question.images else None

    def prompt(self, question: Question, opened: "Sequence[SourceImage | None]" = (), added: str = "") -> "Prompt":
        """`opened` holds the question's images, where they are open already. `added` ends the last message."""
        known = enumerate(opened or [None] * len(question.images))
        sources = [source or SourceImage(self, question_image(question, index)) for index, source in known]
        turns = [(role, list(filter(None, re.split(f"({IMAGE_MARKER})", text)))) for role, text in question.turns]
        turns[-1][1].extend(filter(None, [added]))
        turns.sort(key=lambda turn: turn[0] != "system")
        try:
            question.check_markers()
            if added == IMAGE_MARKER:
                raise ValueError(f"the tools' reset returned {IMAGE_MARKER}, which would place an image")
            template = self._template(tuple((role, tuple(map(_edges, parts))) for role, parts in turns))
        except (ValueError, TemplateError) as error:
            raise InputError(f"question {question.id!r}: {error}") from None
        overviews = (source.overview for source in sources)
        contents = [next(overviews) if part == IMAGE_MARKER else part.strip() for _, parts in turns for part in parts]
        tokens = self.family.fill(template, contents)
        if len(tokens) >= self.family.context_length:
            raise InputError(
                f"question {question.id!r}: its prompt has {len(tokens):,} tokens, and the model reads "
                f"{self.family.context_length:,}. Shorten it or lower max_pixels"
            )
        return Prompt(self, question, tokens, sources)

    def picture(self, image: Image.Image) -> Picture:
        """A tool's result at the size the model sees."""
        if self.control == CROP_WITHHELD:
            image = Image.new("RGB", image.size, "grey")
        return self.family.picture(image, self.settings.crop_min_pixels, self.settings.crop_max_pixels)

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
        schemas = self.toolbox.schemas if several else self.toolbox.schemas_for_one_image
        return self.family.prompt_template(system, schemas if describe and self.control != NO_TOOL else [], shape)


def _edges(part: str) -> tuple[str, str] | None:
    start = len(part) - len(part.lstrip())
    return None if part == IMAGE_MARKER else (part[:start], part[start + len(part.strip()) :])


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
