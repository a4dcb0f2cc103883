"""Reading a training config from a YAML file and the command line."""

import sys
from argparse import SUPPRESS
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from pydantic import NonNegativeInt

from rtwi_train.core.errors import exiting_on_error
from rtwi_train.core.options import Option, options_of
from rtwi_train.core.parser import Parser, Sections
from rtwi_train.core.settings import Settings
from rtwi_train.training.checkpoints import checkpoint_to_resume
from rtwi_train.training.config import RunOptions
from rtwi_train.training.dry_run import describe_run
from rtwi_train.training.inherited import LIBRARY_OPTIONS, REFUSED

Config = TypeVar("Config", bound=RunOptions)

_DRY_RUN_HELP = "Check the run, as on N processes, without its weights."
_DRY_RUN = Option("dry_run", NonNegativeInt, None, {"help": _DRY_RUN_HELP, "nargs": "?", "const": 0})


def parse_config(kind: type[Config], argv: Sequence[str] | None = None, prog: str | None = None) -> Config:
    """From `[--config] FILE [--key value ...]`. The command line wins. Like --help, --dry_run prints and exits.

    Bad input in `argv` raises `InputError`. Without `argv`, it ends the script with a message.
    """
    if argv is None:
        with exiting_on_error(prog):
            return parse_config(kind, sys.argv[1:], prog)
    parser = Parser(
        prog or Path(sys.argv[0]).name, "docs/training.md describes the options.", separator="_", brief=True
    )
    config, given = parser.parse(kind, argv, _sections(kind))
    checkpoint_to_resume(Path(config.output_dir), config.resume_from_checkpoint)
    if "dry_run" in given:
        if config.process_index == 0:
            print(describe_run(config, given["dry_run"] or config.world_size))
        raise SystemExit
    return config


def _sections(kind: type[RunOptions]) -> Sections:
    rest = options_of(kind).copy()
    rest |= {name: replace(rest[name], flag={"help": SUPPRESS}) for name in REFUSED & rest.keys()}
    main = [rest.pop(name) for name in kind.MAIN]
    settings = [rest.pop(name) for name in options_of(Settings) if name in rest]
    return {
        "main options": [*main, _DRY_RUN],
        "more options": [item for item in rest.values() if item.name not in LIBRARY_OPTIONS],
        "settings (default: as saved with the adapter or model, else as in docs/training.md)": settings,
        "options of transformers and trl": [item for item in rest.values() if item.name in LIBRARY_OPTIONS],
    }
