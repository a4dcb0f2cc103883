"""Loading models and adapters from folders or the Hub."""

from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor

from rtwi_train.errors import InputError
from rtwi_train.models.policy import family_of

DTYPES = ("float32", "bfloat16", "float16")


def has_fast_bfloat16() -> bool:
    return torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)


def base_model_of(adapter: str) -> str:
    try:
        return PeftConfig.from_pretrained(adapter).base_model_name_or_path
    except (OSError, ValueError):
        raise InputError(f"{adapter} is not an adapter: no adapter_config.json was found there") from None


def load_model(name: str, dtype: str, **options: Any) -> Any:
    if Path(name, "adapter_config.json").exists():
        raise InputError(f"{name} is an adapter, not a model: pass it with --adapter")
    if Path(name).is_dir():
        name = str(Path(name).resolve())  # adapters record this name, and must load from any working directory
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot load the model {name}: {error}") from None
    family_of(config)  # refuse an unknown family before its weights are fetched
    return AutoModelForImageTextToText.from_pretrained(name, dtype=dtype, trust_remote_code=False, **options)


def load_processor(model: Any) -> Any:
    if not model.config.name_or_path:
        raise InputError(
            "this model was not loaded from a folder or the Hub, so pass its processor as processing_class"
        )
    return AutoProcessor.from_pretrained(model.config.name_or_path, trust_remote_code=False)
