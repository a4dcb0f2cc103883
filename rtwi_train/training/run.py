"""What both trainers do around training: loading, guarding earlier results, and saving."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from peft import LoraConfig, PeftModel, get_peft_model
from torch import nn
from transformers import set_seed

from rtwi_train.data import DataSource, load_questions
from rtwi_train.errors import InputError
from rtwi_train.files import checkpoints_with
from rtwi_train.models.loading import base_model_of, load_adapter, load_model, load_processor
from rtwi_train.models.policy import Policy, family_of, vision_parameters
from rtwi_train.plugins import Function
from rtwi_train.question import Question
from rtwi_train.rollout.episode import Environment
from rtwi_train.rollout.tools import Toolbox
from rtwi_train.settings import load_settings, overridden, save_settings


def training_questions(args: Any, given: DataSource | None) -> list[Question]:
    if given is None and not args.data:
        raise InputError("no training data: set `data` in the config, or pass train_dataset")
    return load_questions(args.data if given is None else given, args.columns or (), args.skip_bad_rows)


def prepare_policy(
    model: Any, args: Any, processor: Any, peft_config: Any, tools: Iterable[str | Function]
) -> tuple[Policy, Environment]:
    """The model to train, with the right parameters frozen, and the rules of its conversations."""
    toolbox = Toolbox([*(args.tools or []), *tools])
    adapter_base = args.adapter and base_model_of(args.adapter)
    model = (args.model_name_or_path or adapter_base) if model is None else model
    if model is None:
        raise InputError("no model: set `model_name_or_path` or `adapter` in the config, or pass model")
    if isinstance(model, PeftModel) and (args.adapter or peft_config):
        raise InputError("the model already has an adapter, so neither `adapter` nor peft_config can be given")
    named = isinstance(model, str | Path)
    source = str(model) if named else model.config.name_or_path
    settings = overridden(load_settings(args.adapter, source, tool_names=toolbox.names), vars(args))
    set_seed(args.seed)
    if named:
        # Small updates vanish in 16-bit weights, so weights that are trained stay in float32.
        model = load_model(source, args.dtype or ("bfloat16" if args.bf16 and args.use_peft else "float32"))
    family_of(model.config)
    policy = Policy(_make_trainable(model, args, peft_config), processor or load_processor(model))
    return policy, Environment(policy.family, settings, toolbox)


def _make_trainable(model: Any, args: Any, peft_config: Any) -> Any:
    if isinstance(model, PeftModel):
        if not any(parameter.requires_grad for parameter in model.parameters()):
            raise InputError("the model's adapter is frozen; load it with is_trainable=True")
        return model
    if args.adapter:
        return load_adapter(model, args.adapter, is_trainable=True)
    if peft_config or args.use_peft:
        return get_peft_model(model, peft_config or _lora_config(model, args))
    for parameter in vision_parameters(model):
        parameter.requires_grad_(args.train_vision)
    return model


def _lora_config(model: Any, args: Any) -> LoraConfig:
    """LoRA on every linear layer of the backbone's language model, and of its vision tower if that is trained."""
    frozen = () if args.train_vision else family_of(model.config).vision_modules
    parts = {name: part for name, part in model.model.named_children() if name not in frozen}
    leaves = {
        name.rpartition(".")[2]
        for part in parts.values()
        for name, module in part.named_modules()
        if isinstance(module, nn.Linear)
    }
    # `patch_embed.proj` shares its name with linear layers, but is a convolution.
    pattern = rf"model\.({'|'.join(parts)})\.(?!patch_embed).*\.({'|'.join(sorted(leaves))})"
    return LoraConfig(r=args.lora_r, lora_alpha=args.lora_alpha, target_modules=pattern)


def checkpoint_to_resume(args: Any, resume: str | bool | None) -> str | None:
    """Also refuses to write over another run."""
    folder = Path(args.output_dir)
    if resume in ("latest", "true", True):
        # The trainer's state is written last, so a checkpoint without it was cut short.
        whole = checkpoints_with(folder, "trainer_state.json")
        if not whole:
            raise InputError(f"{folder} has no whole checkpoint to resume from")
        return str(whole[-1])
    checkpoint = Path(str(resume)) if resume else None
    if checkpoint and not (checkpoint / "trainer_state.json").exists():
        raise InputError(f"{checkpoint} is not a whole checkpoint")
    occupied = any(next(folder.glob(pattern), None) for pattern in ("checkpoint-*", "*.safetensors"))
    if occupied and not (checkpoint and checkpoint.resolve().parent == folder.resolve()):
        raise InputError(
            f"{folder} already holds a run. Choose another output_dir, or continue with --resume_from_checkpoint latest"
        )
    return str(checkpoint) if checkpoint else None


class Run:
    """Mixed into both trainers."""

    args: Any
    environment: Environment

    def train(self, resume_from_checkpoint: str | bool | None = None, **kwargs: Any) -> Any:
        resume = checkpoint_to_resume(self.args, resume_from_checkpoint or self.args.resume_from_checkpoint)
        settings = self.environment.settings
        saved = vars(load_settings(resume, tool_names=self.environment.toolbox.names, default=settings))
        if changed := [f"{name} {value!r:.60}" for name, value in saved.items() if value != getattr(settings, name)]:
            raise InputError(
                f"{resume} was trained with {', '.join(changed)}; to change that, start from it as `adapter`"
            )
        output = super().train(resume, **kwargs)  # type: ignore[misc]
        self.save_state()  # type: ignore[attr-defined]
        return output

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        if self.args.should_save:
            folder = Path(output_dir or self.args.output_dir)
            save_settings(folder, self.environment.settings, self.environment.toolbox.names)
        super().save_model(output_dir, *args, **kwargs)  # type: ignore[misc]
