"""Reading rows from JSON Lines, JSON, CSV, TSV, Parquet and the Hub. Text cells stay exactly as typed."""

import csv
import glob
import re
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import Any

from rtwi_train.core.errors import InputError
from rtwi_train.core.files import read_json, reading
from rtwi_train.core.jsonl import MAX_LINE_CHARACTERS, parse_object, read_lines
from rtwi_train.data.images import Encoded

Row = dict[str, Any]
Table = Iterator[tuple[str, Row | ValueError]]  # where a row is, and the row or why it cannot be read
IsHeader = Callable[[list[str]], bool]

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
MAX_TITLE_ROWS = 20
_IMAGE_NAME = re.compile(r".{1,4096}\.(jpe?g|png|webp|tiff?|gif|bmp|avif)\s*", re.IGNORECASE)


def read_table(path: Path, is_header: IsHeader = lambda cells: len(cells) > 2) -> Table:
    if not path.is_file():
        raise InputError(f"{path}: No such file")
    match path.suffix.lower():
        case ".jsonl" | ".ndjson":
            return _json_lines(path)
        case ".json":
            return _json(path)
        case ".csv" | ".tsv":
            return _delimited(path, is_header)
        case ".parquet":
            return arrow_table(str(path), "parquet", data_files=[glob.escape(str(path))], split="train")
    raise InputError(f"{path}: a question file ends in one of {', '.join(SUFFIXES)}")


def _json_lines(path: Path) -> Table:
    for number, line in read_lines(path):
        try:
            yield f"{path}, line {number}", parse_object(line, Decimal)  # Decimal keeps 1.50 as it was typed
        except ValueError as error:
            yield f"{path}, line {number}", error


def _json(path: Path) -> Table:
    """A list of rows, an object that holds one such list, or an object of rows by id."""
    content = read_json(path, parse_float=Decimal)
    if isinstance(content, dict) and content and all(isinstance(row, dict) for row in content.values()):
        lists = [[row if "id" in map(str.lower, row) else {"id": key, **row} for key, row in content.items()]]
    else:
        values = content.values() if isinstance(content, dict) else [content]
        lists = [rows for rows in values if isinstance(rows, list) and any(isinstance(row, dict) for row in rows)]
    if len(lists) != 1 and content != []:
        raise InputError(f"{path}: expected one list of rows, or an object of rows by id")
    for number, row in enumerate(lists[0] if lists else [], 1):
        yield f"{path}, row {number}", row if isinstance(row, dict) else ValueError("not a JSON object")


def _delimited(path: Path, is_header: IsHeader) -> Table:
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    with reading(path, newline="") as file:
        skipped, delimiter = _find_header(path, list(islice(file, MAX_TITLE_ROWS)), is_header)
        file.seek(0)
        records = _records(path, islice(file, skipped, None), delimiter, skipped + 1)
        place, header = next(records)
        header = [name.strip() for name in header]
        if repeated := [name for name in header if name and header.count(name) > 1]:
            raise InputError(f"{place}: two columns are named {repeated[0]}")
        for place, cells in records:
            if any(cell.strip() for cell in cells[len(header) :]):
                yield place, ValueError(f"more cells than the {len(header)} columns; quote its text")
            elif any(cell.strip() for cell in cells) and [cell.strip() for cell in cells] != header:
                yield place, dict(zip(header, cells, strict=False))


def _records(path: Path, lines: Iterator[str], delimiter: str, number: int) -> Iterator[tuple[str, list[str]]]:
    """Each record's place and cells. Tab-separated files are often not quoted, so there a stray `"` is text."""
    unread, width = deque[str](), 0

    def read_into(taken: list[str]) -> Iterator[str]:
        while line := unread.popleft() if unread else next(lines, ""):
            taken.append(line)
            yield line

    while True:
        taken: list[str] = []
        try:
            cells = next(csv.reader(read_into(taken), delimiter=delimiter, strict=True, skipinitialspace=True), [])
            if len(taken) > 1 and _joins_rows(taken, cells, delimiter, width):
                raise csv.Error(f"they join {len(taken)} lines that look like rows")
        except csv.Error as error:
            if delimiter != "\t" or len(cells := taken[0].rstrip("\r\n").split("\t")) != width:
                raise InputError(
                    f"{path}, line {number}: its quotation marks do not pair up ({error}). Put a cell that holds one "
                    'in quotation marks and double it, as in "15"" wide"; or save the file as JSON Lines'
                ) from None
            unread.extendleft(reversed(taken[1:]))
            del taken[1:]
        if not taken:
            return
        yield f"{path}, line {number}", cells
        number, width = number + len(taken), width or len(cells)


def _joins_rows(lines: list[str], cells: list[str], delimiter: str, width: int) -> bool:
    """Whether a quoted cell of several lines is more likely rows between two stray quotation marks."""
    parts = (
        part for cell in cells if "\n" in cell and delimiter in cell for part in re.split(f"[{delimiter}\n]", cell)
    )
    if any(map(_IMAGE_NAME.fullmatch, parts)):
        return True
    return not any(map(_IMAGE_NAME.fullmatch, cells)) and all(
        line.count(delimiter) == width - 1 for line in lines if line.strip()
    )


def _find_header(path: Path, lines: list[str], is_header: IsHeader) -> tuple[int, str]:
    for number, line in enumerate(lines):
        for delimiter in ",\t;|":
            if is_header(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])):
                return number, delimiter
    raise InputError(
        f"{path}: no header with an image, a question and an answer column. The file starts "
        f"{''.join(lines[:1]).strip()!r:.120}; name other columns as in --columns question=prompt, "
        "or give image=none for a text-only model"
    )


@dataclass(frozen=True, eq=False)
class Cell(Encoded):
    """An image in an Arrow table on disk."""

    column: Any
    row: int

    def read(self) -> bytes:
        value = self.column[self.row].as_py()
        value = value[0] if isinstance(value, list) else value
        return value["bytes"] if isinstance(value, dict) else value


def arrow_table(place: str, *arguments: str, **options: Any) -> Table:
    """Rows of `datasets.load_dataset`, with embedded images left where they are."""
    import datasets

    try:
        dataset = datasets.load_dataset(*arguments, **options)
    except Exception as error:  # datasets has no common base class for its errors
        raise InputError(f"{place}: cannot be loaded: {error.__cause__ or error}") from None
    if isinstance(dataset, datasets.DatasetDict):
        if len(dataset) != 1:
            raise InputError(f"{place} has the splits {', '.join(dataset)}; choose one, as in {place},split=NAME")
        [dataset] = dataset.values()
    labels = {name: kind for name, kind in dataset.features.items() if isinstance(kind, datasets.ClassLabel)}
    columns = {name: dataset.data.column(name) for name in dataset.column_names}
    for index in range(len(dataset)):
        row = {name: _lazy(column[index].as_py(), Cell(column, index)) for name, column in columns.items()}
        named = {name: kind.names[row[name]] for name, kind in labels.items() if row[name] in range(len(kind.names))}
        yield f"{place}, row {index + 1}", row | named


def _lazy(value: Any, cell: Cell) -> Any:
    if isinstance(value, list) and len(value) == 1:
        return [_lazy(value[0], cell)]
    if isinstance(value, dict) and "bytes" in value:
        return cell if value["bytes"] else value.get("path")
    return cell if isinstance(value, bytes) else value
