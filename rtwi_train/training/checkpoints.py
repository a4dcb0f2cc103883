"""A run's folder. Whatever has a name there is whole: saves are written aside, and renamed when they are done."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from rtwi_train.backends import ranks
from rtwi_train.core.errors import InputError
from rtwi_train.core.files import checkpoints_with, publish

DRAFTS = ".saving"
STATE = "trainer_state.json"


def checkpoint_to_resume(folder: Path, resume: str | bool | None) -> str | None:
    """Also refuses to write over another run, or over a later part of this one."""
    whole = checkpoints_with(folder, STATE)
    if resume in ("latest", "auto", "true", True) and whole:
        return str(whole[-1])
    if resume in ("latest", "true", True):
        raise InputError(f"{folder} has no whole checkpoint to resume from")
    checkpoint = Path(str(resume)) if resume and resume != "auto" else None
    if checkpoint and not (checkpoint / STATE).exists():
        raise InputError(f"{checkpoint} is not a whole checkpoint")
    occupied = any(next(folder.glob(pattern), None) for pattern in ("checkpoint-*", "*.safetensors"))
    if occupied and not (checkpoint and checkpoint.resolve().parent == folder.resolve()):
        raise InputError(
            f"{folder} already holds a run. Choose another output_dir, or continue with --resume_from_checkpoint latest"
        )
    if checkpoint and whole and checkpoint.resolve() != whole[-1].resolve():
        raise InputError(f"going on from {checkpoint} would write over {whole[-1].name}; choose another output_dir")
    return str(checkpoint) if checkpoint else None


@contextmanager
def saving(folder: Path, is_writer: bool) -> Iterator[Path]:
    """All ranks write into the folder that this gives. Its entries move to `folder` once every rank is done."""
    drafts = folder / DRAFTS
    try:
        with ranks.together():
            if is_writer:
                shutil.rmtree(drafts, ignore_errors=True)  # of a save that was killed
                drafts.mkdir(parents=True, exist_ok=True)
        with ranks.together(ranks.BRIEFLY):
            yield drafts
        with ranks.together():
            if is_writer:
                # Weights go last, so that a folder with weights has everything.
                for draft in sorted(drafts.iterdir(), key=lambda path: path.suffix == ".safetensors"):
                    if draft.is_dir():
                        _set_aside(folder / draft.name)
                    publish(draft, folder / draft.name)
    except (OSError, RuntimeError, SafetensorError) as error:
        free = f" ({shutil.disk_usage(folder).free / 1e6:,.0f} MB are free)" if folder.exists() else ""
        reason = " ".join(str(error).split())[:300]
        raise InputError(f"cannot save in {folder}{free}: {reason}. Earlier checkpoints are intact") from error
    finally:
        if is_writer:
            shutil.rmtree(drafts, ignore_errors=True)


def keep_latest(folder: Path, count: int) -> None:
    for checkpoint in checkpoints_with(folder, STATE)[:-count]:
        _set_aside(checkpoint)
    shutil.rmtree(folder / DRAFTS, ignore_errors=True)


def _set_aside(path: Path) -> None:
    """Deleting takes time, in which half a checkpoint would look whole."""
    if path.exists():
        (path.parent / DRAFTS).mkdir(exist_ok=True)
        path.rename(path.parent / DRAFTS / f"old-{path.name}")
