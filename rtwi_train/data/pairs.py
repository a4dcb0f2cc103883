"""A second built-in task, which takes two zooms: compare the digits of the red sign and the blue one.

The other signs are blank, so that a wrong zoom shows nothing to read.
"""

import random
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from rtwi_train.data.signs import FINDING, PLACES, Place, Scene, Signs

RED, BLUE = 0, 240  # hues


class Pairs(Signs):
    def _scene(self, rng: random.Random, photos: tuple[Path, ...]) -> Scene:
        red = super()._scene(rng, photos)
        digit = rng.choice([digit for digit in range(10) if digit != red.digit])
        place = rng.choice([place for place in PLACES if place != red.place])
        return PairScene(**vars(red), blue_digit=digit, blue_place=place)


@dataclass(frozen=True)
class PairScene(Scene):
    blue_digit: int
    blue_place: Place

    question = "Which is the larger of the digits on the red and the blue sign?"

    @property
    def answer(self) -> int:
        return max(self.digit, self.blue_digit)

    @property
    def cues(self) -> list[Place]:
        return [self.place, self.blue_place]

    def __call__(self) -> Image.Image:
        rng = random.Random(self.seed)
        image = self._background(rng)
        others, gap = FINDING[self.find]
        for place, hue, digit in ((self.place, RED, self.digit), (self.blue_place, BLUE, self.blue_digit)):
            self._draw_sign(image, rng, place, hue + rng.uniform(-5, 5), digit)
        hues = [*range(RED + gap, BLUE - gap + 1), *range(BLUE + gap, 360 - gap + 1)]
        for place in rng.sample([place for place in PLACES if place not in self.cues], others):
            self._draw_sign(image, rng, place, rng.choice(hues), None)
        return image
