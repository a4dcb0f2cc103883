"""Short digests that tell whether a continued run still has the same weights and questions."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import is_dataclass
from pathlib import Path

from rtwi_train.core.question import Question
from rtwi_train.data.images import Encoded, question_image

SAMPLES, SAMPLE_BYTES = 256, 4096


def weights_digest(name: str) -> str | None:
    """Of a local model or adapter; None for one on the Hub."""
    paths = sorted(Path(name).glob("*.safetensors"))
    return _digest(part for path in paths for part in _samples(path)) if paths else None


def questions_digest(questions: Sequence[Question]) -> str:
    return _digest(part for question in questions for part in _parts(question))


def _parts(question: Question) -> Iterable[bytes]:
    yield repr([question.id, question.text, question.answer, question.category, question.boxes]).encode()
    if isinstance(question.image, str | Path):
        yield from _samples(Path(question.image))
    elif isinstance(question.image, Encoded):
        yield question.image.read()
    elif is_dataclass(question.image):  # a scene, which its fields determine
        yield repr(question.image).encode()
    elif question.image is not None:
        yield question_image(question).tobytes()


def _samples(path: Path) -> Iterable[bytes]:
    """All of a small file, and pieces from all over a large one."""
    size = path.stat().st_size
    with path.open("rb") as file:
        for offset in range(0, size, max(size // SAMPLES, SAMPLE_BYTES)):
            file.seek(offset)
            yield file.read(SAMPLE_BYTES)


def _digest(parts: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()[:16]
