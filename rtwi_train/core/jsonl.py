"""Reading JSON Lines, with errors that name the file and the line."""

import json
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

from rtwi_train.core.errors import InputError
from rtwi_train.core.files import reading

MAX_LINE_CHARACTERS = 256 * 2**20

_decoder = cache(json.JSONDecoder)  # making one costs as much as reading a short line


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Every line that is not blank, with its number."""
    with reading(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_LINE_CHARACTERS:
                raise InputError(f"{path}, line {number}: longer than {MAX_LINE_CHARACTERS:,} characters")
            if not line.isspace():
                yield number, line


def parse_object(line: str, parse_number: Callable[[str], Any] | None = None) -> dict[str, Any]:
    try:
        row = _decoder(parse_float=parse_number).decode(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"not JSON ({error.msg}, column {error.pos + 1}); expected one object a line") from None
    except RecursionError:
        raise ValueError("JSON nested too deeply") from None
    if not isinstance(row, dict):
        raise ValueError(f"expected one JSON object a line, found a {type(row).__name__}")
    return row
