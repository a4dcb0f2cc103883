"""The built-in task: find the red sign, zoom in, and read a digit that is too small to see in the overview."""

import colorsys
import random
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from rtwi_train.core.errors import InputError
from rtwi_train.core.question import Question
from rtwi_train.data.images import IMAGE_ERRORS, image_size, load_image
from rtwi_train.data.withholding import withhold_answers

Place = tuple[int, int]

QUESTION = "Which digit is on the red sign?"
LEVELS = ("easy", "medium", "hard")
# These are in thousandths of the image's side.
PLACES = [(x, y) for y in range(125, 1000, 250) for x in range(125, 1000, 250)]
SIGN_RADIUS = 80
# By level: how many other signs there are, and how near to red their hue may be, in degrees.
FINDING = ((1, 100), (4, 60), (8, 30))
# The rest is in pixels whatever the image's size, so the digit is lost in any overview a tenth as wide as the image.
# By level: the digit's font size, and its darkness from 0 to 1.
READING = ((26, 1.0), (22, 0.8), (18, 0.6))
PLATE_SIDE = 32
BLOTCHES = (5, 5)  # across a plate
LANCZOS = Image.Resampling.LANCZOS
PHOTO_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp")


@dataclass(frozen=True)
class Signs:
    """A seeded set of scenes. Scene i is the same whatever the count, and the splits share no seed."""

    split: str = "train"
    count: int = 1000
    seed: int = 0
    size: int = 2560
    find: str = "all"
    read: str = "all"
    backgrounds: str = ""  # a folder of photographs
    labelled: float = 1.0  # the share of the scenes that keep their answers and boxes

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    def __post_init__(self) -> None:
        allowed = {"split": ("train", "dev", "test"), "find": (*LEVELS, "all"), "read": (*LEVELS, "all")}
        for option, values in allowed.items():
            if (given := getattr(self, option)) not in values:
                raise InputError(f"{self.name}: {option} must be one of {', '.join(values)}, not {given!r}")
        if not 1 <= self.count <= 1_000_000 or not 640 <= self.size <= 8192:
            raise InputError(f"{self.name}: count must be from 1 to 1,000,000 and size from 640 to 8192")
        if not 0 <= self.labelled <= 1:
            raise InputError(f"{self.name}: labelled must be from 0 to 1, not {self.labelled}")

    def questions(self) -> list[Question]:
        photos = _list_photos(self.name, Path(self.backgrounds).absolute()) if self.backgrounds else ()
        names = (f"{self.name}-{self.split}-{self.seed}-{index}" for index in range(self.count))
        questions = [self._question(name, self._scene(random.Random(name), photos)) for name in names]
        return withhold_answers(questions, self.labelled)

    def _scene(self, rng: random.Random, photos: tuple[Path, ...]) -> "Scene":
        digit, place = self._digit(rng), rng.choice(PLACES)
        find, read = (rng.randrange(3) if level == "all" else LEVELS.index(level) for level in (self.find, self.read))
        return Scene(rng.getrandbits(64), self.size, digit, place, find, read, photos)

    def _digit(self, rng: random.Random) -> int:
        return rng.randrange(10)

    def _question(self, name: str, scene: "Scene") -> Question:
        radius = max(PLATE_SIDE, self.size / 40) / 2
        boxes = [[centre * self.size / 1000 + side * radius for side in (-1, 1) for centre in at] for at in scene.cues]
        category = f"find-{LEVELS[scene.find]}/read-{LEVELS[scene.read]}"
        return Question(name, scene, scene.question, str(scene.answer), (), category, boxes)


