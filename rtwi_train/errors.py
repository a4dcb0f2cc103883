"""The ways that a command ends early on purpose."""


class InputError(ValueError):
    """A file, setting or argument is wrong. The message says where and why."""


class Terminated(SystemExit):
    """SIGTERM ended the run, with the exit status that shells give for it."""

    def __init__(self) -> None:
        super().__init__(143)
