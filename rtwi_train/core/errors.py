"""The ways that a command ends early on purpose."""

from collections.abc import Mapping


class InputError(ValueError):
    """A file, setting or argument is wrong. The message says where and why."""


class Terminated(SystemExit):
    """SIGTERM ended the run, with the exit status that shells give for it."""

    def __init__(self) -> None:
        super().__init__(143)


def refuse_changes(old: Mapping[str, object], new: Mapping[str, object], problem: str) -> None:
    """Raise `problem`, with both values of every entry that differs. An entry that only one side has is no change."""
    changed = [name for name in new if name in old and old[name] != new[name]]
    if changed:
        listed = "; ".join(f"{name} was {old[name]!r:.100} and is now {new[name]!r:.100}" for name in changed)
        raise InputError(f"{problem}: {listed}")
