import colorsys

import numpy as np
import pytest
from PIL import Image

from rtwi_train import InputError
from rtwi_train.data import load_questions
from rtwi_train.data.signs import PLACES, READING, _glyph


def plate_at(place):
    return [centre * 0.64 + side for side in (-16, 16) for centre in place]


def hue(image, box):
    hue, saturation, _ = colorsys.rgb_to_hsv(*image.getpixel((box[0] - 2, box[1] - 2)))
    return 360 * hue if saturation > 0.5 else None


def read(image: Image.Image, box):
    """The digit whose ink matches the plate, or None for a blank one."""
    ink = 170 - np.asarray(image.crop(box).convert("L"), dtype=float)
    misfit = {digit: ((ink - 200 * _glyph(digit, READING[0][0])) ** 2).sum() for digit in range(10)}
    misfit[None] = (ink**2).sum()
    return min(misfit, key=misfit.get)


def test_the_answer_is_the_larger_digit_of_the_red_and_the_blue_sign():
    red_wins = []
    for question in load_questions("pairs:count=20,size=640,read=easy"):
        image, (red, blue) = question.image(), question.boxes
        assert min(hue(image, red), 360 - hue(image, red)) < 6 and abs(hue(image, blue) - 240) < 6
        assert question.answer == str(max(read(image, red), read(image, blue)))
        red_wins.append(read(image, red) > read(image, blue))
    assert 5 <= sum(red_wins) <= 15


@pytest.mark.parametrize(("level", "count", "gap"), [("easy", 1, 100), ("medium", 4, 60), ("hard", 8, 30)])
def test_other_signs_are_blank_and_of_other_hues(level, count, gap):
    for question in load_questions(f"pairs:count=5,size=640,find={level},read=easy"):
        image = question.image()
        others = [box for box in map(plate_at, PLACES) if box not in question.boxes and hue(image, box) is not None]
        assert [read(image, box) for box in others] == [None] * count
        assert all(abs(hue(image, box) - taken) > gap - 1 for box in others for taken in (0, 240, 360))


def test_bad_options_name_the_task():
    with pytest.raises(InputError, match="pairs: split must be"):
        load_questions("pairs:split=val")
