"""The parser of every command. It fills a dataclass of options from `[--config] FILE` and the command line."""

import argparse
import re
from collections.abc import Collection, Mapping, Sequence
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from rtwi_train.core.config_files import Entry, read_config
from rtwi_train.core.errors import InputError
from rtwi_train.core.options import REQUIRED, Option, options_of

Options = TypeVar("Options")
Sections = Mapping[str, Sequence[Option]]  # by their titles in --help


class Parser(argparse.ArgumentParser):
    """Flags take `-` or `_` between words, and the help shows `separator`.

    With `brief`, --help shows only the first section, and --help-all the others too.
    """

    def __init__(self, prog: str, description: str, separator: str = "-", brief: bool = False) -> None:
        formatter = partial(argparse.HelpFormatter, max_help_position=36)
        super().__init__(prog, description=description, formatter_class=formatter, add_help=False, allow_abbrev=False)
        self._separator, self._brief = separator, brief

    def parse(self, kind: type[Options], argv: Sequence[str], sections: Sections) -> tuple[Options, dict[str, Any]]:
        """An instance of `kind`, and the values given for those options of `sections` that are not its fields."""
        options = {item.name: item for section in sections.values() for item in section}
        entries = self._read(list(argv), sections, options)
        values = {}
        for name, (value, source) in entries.items():
            if name not in options:
                raise InputError(f"{source}: unknown key {name!r}{_suggestion(name, options)}")
            if value is None and type(None) not in options[name].kinds:
                continue  # null restores the default
            is_lone_item = options[name].is_list and isinstance(value, str)
            try:
                values[name] = options[name].checked([value] if is_lone_item else value)
            except InputError as error:
                raise InputError(f"{source}: {error}") from None
        if missing := [name for name, item in options.items() if item.default is REQUIRED and not values.get(name)]:
            raise InputError(f"{self._flag(missing[0])} is required")
        try:
            return kind(**{name: values.pop(name) for name in options_of(kind) if name in values}), values
        except InputError as error:  # options that conflict; blame the first that the message names
            sources = [f"{entries[word].source}: " for word in re.findall(r"\w+", str(error)) if word in entries]
            raise InputError("".join(sources[:1]) + str(error)) from None

    def error(self, message: str) -> NoReturn:
        raise InputError(message)

    def _read(self, argv: list[str], sections: Sections, options: Mapping[str, Option]) -> dict[str, Entry]:
        positionals = [item.flag["metavar"] for item in options.values() if item.flag.get("positional")]
        self.usage = f"%(prog)s {' '.join(positionals) or '[CONFIG]'} [--key value ...]"
        self._add_sections(sections, "--help-all" in argv or not self._brief, bool(positionals))
        if argv and not argv[0].startswith("-") and not positionals:
            argv = ["--config", *argv]
        namespace, unknown = self.parse_known_args(argv)
        if unknown:
            word = unknown[0].partition("=")[0]
            raise InputError(f"unknown argument {word}{_suggestion(word, [*map(self._flag, options)])}")
        flags = vars(namespace)
        entries: dict[str, Entry] = {}
        for path in flags.pop("config"):
            entries |= read_config(path)
        return entries | {name: Entry(value, self._flag(name)) for name, value in flags.items()}

    def _add_sections(self, sections: Sections, show_all: bool, has_positionals: bool) -> None:
        self.add_argument("-h", "--help", "--help-all", action="help", help=argparse.SUPPRESS)
        self.add_argument("--config", type=Path, action="append", default=[], help=argparse.SUPPRESS)
        self.epilog = "A YAML file can hold these options: --config FILE. The command line overrides it."
        self.epilog += "" if show_all else " --help-all lists the other options."
        for number, (title, options) in enumerate(sections.items()):
            group = self.add_argument_group(title)
            for item in options:
                text = _help(item) if show_all or number == 0 else argparse.SUPPRESS
                keywords = {"default": argparse.SUPPRESS, **_keywords(item, has_positionals)}
                if item.flag.get("positional"):
                    group.add_argument(item.name, help=text, **keywords)
                    continue
                for flag in _spellings(item.name):
                    shown = flag == self._flag(item.name)
                    group.add_argument(flag, dest=item.name, help=text if shown else argparse.SUPPRESS, **keywords)
                if bool in item.kinds:
                    hidden: dict[str, Any] = {"default": argparse.SUPPRESS, "help": argparse.SUPPRESS}
                    group.add_argument(*_spellings(f"no_{item.name}"), dest=item.name, action="store_false", **hidden)

    def _flag(self, name: str) -> str:
        return "--" + name.replace("_", self._separator)


def _keywords(item: Option, has_positionals: bool) -> dict[str, Any]:
    """How argparse collects an option's words. It converts none of them."""
    metavar = "N" if int in item.kinds else "X" if float in item.kinds else item.name.rpartition("_")[2].upper()
    declared = {key: item.flag[key] for key in ("metavar", "action", "nargs", "const", "type") if key in item.flag}
    if bool in item.kinds and has_positionals:  # a switch that could take a value would take the argument after it
        return {"action": "store_true"}
    if bool in item.kinds:
        return {"metavar": "BOOL", "nargs": "?", "const": True, **declared}
    return {"metavar": metavar, "nargs": "+" if item.is_list else None, **declared}


def _help(item: Option) -> str:
    text = item.flag.get("help", "")
    if text == argparse.SUPPRESS:
        return text
    if "choices" in item.flag:
        text += f" Choices: {', '.join(item.flag['choices'])}."
    if item.default and item.default is not REQUIRED:
        text += f" Default: {item.default}."
    return text


def _spellings(name: str) -> set[str]:
    return {f"--{name}", f"--{name.replace('_', '-')}"}


def _suggestion(word: str, known: Collection[str]) -> str:
    return "".join(f"; did you mean {name}?" for name in get_close_matches(word.lower(), known, 1))