@dataclass(frozen=True)
class Scene:
    """Draws its image when called."""

    seed: int
    size: int
    digit: int
    place: Place
    find: int
    read: int
    photos: tuple[Path, ...]

    question = QUESTION

    @property
    def answer(self) -> int:
        return self.digit

    @property
    def cues(self) -> list[Place]:
        return [self.place]

    def __call__(self) -> Image.Image:
        rng = random.Random(self.seed)
        image = self._background(rng)
        others, nearest_hue = FINDING[self.find]
        self._draw_sign(image, rng, self.place, rng.uniform(-5, 5), self.digit)
        for place in rng.sample([place for place in PLACES if place != self.place], others):
            self._draw_sign(image, rng, place, rng.uniform(nearest_hue, 360 - nearest_hue), self._other_digit(rng))
        return image

    def _other_digit(self, rng: random.Random) -> int | None:
        return rng.randrange(10)

    def _background(self, rng: random.Random) -> Image.Image:
        if not self.photos:
            return Image.new("RGB", (self.size, self.size), _colour(rng.uniform(0, 360), 0.1, rng.uniform(0.4, 0.6)))
        photo = _photo(rng.choice(self.photos), 2 * self.size)
        side = min(photo.size) * rng.uniform(0.4, 1.0)
        left, top = (rng.uniform(0, extent - side) for extent in photo.size)
        return photo.resize((self.size, self.size), Image.Resampling.BILINEAR, (left, top, left + side, top + side))

    def _draw_sign(self, image: Image.Image, rng: random.Random, at: Place, hue: float, digit: int | None) -> None:
        draw, scale = ImageDraw.Draw(image), self.size / 1000
        centre = (at[0] * scale, at[1] * scale)
        draw.circle(centre, SIGN_RADIUS * scale, _colour(hue, rng.uniform(0.85, 1), rng.uniform(0.8, 1)))
        plate = _plate(digit, *READING[self.read], rng)
        image.paste(plate, (round(centre[0] - plate.width / 2), round(centre[1] - plate.height / 2)))


def _plate(digit: int | None, font_size: int, darkness: float, rng: random.Random) -> Image.Image:
    """A digit, or none, on a blotchy plate. Blotches of the digit's own size hide what would survive shrinking."""
    noise = np.random.default_rng(rng.getrandbits(64))
    blotches = Image.fromarray(noise.normal(0, 20, BLOTCHES).astype(np.float32)).resize(
        (PLATE_SIDE, PLATE_SIDE), LANCZOS
    )
    shade = 170 + np.asarray(blotches) - (0 if digit is None else 200 * darkness * _glyph(digit, font_size))
    return Image.fromarray(shade.clip(0, 255).astype(np.uint8))


@cache
def _glyph(digit: int, font_size: int) -> np.ndarray:
    """The digit's ink, less its blurred copy: the shape without the coarse shading that would give it away."""
    mask = Image.new("L", (PLATE_SIDE, PLATE_SIDE))
    font = ImageFont.load_default(font_size)
    ImageDraw.Draw(mask).text((PLATE_SIDE / 2, PLATE_SIDE / 2), str(digit), 255, font, anchor="mm")
    ink = np.asarray(mask) / 255
    for _ in range(3):
        ink -= np.asarray(Image.fromarray(ink.astype(np.float32)).resize(BLOTCHES, LANCZOS).resize(mask.size, LANCZOS))
    return ink


def _colour(hue: float, saturation: float, value: float) -> tuple[int, ...]:
    return tuple(round(255 * channel) for channel in colorsys.hsv_to_rgb(hue / 360 % 1, saturation, value))


def _list_photos(task: str, folder: Path) -> tuple[Path, ...]:
    photos = tuple(sorted(path for path in folder.glob("[!.]*") if path.suffix.lower() in PHOTO_SUFFIXES))
    if not photos:
        raise InputError(f"{task}: the folder {folder} has no {', '.join(PHOTO_SUFFIXES)} files")
    for photo in photos:
        try:
            image_size(photo)
        except IMAGE_ERRORS as error:
            raise InputError(f"{task}: cannot read {photo}: {error}") from None
    return photos


@lru_cache(maxsize=16)
def _photo(path: Path, longest_side: int) -> Image.Image:
    photo = load_image(path)
    photo.thumbnail((longest_side, longest_side))
    return photo
