"""From a config to the questions, the conversation's rules and the model. All but the last need no weights."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from peft import LoraConfig, PeftConfig, PeftModel, get_peft_model
from torch import nn
from transformers import set_seed

from rtwi_train.core.errors import InputError, refuse_changes
from rtwi_train.core.plugins import Function
from rtwi_train.core.question import Question
from rtwi_train.core.settings import Settings, load_settings, overridden
from rtwi_train.data import DataSource, load_questions
from rtwi_train.models.families.base import Family
from rtwi_train.models.loading import base_model_of, four_bit, load_adapter, load_family, load_model
from rtwi_train.models.policy import Policy, vision_parameters, without_peft
from rtwi_train.rollout.episode import Environment
from rtwi_train.rollout.tools import Toolbox


def training_questions(args: Any, given: DataSource | None) -> list[Question]:
    if given is None and not args.data:
        raise InputError("no training data: set `data` in the config, or pass train_dataset")
    return load_questions(args.data if given is None else given, args.columns or (), args.skip_bad_rows)


def chosen_model(model: Any, args: Any) -> Any:
    """A name, or a loaded model."""
    adapter_base = args.adapter and base_model_of(args.adapter)
    model = (args.model_name_or_path or adapter_base) if model is None else model
    if model is None:
        raise InputError("no model: set `model_name_or_path` or `adapter` in the config, or pass model")
    return str(model) if isinstance(model, Path) else model


def prepare_environment(model: Any, args: Any, processor: Any, tools: Iterable[str | Function]) -> Environment:
    family = load_family(model, processor)
    toolbox = Toolbox([*(args.tools or []), *tools], family.boxes_in_pixels)
    default = Settings(system_prompt=family.system_prompt)
    saved = load_settings(args.adapter, family.config.name_or_path, tool_names=toolbox.names, default=default)
    return Environment(family, overridden(saved, vars(args)), toolbox)


def lora_options(args: Any, given: PeftConfig | None = None) -> dict[str, Any] | None:
    """peft's config, as far as it is known without weights. An adapter or a `given` config fixes the LoRA shape."""
    asked = {name: value for name, value in (("r", args.lora_r), ("lora_alpha", args.lora_alpha)) if value}
    if not (config := PeftConfig.from_pretrained(args.adapter) if args.adapter else given):
        return {"r": 16, "lora_alpha": 32} | asked if args.use_peft else None
    fixed = {"lora_r": getattr(config, "r", None), "lora_alpha": getattr(config, "lora_alpha", None)}
    problem = f"{args.adapter or 'the given adapter or peft_config'} has a shape of its own, which no option can change"
    refuse_changes(fixed, {name: getattr(args, name) for name in fixed if getattr(args, name)}, problem)
    return config.to_dict()


def prepare_policy(model: Any, args: Any, family: Family, peft_config: Any) -> Policy:
    """The model to train, with the right parameters frozen."""
    if isinstance(model, PeftModel) and (args.adapter or peft_config):
        raise InputError("the model already has an adapter, so neither `adapter` nor peft_config can be given")
    if args.adapter and peft_config:
        raise InputError("`adapter` has a config of its own, so peft_config cannot be given")
    lora_options(args, model.active_peft_config if isinstance(model, PeftModel) else peft_config)
    set_seed(args.seed)
    if isinstance(model, str):
        # Small updates vanish in 16-bit weights, so weights that are trained stay in float32.
        dtype = args.dtype or ("bfloat16" if args.bf16 and args.use_peft else "float32")
        quantised = (
            {"quantization_config": four_bit(family, dtype), "device_map": args.device} if args.load_in_4bit else {}
        )
        model = load_model(model, dtype, **quantised)
    elif args.load_in_4bit:
        raise InputError("load_in_4bit needs the model's name, not a loaded model")
    if args.zero_stage == 3:
        # Its loader notes renamings that it did not apply. Saving would undo them, to names that nothing loads.
        without_peft(model)._weight_conversions = None
    model = _make_trainable(model, args, family, peft_config)
    if args.train_vision and not any(parameter.requires_grad for parameter in vision_parameters(model)):
        raise InputError("train_vision is true, but this model or adapter has nothing to train in a vision tower")
    return Policy(model, family, args.bf16 or args.fp16)


def _make_trainable(model: Any, args: Any, family: Family, peft_config: Any) -> Any:
    if isinstance(model, PeftModel):
        if not any(parameter.requires_grad for parameter in model.parameters()):
            raise InputError("the model's adapter is frozen; load it with is_trainable=True")
        return model
    # ZeRO-3 gathers parameters of one dtype only, and keeps float32 copies of its own.
    options = {"autocast_adapter_dtype": args.zero_stage != 3}
    if args.adapter:
        return load_adapter(model, args.adapter, is_trainable=True, **options)
    if peft_config or args.use_peft:
        return get_peft_model(model, peft_config or _lora_config(model, args, family), **options)
    for parameter in vision_parameters(model):
        parameter.requires_grad_(args.train_vision)
    return model


def _lora_config(model: Any, args: Any, family: Family) -> LoraConfig:
    """LoRA on every linear layer of the backbone's language model, and of its vision tower if that is trained."""
    frozen = () if args.train_vision else family.vision_modules
    parts = {name: part for name, part in model.model.named_children() if name not in frozen}
    leaves = {
        name.rpartition(".")[2]
        for part in parts.values()
        for name, module in part.named_modules()
        if isinstance(module, nn.Linear)
    }
    # These share their names with linear layers: `patch_embed.proj` is a convolution, and `layers.0` a whole block.
    pattern = rf"model\.({'|'.join(parts)})\.(?!patch_embed|(layers|blocks)\.\d+$).*\.({'|'.join(sorted(leaves))})"
    return LoraConfig(**lora_options(args) or {}, target_modules=pattern)
