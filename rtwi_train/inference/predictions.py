"""The file of predictions, as JSON Lines or CSV. It is made from the traces in a folder beside it."""

import csv
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from rtwi_train.core.errors import InputError
from rtwi_train.core.files import refuse_foreign, replacing, starts_like
from rtwi_train.core.question import Question
from rtwi_train.core.trace_files import read_groups
from rtwi_train.evaluation import folder
from rtwi_train.inference.answer import PLAIN_FIELDS, Answer
from rtwi_train.rtwi.voting import VoteOptions

COLUMNS = ("id", "images", "question", *PLAIN_FIELDS, "traces")
_CSV_HEADER = "\ufeff" + ",".join(COLUMNS) + "\r\n"  # without the byte order mark, Excel does not read UTF-8
_STARTS = {".jsonl": '{"id": ', ".csv": _CSV_HEADER}
# A spreadsheet runs a formula, and rewrites what looks like a date or a number: 3/4, 007, 1e5.
_NOT_KEPT = re.compile(r"\s*[=+\-@'].*|[\t\r].*|\.?\d[\d.,:/%eE+ -]*", re.DOTALL)
_PLAIN_NUMBER = re.compile(r"(?=.{,15}$)-?(0|[1-9]\d*)(\.\d*[1-9])?", re.ASCII)


def run_folder(out: Path) -> Path:
    """Where the traces go, from which a run continues."""
    return out.with_name(f"{out.name}.run")


def check_output(out: Path) -> None:
    """Refuse a name of no known format, and any file that an earlier run did not write."""
    if not (start := _STARTS.get(out.suffix.lower())):
        raise InputError(f"{out}: the name must end in {' or '.join(_STARTS)}")
    folder.check_folder(run_folder(out))
    has_run = bool(folder.read_manifest(run_folder(out)))
    refuse_foreign(out, lambda path: has_run and starts_like(path, re.escape(start.encode())))


def stored_answers(out: Path, questions: Sequence[Question], vote: VoteOptions) -> Iterator[Answer]:
    """Of the questions that the run has finished, in the order in which it did."""
    by_id, path = {question.id: question for question in questions}, run_folder(out) / folder.TRACES
    for traces in read_groups(path) if path.stat().st_size else ():
        yield Answer.of(by_id[str(traces[0].qid)], traces, vote)


def write_predictions(out: Path, questions: Sequence[Question], answers: Iterable[Answer]) -> None:
    """A row for each answer, in the order of the questions."""
    rows = {answer.question.id: _row(answer) for answer in answers}
    ordered = [rows[question.id] for question in questions if question.id in rows]
    if not ordered:
        return
    check_output(out)  # hours may have passed
    with replacing(out) as file:
        if out.suffix.lower() == ".csv":
            file.write(_CSV_HEADER)
            csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerows(map(_cell, row.values()) for row in ordered)
        else:
            file.writelines(json.dumps(row) + "\n" for row in ordered)


def _row(answer: Answer) -> dict[str, object]:
    question = answer.question
    images = [str(image) if isinstance(image, Path) else None for image in question.images]
    return {"id": question.id, "images": images, "question": question.question, **answer.record()}


def _cell(value: object) -> object:
    """A list as JSON, and an apostrophe before any text that a spreadsheet would not leave as it is."""
    if isinstance(value, str) and _NOT_KEPT.fullmatch(value) and not _PLAIN_NUMBER.fullmatch(value):
        return f"'{value}"
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list) else value
