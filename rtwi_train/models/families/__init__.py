"""How each kind of model is talked to. docs/models.md says how to add a fast family."""

from jinja2 import TemplateError
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, PreTrainedConfig

from rtwi_train.core.errors import InputError
from rtwi_train.models.families.base import Family, FastFamily, Processor
from rtwi_train.models.families.generic import generic_family
from rtwi_train.models.families.qwen import Qwen3VL, Qwen25VL
from rtwi_train.models.families.qwen35 import Qwen35
from rtwi_train.models.families.smolvlm import SmolVLM
from rtwi_train.models.families.text import Text

TEXT_MODEL_TYPES = ("llama", "qwen2", "qwen3")
FAST_FAMILIES: dict[str, type[FastFamily]] = {
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), Qwen35),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe"), Qwen3VL),
    "qwen2_5_vl": Qwen25VL,
    "idefics3": SmolVLM,
    **dict.fromkeys(TEXT_MODEL_TYPES, Text),
}


def check_architecture(config: PreTrainedConfig) -> None:
    known = config.model_type in FAST_FAMILIES or type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if not known or config.is_encoder_decoder:
        raise InputError(
            f"{config.name_or_path} is of type {config.model_type!r}. A model must be a decoder that "
            f"AutoModelForImageTextToText loads, or a language model of type {', '.join(TEXT_MODEL_TYPES)}"
        )


def family_of(config: PreTrainedConfig, processor: Processor) -> Family:
    """Raises, with the reason, for a model that cannot hold a conversation with crops."""
    try:
        if not processor.chat_template:
            raise InputError("it has no chat template")
        return FAST_FAMILIES.get(config.model_type, generic_family)(config, processor)
    except (ValueError, TypeError, AttributeError, LookupError, TemplateError) as error:
        raise InputError(f"{config.name_or_path} ({config.model_type}) cannot be used: {error}") from error
