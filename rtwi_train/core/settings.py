"""How a model is prompted and limited. Saved with every adapter, and the default wherever it is loaded."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any, TypeVar, cast

from rtwi_train.core.errors import InputError
from rtwi_train.core.files import read_json, replacing

Options = TypeVar("Options", bound=Any)

FILE_NAME = "rtwi_settings.json"
FORMAT_VERSION = 2  # 1 had no cycles
DTYPES = ("float32", "bfloat16", "float16")
CONTROLS = NO_TOOL, CROP_WITHHELD = "no-tool", "crop-withheld"

SYSTEM_PROMPT = (
    "Answer the question about the image. When a detail is too small to see, zoom in on it first. "
    "End with the answer alone inside \\boxed{}; if there are options, give the letter."
)


@dataclass(frozen=True)
class Settings:
    system_prompt: str = SYSTEM_PROMPT
    describe_tools: bool = True  # a cold-started model can do without the schemas in its prompt
    min_pixels: int = 256 * 256  # of the overview
    max_pixels: int = 2048 * 2048
    crop_min_pixels: int = 512 * 512
    crop_max_pixels: int = 1024 * 1024
    max_turns: int = 6
    max_turn_tokens: int = 8192
    max_completion_length: int = 8192  # everything after the prompt, observations included
    max_cycles: int = 1  # of thinking and answering, that a trace may ask for
    min_cycles: int = 1  # that it is prompted through, asking or not

    def __post_init__(self) -> None:
        for item in fields(self):
            value, kind = getattr(self, item.name), cast(type, item.type)
            if type(value) is not kind or (type(value) is int and value < 1):
                wanted = {int: "a whole number above 0", bool: "true or false", str: "text"}[kind]
                raise InputError(f"{item.name} must be {wanted}, not {value!r}")


def overridden(defaults: Options, given: Mapping[str, Any]) -> Options:
    """A dataclass with those of its fields replaced that are given and not None."""
    return replace(defaults, **{name: given[name] for name in vars(defaults) if given.get(name) is not None})


def save_settings(folder: Path, settings: Settings, tool_names: list[str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    stored = {"version": FORMAT_VERSION, "tools": tool_names, **asdict(settings)}
    with replacing(folder / FILE_NAME) as file:
        json.dump(stored, file, indent=2)


def load_settings(*sources: str | None, tool_names: list[str], default: Settings | None = None) -> Settings:
    """The settings of the first folder or Hub repository that has any, or else the defaults."""
    path = find_settings(*sources)
    if path is None:
        return default or Settings()
    stored = read_json(path)
    try:
        if stored.pop("version", None) not in (1, FORMAT_VERSION):
            raise ValueError("this release does not know its version; upgrade rtwi-train")
        # Only names are stored, so that loading an adapter never imports code.
        if missing := [name for name in stored.pop("tools", []) if name not in tool_names]:
            raise ValueError(f"trained with the tool {missing[0]}; pass it again with --tools module:{missing[0]}")
        return Settings(**stored)
    except (ValueError, TypeError, AttributeError) as error:
        raise InputError(f"{path}: {error}") from None


def find_settings(*sources: str | None) -> Path | None:
    return next(filter(None, (_find(source) for source in sources if source)), None)


def _find(source: str) -> Path | None:
    if Path(source).is_dir():
        path = Path(source, FILE_NAME)
        return path if path.exists() else None
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(source, FILE_NAME))
    except (errors.EntryNotFoundError, errors.RepositoryNotFoundError, errors.HFValidationError):
        return None  # a source that does not exist is reported when its weights are loaded
