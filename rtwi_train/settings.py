"""How a model is prompted and limited. Saved with every adapter, and the default wherever it is loaded."""

import json
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any, cast

from rtwi_train.errors import InputError

FILE_NAME = "rtwi_settings.json"
FORMAT_VERSION = 1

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

    def __post_init__(self) -> None:
        for item in fields(self):
            value, kind = getattr(self, item.name), cast(type, item.type)
            if type(value) is not kind or (type(value) is int and value < 1):
                wanted = {int: "a whole number above 0", bool: "true or false", str: "text"}[kind]
                raise InputError(f"{item.name} must be {wanted}, not {value!r}")

    def updated_from(self, source: object) -> "Settings":
        """These settings, overridden by the attributes of `source` that have their names and are not None."""
        given = {item.name: getattr(source, item.name, None) for item in fields(self)}
        changes: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
        return replace(self, **changes)


def save_settings(folder: Path, settings: Settings, tool_names: list[str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    stored = {"version": FORMAT_VERSION, "tools": tool_names, **asdict(settings)}
    (folder / FILE_NAME).write_text(json.dumps(stored, indent=2) + "\n", encoding="utf-8")


def load_settings(*sources: str | None, tool_names: list[str]) -> Settings:
    """The settings of the first folder or Hub repository that has any, or else the defaults."""
    path = next(filter(None, (_find(source) for source in sources if source)), None)
    if path is None:
        return Settings()
    try:
        stored = json.loads(path.read_text(encoding="utf-8-sig"))
        if stored.pop("version", None) != FORMAT_VERSION:
            raise ValueError("this release does not know its version; upgrade rtwi-train")
        # Only names are stored, so that loading an adapter never imports code.
        if missing := [name for name in stored.pop("tools", []) if name not in tool_names]:
            raise ValueError(f"trained with the tool {missing[0]}; pass it again with --tools module:{missing[0]}")
        return Settings(**stored)
    except (ValueError, TypeError, AttributeError) as error:
        raise InputError(f"{path}: {error}") from None


def _find(source: str) -> Path | None:
    if Path(source).is_dir():
        path = Path(source, FILE_NAME)
        return path if path.exists() else None
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(source, FILE_NAME))
    except (errors.EntryNotFoundError, errors.RepositoryNotFoundError, errors.HFValidationError):
        return None  # a source that does not exist is reported when its weights are loaded
