"""Finding users' own tools and reward terms."""

import os
import sys
from collections.abc import Callable, Iterable
from pkgutil import resolve_name
from typing import Any

from rtwi_train.core.errors import InputError

Function = Callable[..., Any]


def named_functions(given: Iterable[str | Function], taken: Iterable[str] = ()) -> dict[str, Function]:
    """Functions by name, each given as itself or as `module:function`."""
    functions: dict[str, Function] = {}
    for item in given:
        function = _import(item) if isinstance(item, str) else item
        if not callable(function):
            raise InputError(f"{item!r} is not a function")
        name = getattr(function, "__name__", type(function).__name__)
        if name in functions or name in taken:
            raise InputError(f"the name {name} is already in use; rename the function")
        functions[name] = function
    return functions


def _import(name: str) -> Any:
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"cannot import {name!r}, which should be module:function: {error}") from None
