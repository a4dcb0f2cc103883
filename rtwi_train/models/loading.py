"""Loading models and adapters from folders or the Hub. Code that comes with a model is never run."""

from copy import deepcopy
from importlib.util import find_spec
from pathlib import Path

import torch
from peft import PeftConfig, PeftModel
from safetensors import SafetensorError, safe_open
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
    BitsAndBytesConfig,
    PreTrainedConfig,
    PreTrainedModel,
)

from rtwi_train.core.errors import InputError
from rtwi_train.core.files import absolute
from rtwi_train.models.device import no_hub_kernels, use_local_kernels
from rtwi_train.models.families import TEXT_MODEL_TYPES, check_architecture, family_of
from rtwi_train.models.families.base import Family, Processor
from rtwi_train.models.parts import Model, vision_modules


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


def load_adapter(model: PreTrainedModel, adapter: str, **options: object) -> PeftModel:
    try:
        return PeftModel.from_pretrained(model, adapter, torch_device="cpu", **options)
    except (ValueError, RuntimeError) as error:
        reason = " ".join(str(error).split())[:200]
        raise InputError(f"{adapter}, made for {base_model_of(adapter)}, does not fit this model: {reason}") from None


def load_family(model: str | Model, processor: Processor | None = None) -> Family:
    """All that is needed to talk to a model, named or loaded, but its weights."""
    config = _load_config(model) if isinstance(model, str) else model.config
    check_architecture(config)
    if processor is None and not config.name_or_path:
        raise InputError("this model was not loaded from a folder or the Hub; pass its processor as processing_class")
    try:
        processor = processor or AutoProcessor.from_pretrained(config.name_or_path, trust_remote_code=False)
    except (OSError, ValueError, ImportError) as error:
        raise InputError(f"cannot load the processor or tokenizer of {config.name_or_path}: {error}") from None
    return family_of(config, processor)


def load_model(name: str, dtype: str, **options: object) -> PreTrainedModel:
    # Adapters record the name, and must load from any working directory.
    with no_hub_kernels():
        auto_class = _auto_class(_load_config(name))
        model = auto_class.from_pretrained(absolute(name), dtype=dtype, trust_remote_code=False, **options)
    use_local_kernels(model)
    return model


def skeleton(config: PreTrainedConfig) -> PreTrainedModel:
    """The model's modules and shapes, without any memory."""
    with torch.device("meta"), no_hub_kernels():
        return _auto_class(config).from_config(deepcopy(config))


def four_bit(config: PreTrainedConfig, dtype: str) -> BitsAndBytesConfig:
    """QLoRA's quantisation, of the language model's layers alone."""
    if not find_spec("bitsandbytes"):
        raise InputError("load_in_4bit needs bitsandbytes: pip install bitsandbytes")
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
        llm_int8_skip_modules=["lm_head", *vision_modules(skeleton(config))],
    )


def _auto_class(config: PreTrainedConfig) -> type[AutoModelForCausalLM | AutoModelForImageTextToText]:
    return AutoModelForCausalLM if config.model_type in TEXT_MODEL_TYPES else AutoModelForImageTextToText


def _load_config(name: str) -> PreTrainedConfig:
    if Path(name, "adapter_config.json").exists():
        raise InputError(f"{name} is an adapter, not a model: pass it with --adapter")
    try:
        return AutoConfig.from_pretrained(absolute(name), trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot load the model {name}: {error}") from None
