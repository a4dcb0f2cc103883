"""From a config to the questions, the conversation's rules and the model."""

import sys
from collections.abc import Iterable
from pathlib import Path

from peft import LoraConfig, PeftConfig, PeftModel, get_peft_model
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from transformers import PreTrainedConfig, set_seed

from rtwi_train.backends import ranks
from rtwi_train.backends.base import Backend
from rtwi_train.backends.choosing import choose_backend
from rtwi_train.core.errors import InputError, refuse_changes
from rtwi_train.core.options import refuse_unused
from rtwi_train.core.plugins import Function
from rtwi_train.core.question import Question
from rtwi_train.data import DataSource, load_questions
from rtwi_train.models.families.base import Processor
from rtwi_train.models.loading import base_model_of, four_bit, load_adapter, load_family, load_model, skeleton
from rtwi_train.models.parts import Model, vision_modules, vision_parameters, without_peft
from rtwi_train.rollout.environment import Environment
from rtwi_train.training.config import LORA_OPTIONS, RunOptions

Optimizers = tuple[Optimizer | None, LRScheduler | None]


def training_questions(args: RunOptions, given: DataSource | None) -> list[Question]:
    if (source := args.data if given is None else given) is None:
        raise InputError("no training data: set `data` in the config, or pass train_dataset")
    return load_questions(source, args.columns or (), args.skip_bad_rows, getattr(args, "unlabelled", False))


def lora_options(args: RunOptions, given: PeftConfig | None = None) -> dict[str, object] | None:
    """peft's config, as far as it is known without weights. An adapter or a `given` config fixes the LoRA shape."""
    if not (config := PeftConfig.from_pretrained(args.adapter) if args.adapter else given):
        asked = {key: getattr(args, name) for name, key in LORA_OPTIONS.items() if getattr(args, name) is not None}
        return {"r": 16, "lora_alpha": 32, "lora_dropout": 0.0, **asked} if args.use_peft else None
    refuse_unused(args, ["lora_target_modules"], "a new adapter")
    fixed = {name: getattr(config, key, None) for name, key in LORA_OPTIONS.items()}
    problem = f"{args.adapter or 'the given adapter or peft_config'} has a shape of its own, which no option can change"
    refuse_changes(fixed, {name: getattr(args, name) for name in fixed if getattr(args, name)}, problem)
    return config.to_dict()


class Setup:
    """A run's model and conversation. Making it checks them without loading any weights, and `load` does the rest."""

    def __init__(
        self,
        args: RunOptions,
        model: str | Path | Model | None,
        processor: Processor | None,
        tools: Iterable[str | Function],
        questions: Iterable[Question],
    ) -> None:
        adapter_base = args.adapter and base_model_of(args.adapter)
        model = (args.model_name_or_path or adapter_base) if model is None else model
        if model is None:
            raise InputError("no model: set `model_name_or_path` or `adapter` in the config, or pass model")
        self._args, self._model = args, str(model) if isinstance(model, Path) else model
        family = load_family(self._model, processor)
        _check_experts(args, family.config.get_text_config())
        questions = list(questions)
        family.check_questions(questions)
        self._text_only = next((item for item in questions if item.image is None and family.reads_images), None)
        self._check_text_only(args.train_vision)
        self.environment = Environment.load(family, args.adapter, [*(args.tools or []), *tools], vars(args))
        if args.lora_target_modules:
            _lora_targets(skeleton(family.config), args)
        self._backend = choose_backend(vars(args), self.environment.family, self.environment.settings)

    def load(self, peft_config: PeftConfig | None) -> Backend:
        """The back end, with the model to train and the right parameters frozen."""
        args, model, family = self._args, self._model, self.environment.family
        if isinstance(model, PeftModel) + bool(args.adapter) + bool(peft_config) > 1:
            raise InputError("give only one of a model that already has an adapter, `adapter` and peft_config")
        lora_options(args, getattr(model, "active_peft_config", peft_config))
        set_seed(args.seed)
        if isinstance(model, str):
            # Small updates vanish in 16-bit weights, so weights that are trained stay in float32.
            dtype = args.dtype or ("bfloat16" if args.bf16 and args.use_peft else "float32")
            options = {}
            if args.load_in_4bit:
                options = {"quantization_config": four_bit(family.config, dtype), "device_map": args.device}
            model = load_model(model, dtype, **options)
        elif args.load_in_4bit:
            raise InputError("load_in_4bit needs the model's name, not a loaded model")
        if args.zero_stage == 3:
            # Its loader notes renamings that it did not apply. Saving would undo them, to names that nothing loads.
            without_peft(model)._weight_conversions = None
        model = _make_trainable(model, args, peft_config)
        trains_vision = any(parameter.requires_grad for parameter in vision_parameters(model))
        self._check_text_only(trains_vision)
        if args.train_vision and not trains_vision:
            raise InputError("train_vision is true, but this model or adapter has nothing to train in a vision tower")
        return self._backend(model)

    def _check_text_only(self, trains_vision: bool) -> None:
        """A rank whose pass has no image would skip the vision tower, and the others would wait for it there."""
        if self._text_only and self._args.world_size > 1 and (trains_vision or self._args.zero_stage == 3):
            raise InputError(
                f"question {self._text_only.id!r} has no image. On several processes, such rows need a frozen vision "
                "tower, and DDP or ZeRO-2"
            )


