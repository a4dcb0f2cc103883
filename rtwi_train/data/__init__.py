"""Where questions come from."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from rtwi_train.data.rows import questions_from_rows, read_question_file
from rtwi_train.data.signs import Signs
from rtwi_train.errors import InputError
from rtwi_train.question import Question

DataSource = str | os.PathLike[str] | Iterable[Question | Mapping[str, Any]]


def load_questions(source: DataSource) -> list[Question]:
    """Questions from `signs[:name=value,...]`, a JSON Lines file, or rows."""
    if isinstance(source, str) and source.partition(":")[0] == "signs":
        return Signs.parse(source.partition(":")[2]).questions()
    if isinstance(source, str | os.PathLike):
        name, questions = str(source), read_question_file(Path(source))
    else:
        name, questions = "the data set", questions_from_rows(source)
    if not questions:
        raise InputError(f"{name} holds no questions")
    return questions
