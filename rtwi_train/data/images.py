"""Opening a question's image."""

from io import BytesIO
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from rtwi_train.errors import InputError
from rtwi_train.question import ImageSource, Question

IMAGE_ERRORS = (OSError, SyntaxError, ValueError, Image.DecompressionBombError)


def load_image(source: ImageSource) -> Image.Image:
    """The image as a viewer shows it: upright, 8-bit RGB, with transparent parts white."""
    if isinstance(source, str | Path | bytes):
        with _open(source) as file:
            image = ImageOps.exif_transpose(file)
    else:
        image = source() if callable(source) else ImageOps.exif_transpose(source)
    if image.mode.startswith("I;16"):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def question_image(question: Question) -> Image.Image:
    try:
        return load_image(question.image)
    except IMAGE_ERRORS as error:
        name = f" {question.image}" if isinstance(question.image, str | Path) else ""
        raise InputError(f"question {question.id!r}: cannot read the image{name}: {error}") from None


def image_size(source: ImageSource) -> tuple[int, int]:
    """Upright width and height. Of a file, only the header is read."""
    if not isinstance(source, str | Path | bytes):
        return load_image(source).size
    with _open(source) as file:
        # Asking a PNG for EXIF data that its header lacks would decode it.
        has_exif = file.format != "PNG" or "exif" in file.info
        sideways = has_exif and file.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return (file.height, file.width) if sideways else file.size


def _open(source: str | Path | bytes) -> Image.Image:
    return Image.open(BytesIO(source) if isinstance(source, bytes) else source)
