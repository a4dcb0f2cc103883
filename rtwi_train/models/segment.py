"""Tokens together with the images that they stand for."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from PIL.Image import Image
from torch import Tensor


@dataclass(eq=False)
class Picture:
    """An image at the size the model sees. Traces that see the same pixels share one, and so its features."""

    image: Image
    placeholder: str  # replaces the chat template's image token
    features: tuple[Tensor, ...] | None = None  # the vision tower's output, where a back end keeps it


@dataclass(eq=False)
class Segment:
    """A stretch of a conversation, with the pictures of its image tokens in order."""

    ids: list[int] = field(default_factory=list)
    pictures: list[Picture] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.ids)

    @classmethod
    def join(cls, parts: Iterable["Segment"]) -> "Segment":
        joined = cls()
        for part in parts:
            joined.extend(part)
        return joined

    def extend(self, other: "Segment") -> None:
        self.ids += other.ids
        self.pictures += other.pictures
