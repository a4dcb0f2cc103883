"""An evaluation's folder: what was asked for, and the traces so far."""

import json
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from rtwi_train.errors import InputError
from rtwi_train.files import read_json, replacing

FORMAT_VERSION = 1
MANIFEST, TRACES, SUMMARY = "run.json", "traces.jsonl", "summary.json"


@contextmanager
def claim(folder: Path, shared: Mapping[str, Any], models: Mapping[str, Mapping[str, Any]]) -> Iterator[None]:
    """Hold the folder for a run with these settings. Models may be added to a run, but nothing may change."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise InputError(f"another evaluation is writing to {folder}") from None
    try:
        manifest = json.loads(json.dumps({"version": FORMAT_VERSION, "shared": shared, "models": models}))
        if (folder / TRACES).exists() and (folder / TRACES).stat().st_size:
            manifest["models"] = _earlier_models(folder, manifest) | manifest["models"]
        with replacing(folder / MANIFEST) as file:
            json.dump(manifest, file, indent=2)
        yield
    finally:
        lock.release()


def _earlier_models(folder: Path, manifest: dict[str, Any]) -> dict[str, Any]:
    if not (folder / MANIFEST).exists():
        raise InputError(
            f"{folder / TRACES} already exists, and no {MANIFEST} says how it was made; choose another folder"
        )
    earlier = read_json(folder / MANIFEST)
    if earlier.get("version") != FORMAT_VERSION:
        raise InputError(f"{folder / MANIFEST}: this release does not know its version; upgrade rtwi-train")
    pairs = [(earlier["shared"], manifest["shared"])]
    pairs += [(earlier["models"].get(name, own), own) for name, own in manifest["models"].items()]
    changes = {key: (old.get(key), new[key]) for old, new in pairs for key in new if old.get(key) != new[key]}
    if changes:
        hint = ". To add adapters beside an earlier base run, pass --no-base" * (pairs[0][0] == pairs[0][1])
        listed = "; ".join(f"{key} was {old!r:.60} and is now {new!r:.60}" for key, (old, new) in changes.items())
        raise InputError(f"{folder} already holds a run with other settings, so choose another folder: {listed}{hint}")
    return earlier["models"]


def recover(path: Path) -> tuple[set[tuple[str, str]], int]:
    """Cut off a question that was being written when a run was killed.

    Returns the (model, qid) pairs that are whole, and how many verdicts the judge still owes.
    """
    done: set[tuple[str, str]] = set()
    counts: Counter[tuple[str, str]] = Counter()
    owed = whole_bytes = 0
    with path.open("a+b") as file:
        file.seek(0)
        for number, line in enumerate(iter(file.readline, b""), 1):
            if not line.endswith(b"\n"):
                break
            try:
                row = json.loads(line)
                key, size = (row["model"], row["qid"]), row["group_size"]
                if counts and key not in counts:
                    raise ValueError
            except (ValueError, KeyError, TypeError):
                raise InputError(f"{path}, line {number}: not as the evaluation wrote it, so it cannot go on") from None
            counts[key] += 1
            owed += row.get("verdict") == "failed"
            if counts[key] == size:
                done.add(key)
                counts.clear()
                whole_bytes = file.tell()
    os.truncate(path, whole_bytes)
    return done, owed
