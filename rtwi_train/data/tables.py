"""Reading rows from JSON Lines, JSON, CSV, TSV, Parquet and the Hub. Text cells stay exactly as typed."""

import csv
import glob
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
        reader = csv.reader(islice(file, skipped, None), delimiter=delimiter, strict=True, skipinitialspace=True)
        line = skipped + 1
        try:
            header = [name.strip() for name in next(reader)]
            if repeated := [name for name in header if name and header.count(name) > 1]:
                raise InputError(f"{path}, line {line}: two columns are named {repeated[0]}")
            line += reader.line_num
            for cells in reader:
                if any(cell.strip() for cell in cells[len(header) :]):
                    yield (
                        f"{path}, line {line}",
                        ValueError(f"more cells than the {len(header)} columns; quote its text"),
                    )
                elif any(cell.strip() for cell in cells) and [cell.strip() for cell in cells] != header:
                    yield f"{path}, line {line}", dict(zip(header, cells, strict=False))
                line = skipped + reader.line_num + 1
        except csv.Error as error:
            raise InputError(f"{path}, line {line}: its quotation marks do not pair up ({error})") from None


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
