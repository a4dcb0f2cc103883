"""Which column of a row holds each field of a question: as the user maps it, or else by the row's layout."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import fields
from typing import Any, NamedTuple

from rtwi_train.core.errors import InputError
from rtwi_train.core.question import Question
from rtwi_train.data.images import Encoded
from rtwi_train.data.tables import Row, as_floats

FIELDS = [*(item.name for item in fields(Question)), "system", "messages"]
NO_IMAGE = "none"
UNLABELLED_HINT = "To train on rows without an answer, set unlabelled: true"
ANSWER_KINDS = ("answer_letter", "answer_text", "answer_index")  # `answer`, with how it names an option

ABSENT = "\0"  # the name of no column
PLAIN = "plain"
# Each layout by the column that marks it. A row that has a question, and an answer if it needs one, is plain.
LAYOUTS = {
    "reward_model": "verl",
    "prompt": "trl",
    "messages": "ms-swift or LLaMA-Factory",
    "conversations": "LLaVA or ShareGPT",
    "message_list": "Pixel-Reasoner",
    "problem": "EasyR1",
}
# The columns that may hold a field, best first.
_PLAIN_NAMES = {
    "image": ("image", "images", "file_name", "file_names"),
    "question": ("question",),
    "answer": ("answer", "answers"),
    "messages": ("messages", "conversations", "message_list"),
}
_OTHER_NAMES = _PLAIN_NAMES | {
    "question": ("prompt", *_PLAIN_NAMES["messages"], "problem"),
    "answer": ("reward_model.ground_truth", "answer", "answers", "solution", "ground_truth"),
    "messages": ("completion",),
    "system": ("system",),
}
_OTHER_ANSWERS = ("reward_model", "solution", "ground_truth", "completion", *_PLAIN_NAMES["messages"])
_HINTS = {
    "image": "image|img|pic|photo|file|path",
    "question": "question(?!_?id)|query|prompt|instruction|text|input",
    "answer": "answer|solution|truth|gt|gold|label|target|output|response",
}


class _Schema(NamedTuple):
    """What follows from a row's column names alone."""

    layout: str
    sources: dict[str, str]  # the column of each field whose name differs
    others: list[str]  # as the row spells them


