"""Loading models and adapters from folders or the Hub."""

from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, PeftModel
from safetensors import SafetensorError, safe_open
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor

from rtwi_train.errors import InputError
from rtwi_train.models.policy import family_of


def has_fast_bfloat16() -> bool:
    return torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)


def base_model_of(adapter: str) -> str:
    """Also checks, before any long work, that a local adapter's weights are whole."""
    try:
        base = PeftConfig.from_pretrained(adapter).base_model_name_or_path
    except (OSError, ValueError):
        raise InputError(f"{adapter} is not an adapter: no readable adapter_config.json was found there") from None
    for path in Path(adapter).glob("adapter_model.safetensors"):
        try:
            safe_open(path, "pt")
        except SafetensorError as error:
            raise InputError(f"{path} is damaged: {error}") from None
    return base


def load_adapter(model: Any, adapter: str, **options: Any) -> Any:
    try:
        return PeftModel.from_pretrained(model, adapter, **options)
    except (ValueError, RuntimeError) as error:
        reason = " ".join(str(error).split())[:200]
        raise InputError(f"{adapter}, made for {base_model_of(adapter)}, does not fit this model: {reason}") from None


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
