"""From the name of a source to its questions."""

import glob
import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import chdir
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, TypeGuard, get_type_hints

from rtwi_train.core.errors import InputError
from rtwi_train.core.files import read_json, write_json
from rtwi_train.core.question import Question
from rtwi_train.data.benchmarks import BENCHMARKS
from rtwi_train.data.choice import Choice
from rtwi_train.data.columns import UNLABELLED_HINT, Columns
from rtwi_train.data.pairs import Pairs
from rtwi_train.data.rows import Reading
from rtwi_train.data.signs import Signs
from rtwi_train.data.tables import SUFFIXES, arrow_table, folder_files, is_saved_dataset, read_table

DataSource = str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | Iterable[Question | Mapping[str, Any]]

BUILT_IN = {"signs": Signs, "pairs": Pairs, "choice": Choice}
MAX_PROBLEMS_SHOWN = 20
ORIGIN_FILE = "data.json"


def load_questions(
    source: DataSource, columns: Sequence[str] = (), skip_bad_rows: bool = False, unlabelled: bool = False
) -> list[Question]:
    """Bad rows are an error, unless they are to be skipped or belong to a benchmark; then they are reported.

    A row without an answer is bad, unless `unlabelled` allows it. Its question's answer is then empty.
    """
    if _are_several(source):
        return list(_joined([load_questions(part, columns, skip_bad_rows, unlabelled) for part in source]).values())
    reading = read_source(source, columns, unlabelled)
    problems = reading.problems[:MAX_PROBLEMS_SHOWN]
    if hidden := len(reading.problems) - len(problems):
        problems.append(f"and {hidden} more; `rtwi data` lists them all")
    if problems and not (reading.questions and (skip_bad_rows or is_published_flaw(source, reading))):
        raise InputError("\n".join(problems))
    if problems:
        print(f"Leaving out {len(reading.problems)} bad rows:", *problems, sep="\n", file=sys.stderr)
    if 0 < (text_only := sum(item.image is None for item in reading.questions.values())) < len(reading.questions):
        print(
            f"{text_only:,} of {len(reading.questions):,} rows have no image, and are asked as text.", file=sys.stderr
        )
    return list(reading.questions.values())


def _are_several(source: object) -> TypeGuard[Sequence[str | os.PathLike[str]]]:
    return isinstance(source, list | tuple) and bool(source) and isinstance(source[0], str | os.PathLike)


def _joined(parts: Sequence[Iterable[Question]]) -> dict[str, Question]:
    """The ids of every source but the first start with its number, as in `2/17`."""
    joined = {question.id: question for question in parts[0]}
    for number, part in enumerate(parts[1:], 2):
        for question in part:
            if (name := f"{number}/{question.id}") in joined:
                raise InputError(f"the id {name!r} is used twice; put the sources in another order")
            joined[name] = replace(question, id=name, cluster=question.cluster and f"{number}/{question.cluster}")
    return joined


