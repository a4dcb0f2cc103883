"""Loading models and adapters from folders or the Hub. Code that comes with a model is never run."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, PeftModel
from safetensors import SafetensorError, safe_open
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
    BitsAndBytesConfig,
)

from rtwi_train.core.errors import InputError
from rtwi_train.core.files import absolute
from rtwi_train.models.device import no_hub_kernels, use_local_kernels
from rtwi_train.models.families.base import Family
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
        return PeftModel.from_pretrained(model, adapter, torch_device="cpu", **options)
    except (ValueError, RuntimeError) as error:
        reason = " ".join(str(error).split())[:200]
        raise InputError(f"{adapter}, made for {base_model_of(adapter)}, does not fit this model: {reason}") from None


def load_family(model: Any, processor: Any = None) -> Family:
    """All that is needed to talk to a model, named or loaded, but its weights."""
    named = isinstance(model, str)
    config = _load_config(model) if named else model.config
    kind = family_of(config)
    if processor is None and not config.name_or_path:
        raise InputError(
            "this model was not loaded from a folder or the Hub, so pass its processor as processing_class"
        )
    try:
        processor = processor or AutoProcessor.from_pretrained(config.name_or_path, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot load the processor or tokenizer of {config.name_or_path}: {error}") from None
    return kind(config, processor)


def load_model(name: str, dtype: str, **options: Any) -> Any:
    # Adapters record the name, and must load from any working directory.
    kind = AutoModelForImageTextToText if family_of(_load_config(name)).vision_modules else AutoModelForCausalLM
    with no_hub_kernels():
        model = kind.from_pretrained(absolute(name), dtype=dtype, trust_remote_code=False, **options)
    use_local_kernels(model)
    return model


def four_bit(family: Family, dtype: str) -> Any:
    """QLoRA's quantisation, of the language model's layers alone."""
    if not find_spec("bitsandbytes"):
        raise InputError("load_in_4bit needs bitsandbytes: pip install bitsandbytes")
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
        llm_int8_skip_modules=["lm_head", *(f"model.{name}" for name in family.vision_modules)],
    )


def _load_config(name: str) -> Any:
    if Path(name, "adapter_config.json").exists():
        raise InputError(f"{name} is an adapter, not a model: pass it with --adapter")
    try:
        return AutoConfig.from_pretrained(absolute(name), trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot load the model {name}: {error}") from None
