"""Turning users' rows into questions."""

import base64
import os
import re
from collections.abc import Callable, Iterable, Mapping
from decimal import Decimal
from pathlib import Path
from string import ascii_uppercase
from typing import Any, TypeVar

from PIL import Image

from rtwi_train.answers import normalise
from rtwi_train.data.images import IMAGE_ERRORS, image_size
from rtwi_train.errors import InputError
from rtwi_train.jsonl import parse_object, read_lines
from rtwi_train.question import ImageSource, Question

Row = TypeVar("Row")

MAX_PROBLEMS_SHOWN = 20
MAX_TEXT_CHARACTERS = 100_000
_BASE64 = re.compile(r"data:[\w/.+-]*;base64,(.*)|([A-Za-z0-9+/\r\n]{64,}=*\s*)", re.DOTALL)


def read_question_file(path: Path) -> list[Question]:
    # Decimal keeps an answer such as 1.50 as it was typed.
    return _collect(read_lines(path), lambda line: parse_object(line, Decimal), f"{path}, line", path.parent)


def questions_from_rows(rows: Iterable[Question | Mapping[str, Any]]) -> list[Question]:
    """Check rows given from Python. Relative image paths start at the working directory."""
    return _collect(enumerate(rows), lambda row: vars(row) if isinstance(row, Question) else row, "row", Path())


def _collect(
    rows: Iterable[tuple[int, Row]], as_mapping: Callable[[Row], Mapping[str, Any]], place: str, folder: Path
) -> list[Question]:
    questions: dict[str, Question] = {}
    problems = []
    for position, (number, row) in enumerate(rows):
        try:
            question = _question(as_mapping(row), str(position), folder)
            if questions.setdefault(question.id, question) is not question:
                raise ValueError(f"the id {question.id!r} is used twice")
        except ValueError as error:
            problems.append(f"{place} {number}: {error}")
    if len(problems) > MAX_PROBLEMS_SHOWN:
        problems[MAX_PROBLEMS_SHOWN:] = [f"and {len(problems) - MAX_PROBLEMS_SHOWN} more bad rows"]
    if problems:
        raise InputError("\n".join(problems))
    return list(questions.values())


def _question(raw: Mapping[str, Any], default_id: str, folder: Path) -> Question:
    row = {str(name).strip().lower(): value for name, value in raw.items() if value is not None and value != ""}
    if missing := [name for name in ("image", "question", "answer") if name not in row]:
        raise ValueError(f"no {' and no '.join(missing)}; the row has {', '.join(row) or 'nothing'}")
    options = row.get("options", [])
    if not isinstance(options, list | tuple) or len(options) > len(ascii_uppercase):
        raise ValueError(f"options must be a list of at most {len(ascii_uppercase)} texts")
    options = [_text("an option", option) for option in options]
    answer = _text("answer", row["answer"])
    if options and normalise(answer, options) not in list(ascii_uppercase[: len(options)]):
        raise ValueError(f"the answer {answer!r} is neither the letter nor the text of one of {len(options)} options")
    image = _image_source(row["image"], folder)
    try:
        size = None if callable(image) else image_size(image)
    except IMAGE_ERRORS as error:
        raise ValueError(f"cannot read the image: {error}") from None
    return Question(
        id=_text("id", row.get("id", default_id)),
        image=image,
        question=_text("question", row["question"]),
        answer=answer,
        options=options,
        category=_text("category", row["category"]) if "category" in row else None,
        boxes=_boxes(row.get("boxes", []), size),
    )


def _text(name: str, value: Any) -> str:
    if not isinstance(value, str | int | float | Decimal) or not (text := str(value).strip()):
        raise ValueError(f"{name} must be text or a number, not {value!r:.60}")
    if len(text) > MAX_TEXT_CHARACTERS:
        raise ValueError(f"{name} is longer than {MAX_TEXT_CHARACTERS:,} characters")
    return text


def _image_source(value: Any, folder: Path) -> ImageSource:
    if isinstance(value, bytes | Image.Image) or callable(value):
        return value
    if not isinstance(value, str | Path):
        raise ValueError(f"image must be a path or base64 text, not a {type(value).__name__}")
    path = folder / str(value).strip().replace("\\", "/")
    if os.path.isfile(path):  # unlike Path.is_file, this accepts names that are too long
        return path
    if embedded := _BASE64.fullmatch(str(value)):
        return base64.b64decode(embedded[1] or embedded[2] or "")
    raise ValueError(f"no image file at {path!s:.300}")


def _boxes(boxes: Any, size: tuple[int, int] | None) -> list[list[float]]:
    try:
        if not all(isinstance(box, list | tuple) and len(box) == 4 for box in boxes):
            raise TypeError
        numbers = [[value if type(value) is int else float(value) for value in box] for box in boxes]
    except (TypeError, ValueError):
        raise ValueError(f"boxes must be a list of [x1, y1, x2, y2], not {boxes!r:.60}") from None
    for box in numbers:
        x1, y1, x2, y2 = box
        if not (x1 + 1 <= x2 and y1 + 1 <= y2):
            raise ValueError(f"the box {box} is under a pixel wide or high; boxes are x1, y1, x2, y2 in pixels")
        if size and not (x2 > 0 and y2 > 0 and x1 < size[0] and y1 < size[1]):
            raise ValueError(f"the box {box} lies outside the {size[0]} x {size[1]} image")
    return numbers
