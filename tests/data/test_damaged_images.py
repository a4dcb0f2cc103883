"""Whatever is wrong with an image file, the error names its question."""

import random
from io import BytesIO

import pytest
from PIL import ExifTags, Image

from rtwi_train import InputError, Question
from rtwi_train.data.images import FORMATS, question_image


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", FORMATS)
def test_a_damaged_header_is_an_input_error(kind, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10_000)
    rng, exif, refused = random.Random(0), Image.Exif(), 0
    exif.update({ExifTags.Base.Orientation: 6, ExifTags.Base.XResolution: 72.0, ExifTags.Base.Make: "x"})
    Image.linear_gradient("L").resize((24, 16)).convert("RGB").save(file := BytesIO(), kind, exif=exif)
    for _ in range(200):
        content = bytearray(file.getvalue())
        content[rng.randrange(100)] = rng.randrange(16)
        try:
            question_image(Question("q", bytes(content), "What?", ""))
        except InputError as error:
            refused += "question 'q': cannot read the image" in str(error)
    assert refused
