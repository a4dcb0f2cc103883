"""Telling our files from the user's, which are never replaced or deleted. A manifest lists what we wrote."""

import re
from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

from transformers import ProcessorMixin

from rtwi_train.core.errors import InputError
from rtwi_train.core.files import checkpoints_with, publish, read_json, refuse_foreign, write_json
from rtwi_train.core.settings import FILE_NAME as SETTINGS
from rtwi_train.core.trace import Trace
from rtwi_train.core.trace_files import read_traces, save_traces
from rtwi_train.data import ORIGIN_FILE, Origin
from rtwi_train.data.fingerprints import file_digest

MANIFEST, STATE, MODEL_CARD = ".rtwi_files.json", "trainer_state.json", "README.md"
# What a run writes into its folder, besides checkpoints and the processor's files.
ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors", "ref/adapter_*")
MODEL_FILES = ("config.json", "generation_config.json", "model*.safetensors*")
RUN_FILES = (STATE, SETTINGS, "training_args.bin", "confidence/weights.safetensors", "confidence/optimizer.pt")
LOG_FILES = ("traces/step-*.jsonl", f"traces/{ORIGIN_FILE}", "eval/step-*.jsonl")


def refuse_users_files(folder: Path, processor: ProcessorMixin, has_adapter: bool) -> None:
    """Before a run starts: nothing of the user's may be where the run will write."""
    with TemporaryDirectory() as scratch:
        processor.save_pretrained(scratch)
        saved = [*_files_in(Path(scratch)), *RUN_FILES, *(ADAPTER_FILES if has_adapter else MODEL_FILES)]
    taken = _not_ours(folder, (str(path.relative_to(folder)) for pattern in saved for path in folder.glob(pattern)))
    taken += [str(path.relative_to(folder)) for name in LOG_FILES for path in folder.glob(name) if not _is_log(path)]
    taken += {parent for name in (*saved, *LOG_FILES) if (folder / (parent := name.rpartition("/")[0])).is_file()}
    if taken:
        raise InputError(f"{_in_the_way(folder, taken)}. Move them, or choose another output_dir")


def publish_save(drafts: Path, folder: Path) -> None:
    """Moves a checkpoint, or a model's files, into `folder`. A model card gives way to the user's README."""
    if _not_ours(folder, [MODEL_CARD]):
        (drafts / MODEL_CARD).unlink(missing_ok=True)
    checkpoint = next(drafts.glob("checkpoint-*"), None)
    # Weights go last, so that a folder with weights has everything.
    files = sorted(_files_in(checkpoint or drafts), key=lambda name: (name.endswith(".safetensors"), "/" not in name))
    names = [checkpoint.name] if checkpoint else files
    if taken := _not_ours(folder, names):
        aside = drafts.replace(mkdtemp(prefix="saved-", dir=folder))
        raise InputError(f"{_in_the_way(folder, taken)}. They are untouched, and the save is in {aside} instead")
    # The manifest goes first and lists both versions of a file, since a kill may leave either.
    source, target = checkpoint or drafts, checkpoint or folder
    digests = {name: [file_digest(path) for path in (target / name, source / name) if path.is_file()] for name in files}
    write_json(target / MANIFEST, {"version": 1, "files": _manifest(target) | digests})
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        publish(drafts / name, folder / name)


def is_untouched(checkpoint: Path, newest: Path) -> bool:
    """Whether it holds only what we wrote. One without a manifest may hold only the kinds of file that `newest` has."""
    if _manifest(checkpoint):
        return not _not_ours(checkpoint, _files_in(checkpoint))
    held, expected = ({re.sub(r"\d", "", name) for name in _files_in(path)} for path in (checkpoint, newest))
    return held <= expected


def save_log(path: Path, traces: Iterable[Trace], origin: Origin | None = None) -> None:
    """Save a step's traces. `origin` lets the report show their images."""
    refuse_foreign(path, _is_log)
    save_traces(path, traces)
    if origin:
        refuse_foreign(path.with_name(ORIGIN_FILE), _is_log)
        origin.save(path.parent)


def _not_ours(folder: Path, names: Iterable[str]) -> list[str]:
    """Those that exist, but that we did not write or that were edited since."""
    manifest = _manifest(folder)

    def is_ours(name: str, path: Path) -> bool:
        if name in manifest:
            return path.is_file() and file_digest(path) in manifest[name]
        if path.is_dir():
            return not any(path.iterdir())
        # The first release wrote no manifest. Its settings file marks a model that it saved.
        is_old_model = SETTINGS not in manifest and (folder / SETTINGS).exists()
        return (is_old_model and name != MODEL_CARD) or (name == STATE and bool(checkpoints_with(folder, SETTINGS)))

    return [name for name in names if (folder / name).exists() and not is_ours(name, folder / name)]


def _is_log(path: Path) -> bool:
    try:
        return bool(Origin.load(path.parent) if path.name == ORIGIN_FILE else next(read_traces(path), None))
    except (InputError, TypeError):
        return False


def _manifest(folder: Path) -> dict[str, list[str]]:
    return read_json(folder / MANIFEST)["files"] if (folder / MANIFEST).exists() else {}


def _files_in(folder: Path) -> list[str]:
    return [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file() and path.name != MANIFEST]


def _in_the_way(folder: Path, names: list[str]) -> str:
    return (
        f"{folder} has files that rtwi-train would replace but did not write, or that were edited: {', '.join(names)}"
    )
