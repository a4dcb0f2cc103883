"""How a model is prompted and limited. Saved with every adapter, and the default wherever it is loaded."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BeforeValidator, PositiveFloat, PositiveInt

from rtwi_train.core.conversation import OPTIONS, QUESTION, Schema, checked_template, read_zoom_schema
from rtwi_train.core.errors import InputError
from rtwi_train.core.files import json_object, read_json, replacing
from rtwi_train.core.options import check, option
from rtwi_train.core.question import ZOOM_TOOL

Options = TypeVar("Options", bound=Any)
QuestionTemplate = Annotated[str, AfterValidator(partial(checked_template, QUESTION))]
OptionsTemplate = Annotated[str, AfterValidator(partial(checked_template, OPTIONS))]
ZoomSchema = Annotated[Schema, BeforeValidator(read_zoom_schema)]

FILE_NAME = "rtwi_settings.json"
FORMAT_VERSION = (
    4  # 1 had no cycles, 2 no zoom or tool_timeout, and 3 no templates, zoom_schema, after_results or thinking
)
DTYPES = ("float32", "bfloat16", "float16")
CONTROLS = NO_TOOL, CROP_WITHHELD = "no-tool", "crop-withheld"

ZOOM_ADVICE = "When a detail is too small to see, zoom in on it first. "
SYSTEM_PROMPT = (
    f"Answer the question about the image. {ZOOM_ADVICE}"
    "End with the answer alone inside \\boxed{}; if there are options, give the letter."
)


@dataclass(frozen=True)
class Settings:
    # Older files lack the later fields, so a new field's default must be what happened before it existed.
    system_prompt: str = option(SYSTEM_PROMPT, "The system prompt.")
    describe_tools: bool = option(True, "Put the tools' schemas in the prompt. A cold-started model can do without.")
    min_pixels: PositiveInt = option(256 * 256, "Overviews of a smaller area are enlarged.")
    max_pixels: PositiveInt = option(2048 * 2048, "Overviews of a larger area are reduced.")
    crop_min_pixels: PositiveInt = option(512 * 512, "Crops of a smaller area are enlarged.")
    crop_max_pixels: PositiveInt = option(1024 * 1024, "Crops of a larger area are reduced.")
    max_turns: PositiveInt = option(6, "Turns in a trace, the answer's included.")
    max_turn_tokens: PositiveInt = option(8192, "Sampled tokens in a turn.")
    max_completion_length: PositiveInt = option(8192, "Tokens after the prompt, observations included.")
    max_cycles: PositiveInt = option(1, "Think-answer cycles that a trace may ask for.")
    min_cycles: PositiveInt = option(1, "Cycles that a trace is prompted through, whether it asks or not.")
    zoom: bool = option(True, "Offer the built-in zoom tool.")
    tool_timeout: PositiveFloat = option(60.0, "Seconds that a call of one of your own tools may take.")
    question_template: QuestionTemplate = option(QUESTION, "The user's message, around {question} with its options.")
    options_template: OptionsTemplate = option(f"\n{OPTIONS}", "What follows a question that has lettered {options}.")
    zoom_schema: ZoomSchema | None = option(None, "Describe the zoom with this JSON schema, or with qwen-agent's.")
    after_results: str | None = option(None, "Text after the crops and other results of a turn's calls.")
    thinking: bool | None = option(None, "Whether a model such as Qwen3.5 thinks first. Default: its chat template's.")

    def __post_init__(self) -> None:
        check(self)


def overridden(defaults: Options, given: Mapping[str, Any]) -> Options:
    """A dataclass with those of its fields replaced that are given and not None."""
    return replace(defaults, **{name: given[name] for name in vars(defaults) if given.get(name) is not None})


def save_settings(folder: Path, settings: Settings, tool_names: list[str], grader: str | None = None) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    stored = {"version": FORMAT_VERSION, "tools": tool_names, **asdict(settings)}
    stored |= {"grader": grader} if grader else {}
    with replacing(folder / FILE_NAME) as file:
        json.dump(stored, file, indent=2)


def load_settings(*sources: str | None, tool_names: list[str], default: Settings | None = None) -> Settings:
    """The settings of the first folder or Hub repository that has any, or else the defaults."""
    path = find_settings(*sources)
    if path is None:
        return default or Settings()
    stored = read_json(path)
    try:
        if stored.pop("version", None) not in range(1, FORMAT_VERSION + 1):
            raise ValueError("this release does not know its version; upgrade rtwi-train")
        # Only names are stored, so that loading an adapter never imports code.
        available = [*tool_names, ZOOM_TOOL] if stored.get("zoom", True) else tool_names
        if missing := [name for name in stored.pop("tools", []) if name not in available]:
            raise ValueError(f"trained with the tool {missing[0]}; pass it again with --tools module:{missing[0]}")
        stored.pop("grader", None)
        return Settings(**stored)
    except (ValueError, TypeError, AttributeError) as error:
        raise InputError(f"{path}: {error}") from None


def saved_grader(source: str | None) -> str | None:
    """The name of the grader that an adapter or model was trained with, if any."""
    path = find_settings(source)
    return json_object(path).get("grader") if path else None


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