def is_published_flaw(source: DataSource, reading: Reading) -> bool:
    """A published set may have a few broken rows, which users cannot mend. More than that is a broken copy."""
    few = len(reading.problems) <= max(1, len(reading.questions) // 100)
    return _split(source)[0] in BENCHMARKS and few and bool(reading.questions)


def read_source(source: DataSource, columns: Sequence[str] = (), unlabelled: bool = False) -> Reading:
    """From files, `NAME[:FOLDER]` of a benchmark, `hub:ID[,name=value]`, a built-in task likewise, or rows."""
    kind, argument = _split(source)
    reading, names = Reading(), Columns(columns, unlabelled)
    described = str(source) if isinstance(source, str | os.PathLike) else "the data set"
    if kind in BUILT_IN:
        questions = BUILT_IN[kind](**_options(kind, argument, get_type_hints(BUILT_IN[kind]))).questions()
        if not unlabelled and not all(question.answer for question in questions):
            raise InputError(f"{source} has rows without an answer. {UNLABELLED_HINT}")
        reading.questions = {question.id: question for question in questions}
    elif kind == "hub":
        name, _, rest = argument.partition(",")
        options = _options(kind, rest, dict.fromkeys(("config", "split", "revision"), str))
        reading.add(arrow_table(f"hub:{name}", name, name=options.pop("config", None), **options), Path(name), names)
    elif kind in BENCHMARKS:
        _read_benchmark(kind, Path(argument).expanduser() if argument else None, reading)
    elif isinstance(source, str | os.PathLike):
        _read_files(os.fspath(source), reading, names)
    else:
        rows = (vars(row) if isinstance(row, Question) else dict(row) for row in _undecoded(source))
        reading.add(((f"row {index}", row) for index, row in enumerate(rows)), Path(), names)
    names.check_schema(described)
    if not reading.questions:
        causes = {problem.rpartition(": its options")[2] for problem in reading.problems}
        if len(causes) == 1 < len(reading.problems):
            raise InputError(f"{reading.problems[0]}. The same goes for all {len(reading.problems):,} rows")
        if not causes:
            raise InputError(f"{described} holds no questions")
    return reading


def _read_files(source: str, reading: Reading, names: Columns) -> None:
    """A file, a glob of files, or `FOLDER[,split=NAME]`."""
    name, _, split = source.partition(",split=")
    if is_saved_dataset(folder := Path(name).expanduser()):
        return reading.add(arrow_table(name, str(folder), split=split or None), folder, names)
    if folder.is_dir():
        paths = folder_files(folder, split or None)
    elif (path := Path(source).expanduser()).is_file() or (path.suffix and not re.search(r"[*?[]", source)):
        paths = [path]
    else:
        paths = [path for path in map(Path, sorted(glob.glob(str(path), recursive=True))) if path.is_file()]
    if not paths:
        raise InputError(
            f"{source} is not a question file ({', '.join(SUFFIXES)}), nor a folder or glob of them. For a benchmark "
            f"write NAME or NAME:FOLDER, with a name from {', '.join(BENCHMARKS)}; for a data set on the Hub, hub:ID"
        )
    for path in paths:
        reading.add(read_table(path, names.is_header), path.parent, names)


def _split(source: DataSource) -> tuple[str, str]:
    kind, _, argument = source.partition(":") if isinstance(source, str) else ("", "", "")
    return kind.lower(), argument


def _options(kind: str, text: str, types: Mapping[str, type]) -> dict[str, Any]:
    given = {}
    for pair in filter(None, text.split(",")):
        name, _, value = (part.strip() for part in pair.partition("="))
        try:
            given[name] = types[name](value)
        except (KeyError, ValueError):
            raise InputError(f"{kind}: cannot read {pair!r}; write name=value, of {', '.join(types)}") from None
    return given


def _read_benchmark(name: str, folder: Path | None, reading: Reading) -> None:
    for part in BENCHMARKS[name]:
        part.read(name, folder, reading)
    found, published = len(reading.questions) + len(reading.problems), sum(part.rows or 0 for part in BENCHMARKS[name])
    if published and found != published:
        print(f"This copy of {name} has {found:,} rows; the published one has {published:,}.", file=sys.stderr)


def _undecoded(rows: Any) -> Any:
    """A `datasets.Dataset` would decode every image as it is read, and we would then hold them all."""
    for name, feature in getattr(rows, "features", {}).items():
        if type(item := getattr(feature, "feature", feature)).__name__ == "Image":  # one, or a list of them
            undecoded = replace(item, decode=False)
            rows = rows.cast_column(name, undecoded if item is feature else replace(feature, feature=undecoded))
    return rows


@dataclass(frozen=True)
class Origin:
    """How a run's questions were named, kept beside its traces so that a report can show their images."""

    source: str | list[str]
    columns: Sequence[str]
    directory: str

    @classmethod
    def of(cls, source: DataSource | None, columns: Sequence[str] = ()) -> "Origin | None":
        if _are_several(source):
            return cls(list(map(str, source)), list(columns), os.getcwd())
        return cls(str(source), list(columns), os.getcwd()) if isinstance(source, str | os.PathLike) else None

    @classmethod
    def load(cls, folder: Path) -> "Origin | None":
        return cls(**read_json(folder / ORIGIN_FILE)) if (folder / ORIGIN_FILE).exists() else None

    def save(self, folder: Path) -> None:
        write_json(folder / ORIGIN_FILE, asdict(self))

    def questions(self) -> dict[str, Question]:
        with chdir(self.directory):
            sources = [self.source] if isinstance(self.source, str) else self.source
            readings = [read_source(source, self.columns, unlabelled=True) for source in sources]
            return _joined([reading.questions.values() for reading in readings])
