"""A question about an image."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from string import ascii_uppercase
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    from PIL.Image import Image

ImageSource: TypeAlias = "str | Path | bytes | Image | Callable[[], Image]"


def lettered(options: Iterable[str]) -> dict[str, str]:
    return dict(zip(ascii_uppercase, options, strict=False))


@dataclass(frozen=True)
class Question:
    id: str
    image: "ImageSource | None"  # opened only when the question is asked
    question: str
    answer: str
    options: Sequence[str] = ()
    category: str | None = None
    boxes: Sequence[Sequence[float]] = ()  # x1, y1, x2, y2 in pixels
    free_text: bool | None = None  # whether only a judge can grade it. None: if the answer reads like a sentence
    cluster: str | None = None  # shared by rows that are one question, such as its option orders

    @property
    def text(self) -> str:
        """What the model reads: the question, then one lettered line for each option."""
        lines = (f"{letter}. {option}" for letter, option in lettered(self.options).items())
        return "\n".join([self.question, *lines])
