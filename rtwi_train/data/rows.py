"""Turning rows into questions, and collecting what is wrong with them."""

import ast
import base64
import json
import math
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from decimal import Decimal
from itertools import takewhile
from pathlib import Path
from string import ascii_lowercase, ascii_uppercase
from typing import Any

from PIL import Image

from rtwi_train.core.errors import InputError
from rtwi_train.core.question import ImageSource, Question, lettered
from rtwi_train.data.images import IMAGE_ERRORS, Encoded, Spool, image_size
from rtwi_train.data.tables import Row, Table
from rtwi_train.grading.spelling import is_letters, normalise

FIELDS = [item.name for item in fields(Question)]
REQUIRED: tuple[str, ...] = ("image", "question", "answer")
NO_IMAGE = "none"
ANSWER_KINDS = ("answer_letter", "answer_text", "answer_index")  # `answer`, with how it names an option
MAX_TEXT_CHARACTERS = 100_000
_BASE64 = re.compile(r"data:[\w/.+-]*;base64,(.*)|([A-Za-z0-9+/\r\n]{64,}=*\s*)", re.DOTALL)


class Columns:
    """Which column holds each field. Names match whatever their case."""

    def __init__(self, mapping: Iterable[str] = ()) -> None:
        self._sources, self.answer_kind = {}, ""
        for pair in mapping:
            name, _, column = (_key(part) for part in pair.partition("="))
            if name in ANSWER_KINDS:
                name, self.answer_kind = "answer", name
            if name not in FIELDS or not column:
                raise InputError(f"cannot read the column mapping {pair!r}; write FIELD=COLUMN, of {', '.join(FIELDS)}")
            self._sources[name] = column
        self.required = REQUIRED
        if self._sources.get("image") == NO_IMAGE:  # said outright, so that a missing column stays an error
            self.required = REQUIRED[1:]
            del self._sources["image"]
        self.mapped, self.seen = set(self._sources.values()), set[str]()

    def is_header(self, cells: list[str]) -> bool:
        return {self._sources.get(name, name) for name in self.required} <= set(map(_key, cells))

    def rename(self, raw: Mapping[str, Any]) -> Row:
        self.seen.update(map(_key, raw))
        row = {_key(name): value for name, value in raw.items() if not _blank(value)}
        if len(row) < sum(not _blank(value) for name, value in raw.items() if name) + ("" in row):
            raise ValueError("two of its columns have the same name but for letter case")
        return {name: value for name, value in row.items() if name not in self._sources} | {
            name: row[column] for name, column in self._sources.items() if column in row
        }


@dataclass
class Reading:
    """The questions of a source, and a line for each row that is not among them."""

    questions: dict[str, Question] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    spool: Spool = field(default_factory=Spool)

    def add(self, table: Table, folder: Path, names: Columns) -> None:
        for place, row in table:
            try:
                if isinstance(row, ValueError):
                    raise row
                position = len(self.questions) + len(self.problems)
                question = self._question(names.rename(row), str(position), folder, names)
                if self.questions.setdefault(question.id, question) is not question:
                    raise ValueError(f"the id {question.id!r} is used twice")
            except ValueError as error:
                self.problems.append(f"{place}: {error}")
        if unseen := names.mapped - names.seen:
            raise InputError(f"no row has the mapped column {min(unseen)!r}")

    def _question(self, row: Row, default_id: str, folder: Path, names: Columns) -> Question:
        if missing := [name for name in names.required if name not in row]:
            raise ValueError(f"no {' and no '.join(missing)}; the row has {', '.join(row) or 'nothing'}")
        options = _options(row, names.seen)
        answer = _choice(row["answer"], options, names.answer_kind) if options else _text("answer", row["answer"])
        image = self.image_source(row["image"], folder) if "image" in names.required else None
        try:
            size = None if image is None or (callable(image) and not isinstance(image, Encoded)) else image_size(image)
        except IMAGE_ERRORS as error:
            raise ValueError(f"cannot read the image: {error}") from None
        return Question(
            id=_text("id", row.get("id", default_id)),
            image=image,
            question=_text("question", row["question"]),
            answer=answer,
            options=[_text("an option", option) for option in options],
            boxes=_boxes(as_list("boxes", row.get("boxes", [])), size),
            free_text=_switch("free_text", row["free_text"]) if "free_text" in row else None,
            **{name: _text(name, row[name]) for name in ("category", "cluster") if name in row},
        )

    def image_source(self, value: Any, folder: Path) -> ImageSource:
        if isinstance(value, list):
            if len(value) != 1:
                raise ValueError(f"a question needs one image, and this row has {len(value)}")
            [value] = value
        if isinstance(value, dict):  # as `datasets` stores an image
            value = value.get("bytes") or value.get("path")
        if isinstance(value, bytes | Image.Image) or callable(value):
            return self.spool.store(value) if isinstance(value, bytes) else value
        if not isinstance(value, str | Path):
            raise ValueError(f"image must be a path or base64 text, not a {type(value).__name__}")
        text = str(value).strip()
        if len(text) < 4096 and (path := _find_file(text, folder)):
            return path
        if embedded := _BASE64.fullmatch(text):
            return self.spool.store(base64.b64decode(embedded[1] or embedded[2] or ""))
        raise ValueError(f"no image file at {folder / text!s:.300}" + "; addresses are not fetched" * ("://" in text))


def _find_file(text: str, folder: Path) -> Path | None:
    parts = text.replace("\\", "/")
    paths = [folder / parts]
    if re.match(r"[A-Za-z]:/", parts):  # from a Windows drive: the longest end of it that is beside the file
        names = parts.split("/")
        paths = [folder.joinpath(*names[start:]) for start in range(1, len(names))]
    # Unlike Path.is_file, this accepts names that are too long.
    return next((path.absolute() for path in paths if os.path.isfile(path)), None)


