"""Opening a question's image."""

import hashlib
import os
import struct
import tempfile
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass
from io import BytesIO, TextIOBase
from pathlib import Path
from typing import IO, TypeAlias

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from rtwi_train.core.errors import InputError
from rtwi_train.core.question import ImageSource, Question

FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "GIF", "BMP", "AVIF")  # not those that Pillow hands to other programs
FLOATING = "its pixels are floating-point numbers of unknown range; save it with 8 or 16 bits"
_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG", b"RIFF")
_FROM_AVIF_OR_EXIF = (RuntimeError, IndexError, TypeError, struct.error)  # what Pillow raises when those are damaged
IMAGE_ERRORS = (OSError, SyntaxError, ValueError, Image.DecompressionBombError, *_FROM_AVIF_OR_EXIF)

ImageInput: TypeAlias = "ImageSource | IO[bytes] | np.ndarray"  # or a tensor


class Encoded(ABC):
    """An image file's bytes, kept out of memory until they are needed."""

    @abstractmethod
    def read(self) -> bytes: ...

    def __call__(self) -> Image.Image:
        return load_image(self.read())


class Spool:
    """A nameless temporary file for the images that a text file embeds. Each distinct image is stored once."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._places: dict[bytes, tuple[int, int]] = {}

    def store(self, content: bytes) -> Encoded:
        self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as the questions
        digest = hashlib.sha256(content).digest()
        if digest not in self._places:
            self._places[digest] = len(content), self._file.tell()
            self._file.write(content)
            self._file.flush()
        return _Spooled(self._file, *self._places[digest])


@dataclass(frozen=True)
class _Spooled(Encoded):
    file: IO[bytes]
    length: int
    offset: int

    def read(self) -> bytes:
        return os.pread(self.file.fileno(), self.length, self.offset)


def as_source(image: object) -> ImageSource:
    """What a caller may hold in place of an image source: an open file, a buffer, or an array of pixels."""
    if isinstance(image, str | Path | bytes | Image.Image) or callable(image):
        return image
    if isinstance(image, bytearray | memoryview):
        return bytes(image)
    if isinstance(image, TextIOBase):
        raise InputError("an image file must be opened in binary mode")
    if hasattr(image, "read"):
        with suppress(AttributeError, OSError):  # a pipe or a download cannot seek
            image.seek(0)  # type: ignore[attr-defined]
        return image.read()
    if hasattr(image, "__array__"):
        return _from_array(np.asarray(image))
    raise InputError(f"an image must be a path, bytes, a file, a PIL image or an array, not {image!r:.60}")


def _from_array(pixels: np.ndarray) -> Image.Image:
    """From [height, width], [height, width, channels] or, as torch has it, [channels, height, width]."""
    described = f"an array of shape {pixels.shape} and type {pixels.dtype}"
    if pixels.ndim == 3 and pixels.shape[2] not in (1, 3, 4):
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim < 2 or pixels.shape[2:] not in [(), (1,), (3,), (4,)] or not pixels.size:
        raise InputError(f"{described} is not one image with 1, 3 or 4 channels")
    if pixels.dtype.kind in "fb" and 0 <= pixels.min() <= pixels.max() <= 1:
        pixels = (pixels * 255).round().astype(np.uint8)
    elif pixels.dtype == np.uint16:
        pixels = (pixels >> 8).astype(np.uint8)
    elif pixels.dtype != np.uint8:
        raise InputError(f"{described} has no known range; give uint8, uint16, or floats from 0 to 1")
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def load_image(source: ImageSource) -> Image.Image:
    """The image as a viewer shows it: upright, 8-bit RGB, with transparent parts white."""
    if isinstance(source, str | Path | bytes):
        with _open(source) as file:
            image = ImageOps.exif_transpose(file)
    else:
        image = source() if callable(source) else ImageOps.exif_transpose(source)
    if image.mode.startswith("I"):  # 16 bits, also where they are held in 32
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.mode == "F":
        raise ValueError(FLOATING)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def question_image(question: Question, index: int = 0) -> Image.Image:
    if index >= len(question.images):
        raise InputError(f"question {question.id!r} has no image" + f" {index}" * bool(index))
    source = question.images[index]
    try:
        return load_image(source)
    except IMAGE_ERRORS as error:
        name = f" {source}" if isinstance(source, str | Path) else ""
        raise InputError(f"question {question.id!r}: cannot read the image{name}: {error}") from None


def looks_like_image(source: ImageSource) -> bool:
    """Whether a file starts as a JPEG, PNG or WebP does, which is ten times quicker than reading its header."""
    if isinstance(source, Path):
        descriptor = os.open(source, os.O_RDONLY)
        try:
            return os.read(descriptor, 4).startswith(_SIGNATURES)
        finally:
            os.close(descriptor)
    return isinstance(source, Encoded) and source.read().startswith(_SIGNATURES)


def image_size(source: ImageSource) -> tuple[int, int]:
    """Upright width and height. Of a file, only the header is read."""
    source = source.read() if isinstance(source, Encoded) else source
    if not isinstance(source, str | Path | bytes):
        return load_image(source).size
    with _open(source) as file:
        if file.mode == "F":
            raise ValueError(FLOATING)
        # Asking a PNG for EXIF data that its header lacks would decode it.
        has_exif = file.format != "PNG" or "exif" in file.info
        sideways = has_exif and file.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return (file.height, file.width) if sideways else file.size


def _open(source: str | Path | bytes) -> Image.Image:
    try:
        return Image.open(BytesIO(source) if isinstance(source, bytes) else source, formats=FORMATS)
    except UnidentifiedImageError:
        raise ValueError(f"it is none of {', '.join(FORMATS)}") from None
