"""An option is a dataclass field that carries its type, range, default and help. pydantic checks its values."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields, replace
from functools import cache, cached_property
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from pydantic import Field, TypeAdapter, ValidationError

from rtwi_train.core.errors import InputError

Share = Annotated[float, Field(ge=0, le=1)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]  # numpy takes no others

REQUIRED = MISSING
# Plainer words for pydantic's errors, by the first word of their type.
_EXPECTED = {"int": "a whole number", "float": "a number", "bool": "true or false", "string": "text", "list": "a list"}


def option(default: Any, help: str, **flag: Any) -> Any:
    """A field. `flag` may hold `choices`, `positional`, and argparse's keywords such as `metavar`."""
    return field(default=default, metadata={"help": help, **flag})


@dataclass(frozen=True)
class Option:
    name: str
    type: Any
    default: Any
    flag: Mapping[str, Any]

    @cached_property
    def kinds(self) -> list[Any]:
        """The bare types that a value may have: `[list, NoneType]` for `list[str] | None`."""
        return _kinds(self.type)

    @property
    def is_list(self) -> bool:
        return str not in self.kinds and (list in self.kinds or Sequence in self.kinds)

    def checked(self, value: object) -> Any:
        """The value as the option's type, into which text is converted."""
        given = os.fspath(value) if isinstance(value, os.PathLike) else value
        try:
            return self._adapter.validate_python(given, strict=isinstance(value, bool))  # or True would pass for 1
        except ValidationError as error:
            first = error.errors()[0]
            if first["type"] == "value_error":  # from a validator of ours, in its own words
                raise InputError(f"{self.name}: {first['ctx']['error']}") from None
            expected = _EXPECTED.get(first["type"].partition("_")[0]) or first["msg"].rpartition("should be ")[2]
            raise InputError(f"{self.name} must be {expected}, not {first['input']!r:.100}") from None

    @cached_property
    def _adapter(self) -> TypeAdapter[Any]:
        return TypeAdapter(self.type, config={"allow_inf_nan": False, "arbitrary_types_allowed": True})


def _options_of(kind: type) -> dict[str, Option]:
    """A dataclass's options. Its `NARROWED` may give stricter types to the fields that it inherits."""
    options, types = {}, get_type_hints(kind, include_extras=True) | getattr(kind, "NARROWED", {})
    for item in (item for item in fields(kind) if item.init):
        annotation = types[item.name]
        if "choices" in item.metadata:
            choice: Any = Literal[tuple(item.metadata["choices"])]
            annotation = list[choice] if Sequence in _kinds(annotation) else choice
            annotation = annotation | None if item.default is None else annotation
        default = item.default if item.default_factory is MISSING else item.default_factory()
        options[item.name] = Option(item.name, annotation, default, item.metadata)
    return options


options_of: Callable[[type], dict[str, Option]] = cache(_options_of)


def overrides_of(kind: type) -> list[Option]:
    """A dataclass's options with None as their default, for values that otherwise come from elsewhere."""
    return [replace(item, type=item.type | None, default=None) for item in options_of(kind).values()]


def check(instance: Any) -> None:
    """Checks and converts every field of a dataclass, frozen or not. For `__post_init__`."""
    for name, item in options_of(type(instance)).items():
        if (value := getattr(instance, name)) is not item.default:
            object.__setattr__(instance, name, item.checked(value))


def refuse_unused(instance: Any, names: Iterable[str], need: str) -> None:
    """For options that would have no effect without `need`. One that is empty, 0 or false asks for nothing."""
    for name in names:
        if (value := getattr(instance, name)) and value != options_of(type(instance))[name].default:
            raise InputError(f"{name} needs {need}; without that, its value {value!r:.100} would be ignored")


def _kinds(annotation: Any) -> list[Any]:
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _kinds(parts[0])
    return [kind for part in parts for kind in _kinds(part)] if origin in (Union, UnionType) else [origin or annotation]
