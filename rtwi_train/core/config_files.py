"""Reading a YAML config of `key: value` lines, which may extend another."""

import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import yaml

from rtwi_train.core.errors import InputError

MAX_DEPTH = 8


class Entry(NamedTuple):
    value: object
    source: str  # the file and line, or the flag


class _Loader(yaml.SafeLoader):
    """Reads 1e-5 as a number, which PyYAML leaves as text."""


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?[\d.]*\d[eE][-+]?\d+$"), "-+.0123456789")


def read_config(path: Path, depth: int = 1) -> dict[str, Entry]:
    """A file's entries, over those of the file that its `extends` names relative to it."""
    entries = _read_file(path, depth)
    if "extends" not in entries:
        return entries
    name, source = entries.pop("extends")
    if not isinstance(name, str) or not (path.parent / name).is_file():
        raise InputError(f"{source}: extends must name one file, relative to {path.parent}/, not {name!r:.100}")
    if depth >= MAX_DEPTH:
        raise InputError(f"{source}: extends {name} makes a circle, or a chain of more than {MAX_DEPTH} files")
    return read_config(path.parent / name, depth + 1) | entries


def _read_file(path: Path, depth: int) -> dict[str, Entry]:
    entries: dict[str, Entry] = {}
    try:
        with path.open("rb") as file:
            root = yaml.compose(file, _Loader)
        if not isinstance(root, yaml.MappingNode):
            raise InputError("expected lines of `key: value`")
        for key, node in root.value:
            name = str(key.value).replace("-", "_")
            if name in entries:
                raise InputError(f"{name} is set twice, the second time on line {key.start_mark.line + 1}")
            is_list = isinstance(node, yaml.SequenceNode)
            value = [_value(item, path, depth) for item in node.value] if is_list else _value(node, path, depth)
            entries[name] = Entry(value, f"{path}, line {key.start_mark.line + 1}")
    except (OSError, InputError) as error:
        raise InputError(f"{getattr(error, 'filename', path)}: {getattr(error, 'strerror', error)}") from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise InputError(f"{path}: not valid YAML: {error}") from None
    return entries


def _value(node: yaml.Node, path: Path, depth: int) -> object:
    """Plain values stay text, as on the command line, for YAML would make `no` false and `010` eight."""
    if "\b" in node.value:
        raise InputError(f"line {node.start_mark.line + 1}: in double quotes, \\b is a backspace; write \\\\boxed")
    if node.tag == "!file":  # the text of a file beside this one
        with suppress(UnicodeError):
            if text := (path.parent / str(node.value)).read_text(encoding="utf-8-sig"):
                return text.removesuffix("\n")
        raise InputError(f"{node.value} is empty, or is not UTF-8 text")
    if node.tag == "!config" and depth < MAX_DEPTH:  # the entries of a config beside this one
        return {name: entry.value for name, entry in read_config(path.parent / str(node.value), depth + 1).items()}
    is_plain = isinstance(node, yaml.ScalarNode) and node.tag.endswith((":bool", ":int", ":float", ":timestamp"))
    return node.value if is_plain else _Loader("").construct_document(node)
