"""Reading a YAML config of `key: value` lines."""

from collections.abc import Collection
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import yaml

from rtwi_train.core.errors import InputError


def take_config(arguments: list[str], keys: Collection[str]) -> tuple[Path | None, dict[str, Any]]:
    """Removes `[--config] FILE` from a command line, and reads it. An unknown key is an error."""
    if arguments and not arguments[0].startswith("-"):
        arguments.insert(0, "--config")
    if "--config" not in arguments[:-1]:
        return None, {}
    at = arguments.index("--config")
    path = Path(arguments[at + 1])
    del arguments[at : at + 2]
    try:
        with path.open("rb") as file:
            values = yaml.safe_load(file)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path}: not valid YAML: {error}") from None
    if not isinstance(values, dict):
        raise InputError(f"{path}: expected lines of `key: value`")
    for key in values:
        if key not in keys:
            hint = "".join(f"; did you mean {name}?" for name in get_close_matches(str(key).lower(), keys, 1))
            raise InputError(f"{path}: unknown key {key!r}{hint}")
    return path, values
