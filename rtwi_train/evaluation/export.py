"""Exporting the questions that a model sometimes gets right: only those give GRPO a gradient."""

import hashlib
import json
import os
from collections.abc import Sequence
from io import BytesIO
from pathlib import Path

from PIL import Image

from rtwi_train.core.errors import InputError
from rtwi_train.core.files import drafting, refuse_foreign, replacing
from rtwi_train.core.question import Question
from rtwi_train.data.images import Encoded, question_image
from rtwi_train.evaluation.folder import TRACES, stored_name
from rtwi_train.metrics.tally import model_groups


def check_export(path: Path, out: Path) -> None:
    """Refuse a name that is taken, or that the evaluation in `out` will take."""
    if os.path.lexists(path) or path.suffix != ".jsonl" or path.resolve() == (out / TRACES).resolve():
        raise InputError(f"--export-mixed needs a new .jsonl file, not {path}")
    if not (images := path.with_name(f"{path.stem}-images")).is_dir():
        refuse_foreign(images, lambda path: False)


def export_mixed(traces: Path, model: str, questions: Sequence[Question], path: Path) -> int:
    """Write a question file, and say how many rows it has. Images without a file go in a folder beside it."""
    check_export(path, traces.parent)
    model = stored_name(traces.parent, model, model)
    mixed = {
        group.first.qid
        for name, group in model_groups(traces)
        if name == model and len({ballot.credit for ballot in group.unbiased} - {None}) > 1
    }
    with replacing(path) as file:
        for question in questions:
            if question.id in mixed:
                images = [_image_path(question, index, path) for index in range(len(question.images))]
                row = {**vars(question), "image": images[0] if len(images) == 1 else images, "written_turns": []}
                print(json.dumps(row, default=str), file=file)
    return len(mixed)


def _image_path(question: Question, index: int, path: Path) -> str:
    image = question.images[index]
    if isinstance(image, str | Path):
        return str(Path(image).absolute())
    if isinstance(image, Encoded):
        content = image.read()
    else:
        question_image(question, index).save(buffer := BytesIO(), "PNG")
        content = buffer.getvalue()
    kind = str(Image.open(BytesIO(content)).format).lower()
    name = Path(f"{path.stem}-images", f"{hashlib.sha256(content).hexdigest()[:24]}.{kind}")
    if not os.path.lexists(path.parent / name):  # it is named by its content, so an earlier export's serves
        with drafting(path.parent / name) as draft:
            draft.write_bytes(content)
    return name.as_posix()
