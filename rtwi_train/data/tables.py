"""Reading rows from JSON Lines, JSON, CSV, TSV, Parquet, folders and the Hub. Text cells stay exactly as typed."""

import csv
import glob
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from functools import reduce
from itertools import islice
from operator import getitem
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from rtwi_train.core.errors import InputError
from rtwi_train.core.files import read_json, reading
from rtwi_train.core.jsonl import MAX_LINE_CHARACTERS, parse_object, read_lines
from rtwi_train.data.images import Encoded

if TYPE_CHECKING:
    from datasets import Dataset

Row = dict[str, Any]
Table = Iterator[tuple[str, Row | ValueError]]  # where a row is, and the row or why it cannot be read
Split = TypeVar("Split")
IsHeader = Callable[[list[str]], bool]

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow")
MAX_TITLE_ROWS = 20
ARROW_BATCH = 64  # rows that are in memory at a time, with their images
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
        case ".parquet" | ".arrow":
            return arrow_table(str(path), path.suffix[1:].lower(), data_files=[glob.escape(str(path))])
    raise InputError(f"{path}: a question file ends in one of {', '.join(SUFFIXES)}")


def folder_files(folder: Path, split: str | None) -> list[Path]:
    """The shards of a folder, or an image folder's metadata, of one of the splits that `datasets` finds in it."""
    from datasets.data_files import DataFilesDict, get_data_patterns

    def tables(paths: Iterable[Path]) -> list[Path]:
        found = sorted(path for path in paths if path.suffix.lower() in SUFFIXES)
        return [path for path in found if path.stem == "metadata"] or found

    splits, base = {"train": tables(folder.glob("metadata.*"))}, str(folder.absolute())
    if not splits["train"]:
        with suppress(FileNotFoundError):  # it is empty
            named = DataFilesDict.from_patterns(get_data_patterns(base), base)
            splits = {str(name): tables(map(Path, paths)) for name, paths in named.items()}
    splits = {name: paths for name, paths in splits.items() if paths} or {"train": tables(folder.iterdir())}
    return _one_split(str(folder), splits, split)


def _one_split(place: str, splits: Mapping[str, Split], name: str | None) -> Split:
    if name not in splits and (name or len(splits) != 1):
        raise InputError(f"{place} has the splits {', '.join(splits)}; choose one, as in {place},split=NAME")
    return splits[name] if name else next(iter(splits.values()))


def as_floats(value: Any) -> Any:
    """JSON's fractions are read as Decimal, so that an answer stays as typed. Other data wants floats."""
    if isinstance(value, dict):
        return {name: as_floats(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(as_floats, value))
    return float(value) if isinstance(value, Decimal) else value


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
        skipped, delimiter = _find_header(list(islice(file, MAX_TITLE_ROWS)), is_header)
        file.seek(0)
        records = _records(path, islice(file, skipped, None), delimiter, skipped + 1)
        place, header = next(records, ("", []))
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


def _find_header(lines: list[str], is_header: IsHeader) -> tuple[int, str]:
    """Its line and its delimiter. If no line has known names, the first with the most cells."""
    candidates = [(number, delimiter) for number in range(len(lines)) for delimiter in ",\t;|"]
    cells = {
        (at, mark): next(csv.reader([lines[at]], delimiter=mark, skipinitialspace=True), []) for at, mark in candidates
    }
    widest = max(candidates, key=lambda key: sum(map(bool, cells[key])), default=(0, ","))
    return next((key for key in candidates if is_header(cells[key])), widest)


@dataclass(frozen=True, eq=False)
class Cell(Encoded):
    """An image in an Arrow table on disk."""

    column: Any
    path: tuple[int | str, ...]  # the row, then the way into its lists and structs

    def read(self) -> bytes:
        return reduce(getitem, self.path, self.column).as_py()


def arrow_table(place: str, path: str, **options: Any) -> Table:
    """Rows of `datasets.load_dataset`, or of a folder that `save_to_disk` wrote."""
    import datasets

    try:
        saved = is_saved_dataset(Path(path))
        dataset = datasets.load_from_disk(path) if saved else datasets.load_dataset(path, **options)
    except Exception as error:  # datasets has no common base class for its errors
        raise InputError(f"{place}: cannot be loaded: {error.__cause__ or error}") from None
    if saved or isinstance(dataset, dict):
        dataset = _one_split(place, dataset if isinstance(dataset, dict) else {"train": dataset}, options.get("split"))
    return _arrow_rows(place, dataset)


def is_saved_dataset(folder: Path) -> bool:
    return (folder / "state.json").is_file() or (folder / "dataset_dict.json").is_file()


def _arrow_rows(place: str, dataset: "Dataset") -> Table:
    """With embedded images left where they are."""
    from datasets import ClassLabel, Features

    table, features = dataset.data.table, dataset.features
    labels = {name: kind.names for name, kind in features.items() if isinstance(kind, ClassLabel)}
    binary = {name: table[name] for name in features if "binary" in str(table[name].type)}
    as_json = Features({name: kind for name, kind in features.items() if "Json(" in repr(kind) and name not in binary})
    for index, row in enumerate(row for batch in table.to_batches(ARROW_BATCH) for row in batch.to_pylist()):
        row |= {name: _lazy(row[name], column, (index,)) for name, column in binary.items()}
        row |= {name: names[row[name]] for name, names in labels.items() if row[name] in range(len(names))}
        row |= as_json.decode_example({name: row[name] for name in as_json}) if as_json else {}
        yield f"{place}, row {index + 1}", row


def _lazy(value: Any, column: Any, path: tuple[int | str, ...]) -> Any:
    if isinstance(value, list):
        return [_lazy(item, column, (*path, index)) for index, item in enumerate(value)]
    if isinstance(value, dict):
        return {name: _lazy(item, column, (*path, name)) for name, item in value.items()}
    return Cell(column, path) if value and isinstance(value, bytes) else value
