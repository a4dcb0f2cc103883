"""Short digests that tell whether a continued run still has the same weights and questions."""

import hashlib
import json
import math
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import is_dataclass
from itertools import chain, islice
from pathlib import Path

from rtwi_train.core.errors import InputError
from rtwi_train.core.files import json_object
from rtwi_train.core.question import Question
from rtwi_train.data.images import Encoded, question_image

SAMPLES, SAMPLE_BYTES = 256, 4096
IMAGE_SAMPLES = 32
# Besides safetensors, the files that decide what a model says.
MODEL_FILES = ("config.json", "*processor_config.json", "tokenizer*", "chat_template.*", "*model*.bin")


def weights_digest(name: str) -> str | None:
    """Of a local model or adapter; None for one on the Hub."""
    paths = sorted(Path(name).glob("*.safetensors"))
    return _digest(part for path in paths for part in _samples(path)) if paths else None


def model_identity(name: str) -> dict[str, object]:
    """What `weights_digest` misses: the commit of a model or adapter on the Hub, or a local one's configuration."""
    if not Path(name).is_dir():
        from huggingface_hub import resolve_revision

        return {"revision": resolve_revision(name).resolved}
    # peft saves sets as lists, in any order.
    adapter = {
        key: sorted(value, key=str) if isinstance(value, list) else value
        for key, value in json_object(Path(name, "adapter_config.json")).items()
        if key not in ("peft_version", "base_model_name_or_path")
    }
    paths = sorted(path for pattern in MODEL_FILES for path in Path(name).glob(pattern) if path.is_file())
    parts = [json.dumps(adapter, sort_keys=True).encode(), *(part for path in paths for part in _samples(path))]
    return {**adapter, "configuration": _digest(parts)}


def model_digest(name: str) -> str | None:
    """Of a model or adapter whose config is loaded, whatever its path. One from the Hub goes by its commit."""
    from huggingface_hub import errors, resolve_revision

    if not (folder := Path(name)).is_dir():
        with suppress(errors.RevisionResolutionError, errors.HFValidationError):
            return resolve_revision(name, local_files_only=True).resolved
        return None  # a model that was built in memory
    if folder.parent.name == "snapshots" and re.fullmatch("[0-9a-f]{40}", folder.name):  # in the Hub's cache
        return folder.name
    return _digest([repr([weights_digest(name), model_identity(name)["configuration"]]).encode()])


def questions_digest(questions: Sequence[Question]) -> str:
    """Of the questions, their answers and their images, in order."""
    return _digest(part for question in questions for part in _parts(question))


def file_digest(path: Path) -> str:
    """Of a file's size and samples of its content."""
    return _digest([b"%d" % path.stat().st_size, *_samples(path)])


def rows_digest(questions: Iterable[Question], turns: Iterable[str] = ()) -> str:
    """Of every row's text and the name of its image file, and of any demonstrated turns. No image is opened."""
    rows = (
        [row.id, row.text, row.answer, row.boxes, row.free_text]
        + ([isinstance(image, Path) and image.name for image in row.images] or [False])
        + _rare_fields(row)
        for row in questions
    )
    return _digest(repr(part).encode() for part in chain(rows, turns))


def image_samples(questions: Sequence[Question]) -> dict[str, str]:
    """Digests of evenly spaced rows with their images. A damaged image is left out, so that it may be repaired."""
    digests = {}
    for question in questions[:: math.ceil(len(questions) / IMAGE_SAMPLES)]:
        with suppress(InputError):
            for index, image in enumerate(question.images):
                if isinstance(image, Path | Encoded):
                    question_image(question, index)
            digests[f"the image of question {question.id!r}"] = _digest(islice(_parts(question), 1, None))
    return digests


def question_digest(question: Question) -> str:
    """Of everything that a trace takes from its question."""
    return _digest([*_parts(question), repr(question.cluster).encode()])


def _parts(question: Question) -> Iterable[bytes]:
    about = [question.id, question.text, question.answer, question.category, question.boxes]
    yield repr(about + _rare_fields(question)).encode()
    for index, image in enumerate(question.images):
        if isinstance(image, str | Path):
            yield from _samples(Path(image))
        elif isinstance(image, Encoded):
            yield image.read()
        elif is_dataclass(image):  # a scene, which its fields determine
            yield repr(image).encode()
        else:
            yield question_image(question, index).tobytes()


def _rare_fields(question: Question) -> list[object]:
    """They count only where they are set, so that the digests in stored runs still hold."""
    return [value for value in (question.other_answers, question.earlier_turns) if value]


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
