"""A question about images."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from string import ascii_uppercase
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

if TYPE_CHECKING:
    from PIL.Image import Image

ImageSource: TypeAlias = "str | Path | bytes | Image | Callable[[], Image]"

IMAGE_MARKER = "<image>"  # in a text, where the next image goes
ZOOM_TOOL = "image_zoom_in_tool"


def lettered(options: Iterable[str]) -> dict[str, str]:
    return dict(zip(ascii_uppercase, options, strict=False))


class WrittenTurn(NamedTuple):
    """An assistant's turn of a trajectory, in no model's syntax."""

    reasoning: str
    reply: str
    calls: list[tuple[str, dict[str, Any]]]  # names and arguments. A zoom's box runs from 0 to 1000
    results: list[str | dict[str, Any]]  # texts, and images as {"image": its source, which is empty if not stored}


@dataclass(frozen=True)
class Question:
    id: str
    image: "ImageSource | Sequence[ImageSource] | None"  # opened only when the question is asked
    question: str
    answer: str
    options: Sequence[str] = ()
    category: str | None = None
    boxes: Sequence[Sequence[float]] = ()  # x1, y1, x2, y2 in pixels of the first image
    free_text: bool | None = None  # whether only a judge can grade it. None: if the answer reads like a sentence
    cluster: str | None = None  # shared by rows that are one question, such as its option orders
    other_answers: Sequence[str] = ()  # that are accepted too
    earlier_turns: Sequence[Mapping[str, str]] = ()  # each a role (system, user or assistant) and its content
    written_turns: Sequence[WrittenTurn] = ()  # a trajectory that answers it, for the cold start
    other_columns: Mapping[str, Any] = field(default_factory=dict)  # of its row, by their own names

    @property
    def images(self) -> "list[ImageSource]":
        if isinstance(self.image, list | tuple):
            return list(self.image)
        return [] if self.image is None else [self.image]  # type: ignore[list-item]

    @property
    def answers(self) -> list[str]:
        """Every accepted answer, as often as the row gives it."""
        return [self.answer, *self.other_answers]

    @property
    def text_messages(self) -> list[dict[str, str]]:
        """The turns without their images, as trl's reward functions and tool classes get a prompt."""
        return [{"role": role, "content": text.replace(IMAGE_MARKER, "")} for role, text in self.turns]

    @property
    def named_columns(self) -> dict[str, object]:
        """Its fields, under the names by which code that was written for trl asks for them."""
        fields = {name: getattr(self, name) for name in ("id", "question", "answer", "answers", "options", "category")}
        return {**fields, "problem": self.question, "solution": self.answer}

    @property
    def option_lines(self) -> str:
        return "\n".join(f"{letter}. {option}" for letter, option in lettered(self.options).items())

    @property
    def text(self) -> str:
        """The question, then one lettered line for each option."""
        return f"{self.question}\n{self.option_lines}" if self.options else self.question

    @property
    def turns(self) -> list[tuple[str, str]]:
        """The prompt's roles and texts, with a marker for each image. Unmarked images open the first user turn."""
        turns = [*((turn["role"], turn["content"]) for turn in self.earlier_turns), ("user", self.text)]
        if not any(IMAGE_MARKER in text for _, text in turns):
            first = [role for role, _ in turns].index("user")
            turns[first] = "user", IMAGE_MARKER * len(self.images) + turns[first][1]
        return turns

    def check_markers(self) -> None:
        """Raises ValueError unless the user's turns place every image, or none."""
        marked = [role for role, text in self.turns for _ in range(text.count(IMAGE_MARKER))]
        if len(marked) != len(self.images):
            raise ValueError(f"it has {len(marked)} {IMAGE_MARKER} markers for {len(self.images)} images")
        if set(marked) - {"user"}:
            raise ValueError(f"only a user's turn can hold {IMAGE_MARKER}")
