"""The file of predictions, as JSON Lines or CSV. It is made from the traces in a folder beside it."""

import calendar
import csv
import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from rtwi_train.core.errors import InputError
from rtwi_train.core.files import replacing
from rtwi_train.core.question import Question
from rtwi_train.core.trace_files import read_groups
from rtwi_train.evaluation import folder
from rtwi_train.inference.answer import PLAIN_FIELDS, Answer
from rtwi_train.rtwi.voting import VoteOptions

COLUMNS = ("id", "images", "question", *PLAIN_FIELDS, "traces")
_CSV_HEADER = "\ufeff" + ",".join(COLUMNS) + "\r\n"  # without the byte order mark, Excel does not read UTF-8
_DIGESTS = "output.sha256"  # in the run's folder: a line for each version of the file that the run wrote
# A spreadsheet runs a formula, and rewrites what looks like a truth value, a number, a date or a time.
_WORDS_IN_VALUES = "|".join([*calendar.month_name[1:], *calendar.month_abbr[1:], "sept", "am", "pm", "e", "t"])
_VALUE = rf"(?=.*\d)(?:[\d\s.,:/%+()$€£¥₹-]|(?:{_WORDS_IN_VALUES})(?![a-z]))+"
_NOT_KEPT = re.compile(rf"\s*[=+\-@'].*|[\t\r].*|true|false|{_VALUE}", re.DOTALL | re.IGNORECASE)
_PLAIN_NUMBER = re.compile(r"(?=.{,15}$)-?(0|[1-9]\d*)(\.\d*[1-9])?", re.ASCII)


def run_folder(out: Path) -> Path:
    """Where the traces go, from which a run continues."""
    return out.with_name(f"{out.name}.run")


def check_output(out: Path) -> None:
    """Refuse a name of no known format, and any file that is not as an earlier run wrote it."""
    if out.suffix.lower() not in (".jsonl", ".csv"):
        raise InputError(f"{out}: the name must end in .jsonl or .csv")
    folder.check_folder(run_folder(out))
    digests = run_folder(out) / _DIGESTS
    if os.path.lexists(out) and not (out.is_file() and digests.exists() and _digest(out) in digests.read_text()):
        raise InputError(f"{out} was edited, or this command did not write it; move it, and run the command again")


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
        file.flush()
        # Before the file takes its name, so that a kill in between leaves one that is known.
        with (run_folder(out) / _DIGESTS).open("a") as digests:
            print(_digest(Path(file.name)), file=digests)


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _row(answer: Answer) -> dict[str, object]:
    question = answer.question
    images = [str(image) if isinstance(image, Path) else None for image in question.images]
    return {"id": question.id, "images": images, "question": question.question, **answer.record()}


def _cell(value: object) -> object:
    """A list as JSON, and an apostrophe before any text that a spreadsheet would not leave as it is."""
    if isinstance(value, str) and _NOT_KEPT.fullmatch(value) and not _PLAIN_NUMBER.fullmatch(value):
        return f"'{value}"
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list) else value
