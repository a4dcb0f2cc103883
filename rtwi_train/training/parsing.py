"""Reading a training config from a YAML file and the command line."""

import sys
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeVar, get_type_hints

from trl import TrlParser

from rtwi_train.cli.options import positive
from rtwi_train.core.config_files import take_config
from rtwi_train.core.errors import InputError
from rtwi_train.training.checkpoints import checkpoint_to_resume
from rtwi_train.training.config import RunOptions
from rtwi_train.training.dry_run import describe_run

Config = TypeVar("Config", bound=RunOptions)


def parse_config(kind: type[Config], argv: Sequence[str] | None = None, prog: str | None = None) -> Config:
    """From `[--config] FILE [--key value ...]`. The command line wins. Like --help, --dry_run prints and exits."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    parser = TrlParser(kind, prog=prog, usage="%(prog)s CONFIG [--key value ...]", allow_abbrev=False)
    dry_help = "Check and describe the run, as on N processes, without loading weights."
    parser.add_argument("--dry_run", "--dry-run", nargs="?", type=positive, const=0, metavar="N", help=dry_help)
    parser.set_defaults(**_file_values(arguments, kind))
    try:
        config, own = parser.parse_args_into_dataclasses(arguments, look_for_args_file=False)
    except ValueError as error:
        raise InputError(str(error)) from None
    checkpoint_to_resume(Path(config.output_dir), config.resume_from_checkpoint)
    if own.dry_run is not None:
        if config.process_index == 0:
            print(describe_run(config, own.dry_run or config.world_size))
        raise SystemExit
    return config


def _file_values(arguments: list[str], kind: type[RunOptions]) -> dict[str, Any]:
    hints = get_type_hints(kind)
    path, values = take_config(arguments, [item.name for item in fields(kind) if item.init])
    for key, value in values.items():
        if hints[key] in (list[str] | None, list[float] | None) and not isinstance(value, list | None):
            raise InputError(f"{path}: {key} must be a list, such as [{value}]")
    # YAML reads the `no` of `save_strategy: no` as false.
    return {key: "no" if value is False and key.endswith("_strategy") else value for key, value in values.items()}
