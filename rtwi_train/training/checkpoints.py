"""A run's folder. Whatever has a name there is whole: saves are written aside, and renamed when they are done."""

import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from rtwi_train.backends import ranks
from rtwi_train.core.errors import InputError
from rtwi_train.training.ownership import SETTINGS, STATE, is_untouched, publish_save

DRAFTS = ".saving"


def checkpoint_to_resume(folder: Path, resume: str | bool | None) -> str | None:
    """Also refuses to write over another run, or over a later part of this one."""
    numbered = _numbered(folder)
    latest = next(filter(_is_whole, reversed(numbered)), None)
    if resume in ("latest", "true", True) and not latest:
        raise InputError(f"{folder} has no whole checkpoint to resume from")
    checkpoint = latest if resume in ("latest", "auto", "true", True) else Path(str(resume)) if resume else None
    if checkpoint and not _is_whole(checkpoint):
        raise InputError(f"{checkpoint} is not a whole checkpoint")
    if checkpoint and checkpoint.resolve().parent == folder.resolve():
        if numbered and numbered[-1].resolve() != checkpoint.resolve():
            raise InputError(
                f"going on from {checkpoint} would write over {numbered[-1].name}; choose another output_dir"
            )
    elif found := [*numbered, *folder.glob("*.safetensors")]:
        raise InputError(
            f"{folder} already holds a run ({found[0].name}). Choose another output_dir, "
            "or continue with --resume_from_checkpoint latest"
        )
    return str(checkpoint) if checkpoint else None


@contextmanager
def saving(folder: Path, is_writer: bool) -> Iterator[Path]:
    """All ranks write into the folder that this gives. Its entries move to `folder` once every rank is done."""
    drafts = folder / DRAFTS
    try:
        with ranks.together():
            if is_writer:
                shutil.rmtree(drafts, ignore_errors=True)  # left by a save that was killed
                drafts.mkdir(parents=True, exist_ok=True)
        with ranks.together(ranks.BRIEFLY):
            yield drafts
        with ranks.together():
            if is_writer:
                publish_save(drafts, folder)
    except (OSError, RuntimeError, SafetensorError) as error:
        free = f" ({shutil.disk_usage(folder).free / 1e6:,.0f} MB are free)" if folder.exists() else ""
        reason = " ".join(str(error).split())[:300]
        raise InputError(f"cannot save in {folder}{free}: {reason}. Earlier checkpoints are intact") from error
    finally:
        if is_writer:
            shutil.rmtree(drafts, ignore_errors=True)


def keep_latest(folder: Path, count: int, spared: Collection[int | None] = ()) -> None:
    """Deletes older checkpoints, except the `spared` steps and any in which the user has added or edited a file."""
    checkpoints = list(filter(_is_whole, _numbered(folder)))
    for checkpoint in checkpoints[:-count]:
        if _step_of(checkpoint) not in spared and is_untouched(checkpoint, checkpoints[-1]):
            shutil.rmtree(checkpoint.rename(folder / DRAFTS))  # renamed first, or half of it would look whole


def _numbered(folder: Path) -> list[Path]:
    """Whatever has a checkpoint's name and is not an empty folder, in step order."""
    named = (path for path in folder.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name))
    found = (path for path in named if not path.is_dir() or any(path.iterdir()))
    return sorted(found, key=_step_of)


def _step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.partition("-")[2])


def _is_whole(checkpoint: Path) -> bool:
    return (checkpoint / STATE).exists() and (checkpoint / SETTINGS).exists()
