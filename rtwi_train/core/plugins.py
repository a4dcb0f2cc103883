"""Finding users' own tools, rewards and graders."""

import hashlib
import inspect
import os
import sys
from collections.abc import Callable, Iterable
from functools import partial
from pkgutil import resolve_name
from typing import Any

from rtwi_train.core.errors import InputError

Function = Callable[..., Any]


def named_functions(given: Iterable[str | Function], taken: Iterable[str] = ()) -> dict[str, Function]:
    """Functions by name, each given as itself or as `module:function`."""
    functions: dict[str, Function] = {}
    for function in map(load_function, given):
        name = function_name(function)
        if name in functions or name in taken:
            raise InputError(f"the name {name} is already in use; rename the function")
        functions[name] = function
    return functions


def load_function(item: str | Function) -> Function:
    """The function itself, or the one that `module:function` names."""
    function: Function = _import(item) if isinstance(item, str) else item
    if not callable(function):
        raise InputError(f"{item!r} is not a function")
    return function


def function_name(function: Function) -> str:
    """A partial goes by its function, and an object by its class."""
    function = function.func if isinstance(function, partial) else function
    return getattr(function, "__name__", type(function).__name__)


def source_digest(function: Function) -> str | None:
    """Of the source of a function or of an object's class, without what it calls. None if there is no source."""
    function = function.func if isinstance(function, partial) else function
    try:
        source = inspect.getsource(function if inspect.isroutine(function) else type(function))
    except (OSError, TypeError):
        return None
    return hashlib.sha256(source.encode()).hexdigest()[:16]


def _import(name: str) -> Any:
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"cannot import {name!r}, which should be module:function: {error}") from None
