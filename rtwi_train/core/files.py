"""Small files, read with clear errors and written whole or not at all."""

import json
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from rtwi_train.core.errors import InputError


@contextmanager
def reading(path: Path, newline: str | None = None) -> Iterator[TextIO]:
    try:
        with path.open(encoding="utf-8-sig", newline=newline) as file:
            yield file
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not UTF-8 text ({error.reason}); save it as UTF-8") from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def read_json(path: Path, **options: Any) -> Any:
    with reading(path) as file:
        try:
            return json.load(file, **options)
        except json.JSONDecodeError as error:
            hint = "; if it has one object a line, name it .jsonl" if error.msg == "Extra data" else ""
            raise InputError(f"{path}, line {error.lineno}: not JSON ({error.msg}){hint}") from None
        except RecursionError:
            raise InputError(f"{path}: JSON nested too deeply") from None


def json_object(path: Path) -> dict[str, Any]:
    """The object in a JSON file. Empty if the file is missing or holds anything else."""
    try:
        content = read_json(path)
    except ValueError:
        return {}
    return content if isinstance(content, dict) else {}


def starts_like(path: Path, pattern: bytes) -> bool:
    """Whether the start of a file matches a regular expression."""
    with path.open("rb") as file:
        return bool(re.match(pattern, file.read(4096), re.DOTALL))


def refuse_foreign(path: Path, is_ours: Callable[[Path], bool]) -> None:
    """Call before writing `path`. Whatever has that name already must be a file that `is_ours` recognises."""
    if os.path.lexists(path) and not (path.is_file() and is_ours(path)):
        raise InputError(f"{path} already exists, and this command did not write it; move it, or choose another folder")


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """The error of a failed write, as on a full disk, names no file by itself."""
    try:
        yield
    except OSError as error:
        error.filename = error.filename or str(path)
        raise


@contextmanager
def drafting(path: Path) -> Iterator[Path]:
    """Where to write a file or folder that takes the name `path` only once it is complete."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with naming(path):
            yield draft
        publish(draft, path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        draft.unlink(missing_ok=True)


@contextmanager
def replacing(path: Path) -> Iterator[TextIO]:
    """`drafting`, for a text file."""
    with drafting(path) as draft, draft.open("w", encoding="utf-8", errors="replace") as file:
        yield file


def write_json(path: Path, content: object) -> None:
    with replacing(path) as file:
        json.dump(content, file, indent=2)


def checkpoints_with(run: Path, name: str) -> list[Path]:
    """A training run's checkpoints that hold a file of this name, in step order."""
    found = (path.parent for path in run.glob(f"checkpoint-[0-9]*/{name}"))
    return sorted(found, key=lambda path: (len(path.name), path.name))


def absolute(name: str) -> str:
    """A model's or adapter's name that holds in any working directory. A Hub id stays as it is."""
    return str(Path(name).resolve()) if Path(name).is_dir() else name


@contextmanager
def occupying(folder: Path, work: str) -> Iterator[None]:
    """Keep other processes from doing the same work in the same folder."""
    from filelock import FileLock, Timeout  # here, because every command imports this file

    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise InputError(f"another {work} is writing to {folder}") from None
    try:
        yield
    finally:
        lock.release()


def publish(draft: Path, path: Path) -> None:
    """Give a finished file or folder its name, once it is on the disk."""
    for part in [*draft.rglob("*"), draft]:
        descriptor = os.open(part, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    draft.replace(path)