def _check_experts(args: RunOptions, text: PreTrainedConfig) -> None:
    """A router's balancing loss is not a sum over traces, so no weighting of the passes gives that of their batch."""
    if args.load_in_4bit and hasattr(text, "moe_intermediate_size"):
        raise InputError("load_in_4bit would leave this model's experts, which are nearly all its weights, as they are")
    declared = getattr(text, "router_aux_loss_coef", 0) if args.router_aux_loss_coef is None else 0
    if args.router_aux_loss_coef or (declared and getattr(text, "output_router_logits", False)):
        source = "output_router_logits in the model's config" if declared else "router_aux_loss_coef"
        raise InputError(
            f"{source} asks for the router's balancing loss, which would depend on how a batch is split into passes. "
            "Set router_aux_loss_coef: 0 to train without it"
        )
    if declared and ranks.rank() == 0:
        print(
            f"Note: the router's balancing loss is left out, as in the model's own forward pass. trl would add it with "
            f"a weight of {declared:g}.",
            file=sys.stderr,
        )


def _make_trainable(model: Model, args: RunOptions, peft_config: PeftConfig | None) -> Model:
    if isinstance(model, PeftModel):
        if not any(parameter.requires_grad for parameter in model.parameters()):
            raise InputError("the model's adapter is frozen; load it with is_trainable=True")
        return model
    # ZeRO-3 gathers parameters of one dtype only, and keeps float32 copies of its own.
    options = {"autocast_adapter_dtype": args.zero_stage != 3}
    if args.adapter:
        return load_adapter(model, args.adapter, is_trainable=True, **options)
    if peft_config or args.use_peft:
        config = peft_config or LoraConfig(**lora_options(args) or {}, target_modules=_lora_targets(model, args))
        return get_peft_model(model, config, **options)
    for parameter in vision_parameters(model):
        parameter.requires_grad_(args.train_vision)
    return model


def _lora_targets(model: Model, args: RunOptions) -> list[str]:
    """The linear layers of the language model, and of the vision tower if that is trained; or those asked for."""
    parts = [model.get_decoder(), *(vision_modules(model).values() if args.train_vision else ())]
    layers = {module for part in parts for module in part.modules() if isinstance(module, nn.Linear)}
    names = [name for name, module in model.named_modules() if module in layers]
    if args.lora_target_modules in (None, [], ["all-linear"]):
        return names
    endings = tuple(f".{target}" for target in args.lora_target_modules or ())
    if missing := [end[1:] for end in endings if not any(f".{name}".endswith(end) for name in names)]:
        kinds = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in names))
        raise InputError(f"lora_target_modules: {missing[0]} is none of the linear layers that are trained: {kinds}")
    return [name for name in names if f".{name}".endswith(endings)]
