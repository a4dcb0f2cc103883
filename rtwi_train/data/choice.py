"""A third built-in task: `signs` with few digits and blank plates on the other signs.

A wrong zoom then shows nothing, and a guess is often right. That is the best case for rewards that read reliability.
"""

import random
from dataclasses import dataclass
from pathlib import Path

from rtwi_train.core.errors import InputError
from rtwi_train.data.signs import Scene, Signs


@dataclass(frozen=True)
class Choice(Signs):
    answers: int = 4  # the digits from 0 up

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 2 <= self.answers <= 10:
            raise InputError(f"{self.name}: answers must be from 2 to 10, not {self.answers}")

    def _digit(self, rng: random.Random) -> int:
        return rng.randrange(self.answers)

    def _scene(self, rng: random.Random, photos: tuple[Path, ...]) -> Scene:
        return ChoiceScene(**vars(super()._scene(rng, photos)))


class ChoiceScene(Scene):
    def _other_digit(self, rng: random.Random) -> None:
        return None
