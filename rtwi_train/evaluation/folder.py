"""An evaluation's folder: what was asked for, and the traces so far."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tqdm import tqdm

from rtwi_train.core.errors import InputError, refuse_changes
from rtwi_train.core.files import absolute, json_object, naming, occupying, refuse_foreign, starts_like, write_json
from rtwi_train.core.question import Question
from rtwi_train.core.settings import Settings
from rtwi_train.data import ORIGIN_FILE
from rtwi_train.data.fingerprints import question_digest, questions_digest

FORMAT_VERSION = 1
MANIFEST, TRACES, SUMMARY, REPORT = "run.json", "traces.jsonl", "summary.json", "report.html"
_TRACE_START = b'{"version":'

Key = tuple[str, str]  # model and qid
Json = dict[str, Any]


def is_ours(path: Path) -> bool:
    """Whether an existing file is what an evaluation writes under that name. Its content tells."""
    if path.name == REPORT:
        return starts_like(path, rb"<!doctype html>.*: rtwi-train report</title>")
    if path.name == MANIFEST:
        return json_object(path).keys() >= {"version", "shared", "models"}
    if path.name == ORIGIN_FILE:
        return json_object(path).keys() >= {"source", "columns", "directory"}
    if not is_ours(path.with_name(MANIFEST)):
        return False
    if path.name == SUMMARY:
        return {isinstance(entry, dict) and "intervals" in entry for entry in json_object(path).values()} == {True}
    return True  # a trace file, whose lines are checked as they are read


def check_folder(folder: Path) -> None:
    """Refuse a folder in which an evaluation would write over a file that is not its own."""
    for path in [*(folder / name for name in (MANIFEST, ORIGIN_FILE, SUMMARY, REPORT, TRACES)), *_shards(folder)]:
        refuse_foreign(path, is_ours)


def read_manifest(folder: Path) -> Json:
    """The content of run.json; empty if the folder holds no evaluation."""
    manifest = json_object(folder / MANIFEST) if is_ours(folder / MANIFEST) else {}
    if manifest and manifest["version"] != FORMAT_VERSION:
        raise InputError(f"{folder / MANIFEST}: this release does not know its version; upgrade rtwi-train")
    return manifest


def stored_name(folder: Path, name: str, adapter: str | None, control: str | None = None) -> str:
    """The name that a model already has in the folder, however its adapter was spelt then; else `name`."""
    models, wanted = read_manifest(folder).get("models", {}), (adapter and absolute(adapter), control)
    same = (stored for stored, model in models.items() if (model["adapter"], model["control"]) == wanted)
    return name if name in models else next(same, name)


@contextmanager
def claim(folder: Path, shared: Json, models: Mapping[str, Json], questions: Sequence[Question]) -> Iterator[set[Key]]:
    """Hold the folder for a run, and give its finished questions. Nothing that those depend on may have changed."""
    shown = tqdm(questions, "Reading the images", unit="question", delay=2)
    digests = {question.id: question_digest(question) for question in shown}
    manifest = json.loads(json.dumps({"version": FORMAT_VERSION, "shared": shared, "models": models}))
    with occupying(folder, "evaluation"):
        done = {key for path in [*folder.glob(TRACES), *_shards(folder)] for key, _ in _whole_questions(path)}
        if done:
            earlier, started = read_manifest(folder), {name for name, _ in done}
            defaults = vars(Settings())  # a setting that is newer than the run was at its default
            kept = {name: defaults | model for name, model in earlier["models"].items() if name in started}
            problem = f"{folder} already holds a run with other settings, so choose another folder"
            if "questions" in earlier:  # each has a digest, so the unfinished ones are free to change
                _refuse_changed_questions({qid for _, qid in done}, earlier["questions"], digests, problem)
            else:  # an older folder has one digest for all
                refuse_changes(earlier["shared"], {"questions": questions_digest(questions)}, problem)
            refuse_changes({"grader": None} | earlier["shared"], manifest["shared"], problem)
            for name, model in manifest["models"].items():
                hint = "" if model["adapter"] or len(models) == 1 else ", or pass --no-base to add only the adapters"
                refuse_changes(kept.get(name, {}), model, f"{problem}{hint}. For {name}")
            manifest["models"] = kept | manifest["models"]
        write_json(folder / MANIFEST, manifest | {"questions": digests})
        recover(folder)
        yield done


def _refuse_changed_questions(finished: set[str], old: Mapping[str, str], new: Mapping[str, str], problem: str) -> None:
    if changed := sorted(qid for qid in finished if qid not in new or old.get(qid) != new[qid]):
        raise InputError(
            f"{problem}: {len(changed)} finished questions are missing, or their text or image has changed "
            f"(the first has id {changed[0]!r})"
        )


def trace_file(folder: Path, rank: int) -> Path:
    """Other ranks write files of their own, until `take_in_shards`."""
    return folder / (f"traces.rank-{rank}.part" if rank else TRACES)


def recover(folder: Path) -> None:
    """Gather the ranks' traces in one file, less any question that was being written when a run was killed."""
    with (folder / TRACES).open("ab") as file:
        sizes = [(key, len(lines)) for key, lines in _whole_questions(folder / TRACES)]
        file.truncate(sum(size for _, size in sizes))
    take_in_shards(folder, {key for key, _ in sizes})


def take_in_shards(folder: Path, present: set[Key]) -> None:
    """Move the other ranks' questions to the main file, but for those `present`: a kill can leave them in both."""
    for path in _shards(folder):
        with naming(folder / TRACES), (folder / TRACES).open("ab") as file:
            file.writelines(lines for key, lines in _whole_questions(path) if key not in present)
            file.flush()
            os.fsync(file.fileno())
        path.unlink()


def _shards(folder: Path) -> list[Path]:
    return sorted(folder.glob("traces.rank-*.part"))


def _whole_questions(path: Path) -> Iterator[tuple[Key, bytes]]:
    """Each one's key and lines. The last line may have been cut short, or left as zeros by a power cut."""
    lines: list[bytes] = []
    current = None
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if not line.endswith(b"\n") and _TRACE_START.startswith(line.rstrip(b"\0")[: len(_TRACE_START)]):
                break
            try:
                row = json.loads(line)
                key, size = (row["model"], row["qid"]), row["group_size"]
                if not size or (lines and key != current):
                    raise ValueError
            except (ValueError, KeyError, TypeError):
                raise InputError(f"{path}, line {number}: not as the evaluation wrote it, so it cannot go on") from None
            lines.append(line)
            current = key
            if len(lines) == size:
                yield key, b"".join(lines)
                lines = []