class Columns:
    """Names match whatever their case, and `a.b` is the entry b of the column a."""

    def __init__(self, mapping: Iterable[str] = (), unlabelled: bool = False) -> None:
        self._mapped, self.answer_kind = {}, ""
        for pair in mapping:
            name, _, column = (_key(part) for part in pair.partition("="))
            if name in ANSWER_KINDS:
                name, self.answer_kind = "answer", name
            name = {"images": "image", "answers": "answer"}.get(name, name)
            if name not in FIELDS or not column:
                raise InputError(f"cannot read the column mapping {pair!r}; write FIELD=COLUMN, of {', '.join(FIELDS)}")
            self._mapped[name] = column
        self.without_images = self._mapped.get("image") == NO_IMAGE  # said outright, so a missing column is an error
        self.required: tuple[str, ...] = ("question",) if unlabelled else ("question", "answer")
        self.seen, self.found = set[str](), set[str]()  # columns, and fields that had a value
        self._schemas: dict[tuple[str, ...], _Schema] = {}
        self._first: Row = {}

    def is_header(self, cells: list[str]) -> bool:
        known = {name for names in (*_PLAIN_NAMES.values(), *_OTHER_NAMES.values()) for name in names}
        return len(known.union(self._mapped.values()).intersection(map(_key, cells))) > 1

    def rename(self, raw: Row) -> tuple[Row, str]:
        """The row's cells that are not blank, under the fields' names, and its layout."""
        names = tuple(raw)
        layout, sources, others = self._schemas.get(names) or self._schemas.setdefault(names, self._schema(raw))
        filled = [(_key(name), value) for name, value in raw.items() if not is_blank(value)]
        if len(row := dict(filled)) < sum(bool(name) for name, _ in filled) + ("" in row):
            raise ValueError("two of its columns have the same name but for letter case")
        for name, value in [(name, _look_up(row, column)) for name, column in sources.items()]:
            row.pop(name, None)
            row |= {} if is_blank(value) else {name: value}
        kept = {name: as_floats(raw[name]) for name in others if not _holds_file(raw[name])}
        if layout == "trl" and isinstance(raw.get("prompt"), str):  # trl's rewards then get text, not messages
            kept["prompt"] = raw["prompt"]
        row["other_columns"] = kept | row["other_columns"] if isinstance(row.get("other_columns"), dict) else kept
        self.found.update(row)
        self._first = self._first or raw
        return row, layout

    def _schema(self, raw: Row) -> _Schema:
        self.seen.update(keys := set(map(_key, raw)))
        has_answer = "answer" in self._mapped or not keys.isdisjoint(_PLAIN_NAMES["answer"])
        needs_no_answer = "answer" not in self.required and keys.isdisjoint(_OTHER_ANSWERS)
        is_plain = "question" in self._mapped or ("question" in keys and (has_answer or needs_no_answer))
        layout = PLAIN if is_plain else next((name for column, name in LAYOUTS.items() if column in keys), PLAIN)
        sources = {"system": ABSENT}  # in a plain row, a column of this name may be about anything
        for name, columns in (_PLAIN_NAMES if layout == PLAIN else _OTHER_NAMES).items():
            sources[name] = next((column for column in columns if column.partition(".")[0] in keys), ABSENT)
        sources |= self._mapped
        self.found |= {"image"} if sources["image"] in keys or self.without_images else set()
        used = {sources["image"], sources["question"], sources["messages"], "options", "choices"}
        used |= {name for name in FIELDS if sources.get(name, name) == name}
        sources = {name: column for name, column in sources.items() if column != (name if name in keys else ABSENT)}
        return _Schema(layout, sources, [name for name in raw if name and _key(name) not in used])

    def check_schema(self, source: str) -> None:
        """After all rows: one error for the columns that no row has."""
        columns = list(_leaves(self._first))
        has = f"The first row has {', '.join(columns):.500}"
        for name, column in self._mapped.items():
            # Of several sources, one that has no answers may lack the columns that are mapped for another.
            may_lack = column == NO_IMAGE or (
                name in ("answer", "boxes") and "answer" not in (*self.required, *self.found)
            )
            if columns and column not in self.seen and name not in self.found and not may_lack:
                raise InputError(f"{source}: no row has the mapped column {column!r}. {has}")
        if columns and (missing := [name for name in ("image", *self.required) if name not in self.found]):
            guesses = {name: [*filter(re.compile(_HINTS[name], re.I).search, columns), "COLUMN"] for name in missing}
            mapping = self._mapped | {name: columns[0] for name, columns in guesses.items()}
            raise InputError(
                f"{source}: its rows have no {' and no '.join(missing)}. {has}. Name the columns, as in --columns "
                + " ".join(f"{name}={column}" for name, column in mapping.items())
                + ", or give image=none for a text-only model" * ("image" in missing)
                + f". {UNLABELLED_HINT}" * (missing == ["answer"])
            )


def is_blank(value: object) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (type(value) is float and math.isnan(value))


def _key(name: object) -> str:
    return str(name).strip().lower()


def _look_up(value: Any, path: str) -> Any:
    if isinstance(value, list):
        value = dict(enumerate(value))
    entries = {_key(name): item for name, item in value.items()} if isinstance(value, dict) else {}
    first, dot, rest = path.partition(".")
    return _look_up(entries.get(first), rest) if dot and path not in entries else entries.get(path)


def _leaves(row: Row) -> Iterator[str]:
    for name, value in row.items():
        nested = isinstance(value, dict) and "bytes" not in value
        yield from (f"{name}.{leaf}" for leaf in _leaves(value)) if nested else [str(name)]


def _holds_file(value: object) -> bool:
    """Embedded files would fill the memory, and cannot be sent to other ranks."""
    if isinstance(value, dict | list):
        return any(map(_holds_file, value.values() if isinstance(value, dict) else value))
    return isinstance(value, bytes | Encoded)