def _key(name: Any) -> str:
    return str(name).strip().lower()


def _blank(value: Any) -> bool:
    return (
        value is None or (isinstance(value, str) and not value.strip()) or (type(value) is float and math.isnan(value))
    )


def _text(name: str, value: Any) -> str:
    if not isinstance(value, str | int | float | Decimal) or _blank(value):
        raise ValueError(f"{name} must be text or a number, not {value!r:.60}")
    if len(text := str(value).strip()) > MAX_TEXT_CHARACTERS:
        raise ValueError(f"{name} is longer than {MAX_TEXT_CHARACTERS:,} characters")
    return text


def _switch(name: str, value: Any) -> bool:
    if _key(value) not in ("true", "false"):
        raise ValueError(f"{name} must be true or false, not {value!r:.60}")
    return _key(value) == "true"


def as_list(name: str, value: Any) -> list[Any]:
    """A list, or a cell that spells one as JSON or as Python prints it."""
    if isinstance(value, str) and len(value) <= MAX_TEXT_CHARACTERS:
        for read in (lambda text: json.loads(text, parse_float=Decimal), _python_list):
            try:
                value = read(value.strip())
                break
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    if not isinstance(value, list | tuple):
        raise ValueError(f"{name} must be a list in square brackets, not {value!r:.60}")
    return list(value)


def _python_list(text: str) -> Any:
    if re.search(r"""['"]\s+['"]""", text):  # as NumPy prints arrays; Python would join the items into one
        raise ValueError
    return ast.literal_eval(text)  # literals only: nothing is run


def _options(row: Row, columns: set[str]) -> list[Any]:
    """From `options` or `choices`, or else from columns named A, B, C and so on."""
    if given := [name for name in ("options", "choices") if name in row]:
        options = as_list(given[0], row[given[0]])
    else:
        count = len(list(takewhile(columns.__contains__, ascii_lowercase)))
        letters = "".join(filter(row.__contains__, ascii_lowercase[: max(count + 2, 7)]))  # h, x or y is no option
        if not ascii_lowercase.startswith(letters) and (count or len(letters) > 1):
            raise ValueError(
                f"its option columns {', '.join(letters.upper())} have a gap. Fill it (pandas saves an option None as "
                "an empty cell), or move the options left and correct the answer's letter"
            )
        options = [row[letter] for letter in letters if count]
    unread = [name for name in row if re.search("option|choice", name)] if not options and not given else []
    if unread and is_letters(normalise(str(row["answer"]))):
        raise ValueError(
            f"its options seem to be in {', '.join(unread)}. Map a list with --columns options=NAME, "
            "or name the columns A, B, C"
        )
    if len(options) > len(ascii_uppercase):
        raise ValueError(f"options must be a list of at most {len(ascii_uppercase)} texts")
    return options


def _choice(given: Any, options: list[Any], kind: str) -> str:
    """The answer among options. One that can name two of them needs a `kind`, and becomes `letter. text`."""
    answer, texts = _text("answer", given), lettered(_text("an option", option) for option in options)
    by_index = {str(index): letter for index, letter in enumerate(texts)}.get(answer)
    if kind == "answer_index":
        if not by_index:
            raise ValueError(f"the answer {answer!r} is not an index from 0 to {len(options) - 1}")
        return f"{by_index}. {texts[by_index]}"
    key = normalise(answer, list(texts.values()))
    if not set(key.split(",")) <= texts.keys():
        raise ValueError(f"the answer {answer!r} is neither the letter nor the text of one of {len(options)} options")
    meanings = {}
    if normalise(answer) == key:  # a letter, which may also be another option's text
        alike = [letter for letter, text in texts.items() if len(key) == 1 and normalise(text) == key]
        meanings = {"answer_letter": key, "answer_text": alike[0] if alike and key not in alike else key}
    elif by_index and type(given) is int and isinstance(options[0], str):
        meanings = {"answer_text": key, "answer_index": by_index}
    if len(set(meanings.values())) < 2:
        return answer
    if kind not in meanings:
        ways = " or ".join(f"{name}=answer for {key}. {texts[key]:.40}" for name, key in meanings.items())
        raise ValueError(f"the answer {answer!r} is ambiguous. Write both letter and text, or give --columns {ways}")
    return f"{meanings[kind]}. {texts[meanings[kind]]}"


def _boxes(boxes: list[Any], size: tuple[int, int] | None) -> list[list[float]]:
    if len(boxes) == 4 and not any(isinstance(value, list | tuple) for value in boxes):
        boxes = [boxes]
    try:
        if not all(isinstance(box, list | tuple) and len(box) == 4 for box in boxes):
            raise TypeError
        numbers = [[int(n) if n == int(n) else n for n in map(float, box)] for box in boxes]
    except (TypeError, ValueError, OverflowError):
        raise ValueError(f"boxes must be a list of [x1, y1, x2, y2] in numbers, not {boxes!r:.60}") from None
    for box in numbers:
        x1, y1, x2, y2 = box
        if not (x1 + 1 <= x2 and y1 + 1 <= y2):
            raise ValueError(f"the box {box} is under a pixel wide or high; boxes are x1, y1, x2, y2 in pixels")
        if size and not (x2 > 0 and y2 > 0 and x1 < size[0] and y1 < size[1]):
            raise ValueError(f"the box {box} lies outside the {size[0]} x {size[1]} image")
    return numbers
