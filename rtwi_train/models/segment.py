"""Tokens together with the images that they stand for."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from PIL.Image import Image

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(eq=False)
class Picture:
    """An image at the size the model sees. Traces that see the same pixels share one, and so its features."""

    image: Image
    placeholder: str  # replaces the chat template's image token
    features: "tuple[Tensor, ...] | None" = None


@dataclass(eq=False)
class Segment:
    ids: list[int] = field(default_factory=list)
    pictures: list[Picture] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.ids)

    def extend(self, other: "Segment") -> None:
        self.ids += other.ids
        self.pictures += other.pictures
