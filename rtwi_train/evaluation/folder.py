"""An evaluation's folder: what was asked for, and the traces so far."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rtwi_train.core.errors import InputError
from rtwi_train.core.files import naming, occupying, read_json, replacing

FORMAT_VERSION = 1
MANIFEST, TRACES, SUMMARY = "run.json", "traces.jsonl", "summary.json"
_SINCE_ADDED = {"max_cycles": 1, "min_cycles": 1}  # what a run that does not name them had

Key = tuple[str, str]  # model and qid


@contextmanager
def claim(folder: Path, shared: Mapping[str, Any], models: Mapping[str, Mapping[str, Any]]) -> Iterator[None]:
    """Hold the folder for a run with these settings. Models may be added to a run, but nothing may change."""
    with occupying(folder, "evaluation"):
        manifest = json.loads(json.dumps({"version": FORMAT_VERSION, "shared": shared, "models": models}))
        if any(path.stat().st_size for path in [*folder.glob(TRACES), *_shards(folder)]):
            manifest["models"] = _earlier_models(folder, manifest) | manifest["models"]
        with replacing(folder / MANIFEST) as file:
            json.dump(manifest, file, indent=2)
        yield


def _earlier_models(folder: Path, manifest: dict[str, Any]) -> dict[str, Any]:
    if not (folder / MANIFEST).exists():
        raise InputError(
            f"{folder / TRACES} already exists, and no {MANIFEST} says how it was made; choose another folder"
        )
    earlier = read_json(folder / MANIFEST)
    if earlier.get("version") != FORMAT_VERSION:
        raise InputError(f"{folder / MANIFEST}: this release does not know its version; upgrade rtwi-train")
    pairs = [(earlier["shared"], manifest["shared"])]
    pairs += [(_SINCE_ADDED | earlier["models"].get(name, own), own) for name, own in manifest["models"].items()]
    changes = {key: (old.get(key), new[key]) for old, new in pairs for key in new if old.get(key) != new[key]}
    if changes:
        hint = ". To add adapters beside an earlier base run, pass --no-base" * (pairs[0][0] == pairs[0][1])
        listed = "; ".join(f"{key} was {old!r:.60} and is now {new!r:.60}" for key, (old, new) in changes.items())
        raise InputError(f"{folder} already holds a run with other settings, so choose another folder: {listed}{hint}")
    return earlier["models"]


def trace_file(folder: Path, rank: int) -> Path:
    """Other ranks write files of their own, until `take_in_shards`."""
    return folder / (f"traces.rank-{rank}.part" if rank else TRACES)


def recover(folder: Path) -> tuple[set[Key], int]:
    """Gather the ranks' traces in one file, less any question that was being written when a run was killed.

    Returns the questions that are whole, and how many verdicts the judge still owes.
    """
    done: set[Key] = set()
    owed = whole_bytes = 0
    with (folder / TRACES).open("ab") as file:
        for key, lines, failed in _whole_questions(folder / TRACES):
            done.add(key)
            owed += failed
            whole_bytes += sum(map(len, lines))
        file.truncate(whole_bytes)
    owed += take_in_shards(folder, done)
    return done, owed


def take_in_shards(folder: Path, done: set[Key]) -> int:
    """Moves the other ranks' questions to the main file, and adds them to `done`. Returns their failed verdicts."""
    owed = 0
    for path in _shards(folder):
        with naming(folder / TRACES), (folder / TRACES).open("ab") as file:
            for key, lines, failed in _whole_questions(path):
                if key not in done:  # else it was taken in just before a kill
                    done.add(key)
                    owed += failed
                    file.writelines(lines)
            file.flush()
            os.fsync(file.fileno())
        path.unlink()
    return owed


def _shards(folder: Path) -> list[Path]:
    return sorted(folder.glob("traces.rank-*.part"))


def _whole_questions(path: Path) -> Iterator[tuple[Key, list[bytes], int]]:
    """Each one's key, its lines, and how many of its verdicts failed."""
    lines: list[bytes] = []
    current, failed = None, 0
    with path.open("rb") as file:
        for number, line in enumerate(iter(file.readline, b""), 1):
            if not line.endswith(b"\n"):
                break
            try:
                row = json.loads(line)
                key, size = (row["model"], row["qid"]), row["group_size"]
                if lines and key != current:
                    raise ValueError
            except (ValueError, KeyError, TypeError):
                raise InputError(f"{path}, line {number}: not as the evaluation wrote it, so it cannot go on") from None
            lines.append(line)
            current, failed = key, failed + (row.get("verdict") == "failed")
            if len(lines) == size:
                yield key, lines, failed
                lines, failed = [], 0
