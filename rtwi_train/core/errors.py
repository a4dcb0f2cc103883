"""The ways that a command ends early on purpose."""

import signal
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path


class InputError(ValueError):
    """A file, setting or argument is wrong. The message says where and why."""


class Terminated(SystemExit):
    """SIGTERM ended the run, with the exit status that shells give for it."""

    def __init__(self) -> None:
        super().__init__(143)


@contextmanager
def handling_sigterm(ignore: bool = False) -> Iterator[None]:
    """Inside, SIGTERM raises `Terminated`, or is ignored."""

    def terminate(*_: object) -> None:
        raise Terminated

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # no other thread may set handlers
            previous = signal.signal(signal.SIGTERM, signal.SIG_IGN if ignore else terminate)
            stack.callback(signal.signal, signal.SIGTERM, previous)
        yield


@contextmanager
def exiting_on_error(prog: str | None = None) -> Iterator[None]:
    """Around a command or script: bad input ends it with a message and status 2, not with a traceback."""
    try:
        yield
    except (InputError, OSError) as error:
        print(f"{prog or Path(sys.argv[0]).name}: error: {error}", file=sys.stderr)
        raise SystemExit(2) from None


def refuse_changes(old: Mapping[str, object], new: Mapping[str, object], problem: str) -> None:
    """Raise `problem`, with both values of every entry that differs. An entry that only one side has is no change."""
    changed = [name for name in new if name in old and old[name] != new[name]]
    if changed:
        listed = "; ".join(f"{name} was {old[name]!r:.100} and is now {new[name]!r:.100}" for name in changed)
        raise InputError(f"{problem}: {listed}")
