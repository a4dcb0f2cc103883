"""Reading a config from a YAML file and the command line."""

import sys
from collections.abc import Sequence
from dataclasses import fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TypeVar, get_type_hints

import yaml
from trl import TrlParser

from rtwi_train.errors import InputError
from rtwi_train.training.config import RunOptions
from rtwi_train.training.run import checkpoint_to_resume

Config = TypeVar("Config", bound=RunOptions)


def parse_config(kind: type[Config], argv: Sequence[str] | None = None, prog: str | None = None) -> Config:
    """From `[--config] FILE [--key value ...]`. The command line wins, and an unknown key is an error."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    if arguments and not arguments[0].startswith("-"):
        arguments.insert(0, "--config")
    parser = TrlParser(kind, prog=prog, usage="%(prog)s CONFIG [--key value ...]", allow_abbrev=False)
    if "--config" in arguments[:-1]:
        at = arguments.index("--config")
        parser.set_defaults(**_read_yaml(Path(arguments[at + 1]), kind))
        del arguments[at : at + 2]
    try:
        (config,) = parser.parse_args_into_dataclasses(arguments, look_for_args_file=False)
    except ValueError as error:
        raise InputError(str(error)) from None
    checkpoint_to_resume(config, config.resume_from_checkpoint)
    return config


def _read_yaml(path: Path, kind: type[RunOptions]) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            values = yaml.safe_load(file)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path}: not valid YAML: {error}") from None
    if not isinstance(values, dict):
        raise InputError(f"{path}: expected lines of `key: value`")
    hints = get_type_hints(kind)
    types = {item.name: hints[item.name] for item in fields(kind) if item.init}
    for key, value in values.items():
        if key not in types:
            hint = "".join(f"; did you mean {name}?" for name in get_close_matches(str(key).lower(), types, 1))
            raise InputError(f"{path}: unknown key {key!r}{hint}")
        if types[key] in (list[str] | None, list[float] | None) and not isinstance(value, list | None):
            raise InputError(f"{path}: {key} must be a list, such as [{value}]")
    # YAML reads the `no` of `save_strategy: no` as false.
    return {key: "no" if value is False and key.endswith("_strategy") else value for key, value in values.items()}
