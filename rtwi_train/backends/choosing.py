"""Which back end runs a model."""

import sys
from collections.abc import Callable, Mapping
from functools import partial

from rtwi_train.backends import ranks
from rtwi_train.backends.base import Backend
from rtwi_train.backends.plain import PlainBackend
from rtwi_train.backends.shared_prefix.backend import SharedPrefixBackend
from rtwi_train.core.errors import InputError
from rtwi_train.core.settings import Settings
from rtwi_train.models.families.base import Family, FastFamily
from rtwi_train.models.parts import Model


def choose_backend(options: Mapping[str, object], family: Family, *settings: Settings) -> Callable[[Model], Backend]:
    """The one asked for, or for `auto` the fastest that fits the model. It says which, and needs no weights."""
    asked, obstacle = options["backend"], None
    if not isinstance(family, FastFamily):
        obstacle = f"{family.name} is not one of the fast families"
    elif getattr(family.config.get_text_config(), "sliding_window", None):
        obstacle = "the model has sliding-window attention"
    if obstacle and asked == SharedPrefixBackend.name:
        raise InputError(f"backend {asked} cannot run this model, because {obstacle}; use auto or plain")
    backend: type[Backend] = PlainBackend if obstacle or asked == PlainBackend.name else SharedPrefixBackend
    engine_options = {name: options[name] for name in ("cache_gb", "compile_decoding") if options.get(name) is not None}
    if engine_options and backend is PlainBackend:
        raise InputError(f"{min(engine_options)} needs the shared_prefix back end; on plain it would be ignored")
    for of_adapter in settings if backend is PlainBackend else ():
        family.check_plain_pass(of_adapter)
    if ranks.rank() == 0:
        reason = "it was asked for" if asked != "auto" else obstacle or f"it is the fastest for {family.name} models"
        print(f"Back end: {backend.name}, because {reason}", file=sys.stderr)
    return partial(backend, family=family, **engine_options)
