"""Exporting the questions that a model sometimes gets right: only those give GRPO a gradient."""

import hashlib
import json
from collections.abc import Sequence
from io import BytesIO
from pathlib import Path

from PIL import Image

from rtwi_train.core.files import replacing
from rtwi_train.core.question import Question
from rtwi_train.data.images import Encoded, question_image
from rtwi_train.metrics.tally import model_groups


def export_mixed(traces: Path, model: str, questions: Sequence[Question], path: Path) -> int:
    """Write a question file, and say how many rows it has. Images without a file go in a folder beside it."""
    mixed = {
        group.first.qid
        for name, group in model_groups(traces)
        if name == model and {True, False} <= {ballot.correct for ballot in group.unbiased}
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        for question in questions:
            if question.id in mixed:
                print(json.dumps({**vars(question), "image": _image_path(question, path)}), file=file)
    return len(mixed)


def _image_path(question: Question, path: Path) -> str | None:
    if question.image is None:
        return None
    if isinstance(question.image, str | Path):
        return str(Path(question.image).absolute())
    if isinstance(question.image, Encoded):
        content = question.image.read()
    else:
        question_image(question).save(buffer := BytesIO(), "PNG")
        content = buffer.getvalue()
    kind = str(Image.open(BytesIO(content)).format).lower()
    name = Path(f"{path.stem}-images", f"{hashlib.sha256(content).hexdigest()[:24]}.{kind}")
    (path.parent / name.parent).mkdir(exist_ok=True)
    (path.parent / name).write_bytes(content)
    return name.as_posix()
