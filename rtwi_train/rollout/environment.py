"""What all traces of a run have in common, and how a question becomes a prompt."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from PIL import Image

from rtwi_train.core.errors import InputError
from rtwi_train.core.plugins import Function
from rtwi_train.core.question import Question
from rtwi_train.core.settings import CROP_WITHHELD, NO_TOOL, Settings, load_settings, overridden
from rtwi_train.data.images import question_image
from rtwi_train.models.families.base import Family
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
        default = overridden(Settings(system_prompt=family.system_prompt), untrained or {})
        saved = load_settings(adapter, family.config.name_or_path, tool_names=toolbox.names, default=default)
        settings = overridden(saved, overrides)
        return cls(family, settings, toolbox, dialogue_for(settings))

    def open_image(self, question: Question) -> "SourceImage | None":
        return None if question.image is None else SourceImage(self, question_image(question))

    def prompt(self, question: Question, source: "SourceImage | None" = None) -> "Prompt":
        """`source` is the question's image, if that is open already."""
        source = source or self.open_image(question)
        tokens = self.family.fill(self._template, [source.overview, question.text] if source else [question.text])
        if len(tokens) >= self.family.context_length:
            raise InputError(
                f"question {question.id!r}: its prompt has {len(tokens):,} tokens, and the model reads "
                f"{self.family.context_length:,}. Shorten it or lower max_pixels"
            )
        return Prompt(self, question, tokens, source)

    @cached_property
    def _template(self) -> str:
        system, describe = self.settings.system_prompt, self.settings.describe_tools
        if describe and self.dialogue.instruction:
            system = f"{system} {self.dialogue.instruction}".lstrip()
        return self.family.prompt_template(system, self.toolbox.schemas if describe and self.control != NO_TOOL else [])


@dataclass(frozen=True)
class Prompt:
    """A question as the model reads it. All episodes of its group start from this."""

    environment: Environment
    question: Question
    tokens: Segment
    source: "SourceImage | None"


class SourceImage:
    """A question's image at full resolution, and the pictures made from it. Each is made once."""

    def __init__(self, environment: Environment, image: Image.Image) -> None:
        family, settings = environment.family, environment.settings
        self._environment, self.image = environment, image
        self.overview = family.picture(image, settings.min_pixels, settings.max_pixels)
        self.view = View.whole(image, self.overview.image.size) if family.boxes_in_pixels else View.whole(image)
        self._crops: dict[tuple[int, ...], Picture] = {}

    def picture(self, view: View) -> Picture:
        """A tool's result at the size the model sees."""
        if view.source is not self.image:
            return self._resize(view.image)
        if view.box not in self._crops:
            self._crops[view.box] = self._resize(view.image)
        return self._crops[view.box]

    def _resize(self, image: Image.Image) -> Picture:
        settings = self._environment.settings
        if self._environment.control == CROP_WITHHELD:
            image = Image.new("RGB", image.size, "grey")
        return self._environment.family.picture(image, settings.crop_min_pixels, settings.crop_max_pixels)
