"""Which of transformers' and trl's options are honoured, and the values that they may have."""

import json
from contextlib import suppress
from dataclasses import fields
from typing import Annotated, Any, Literal

import torch
from pydantic import AfterValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from transformers import IntervalStrategy, SchedulerType, Trainer, TrainingArguments, get_scheduler
from transformers.integrations import get_available_reporting_integrations
from transformers.trainer_utils import HubStrategy, SaveStrategy
from transformers.training_args import OptimizerNames
from trl import GRPOConfig

from rtwi_train.core.errors import InputError
from rtwi_train.core.options import Seed, Share, refuse_unused

SAPO = ("sapo_temperature_neg", "sapo_temperature_pos")
VESPO = ("vespo_k_pos", "vespo_lambda_pos", "vespo_k_neg", "vespo_lambda_neg")
COLOCATE = ("vllm_gpu_memory_utilization", "vllm_max_model_length", "vllm_enable_sleep_mode")
VLLM = (
    *("vllm_mode", "vllm_server_base_url", "vllm_server_timeout"),
    *(f"vllm_importance_sampling_{name}" for name in ("correction", "mode", "clip_min", "clip_max")),
)
EVALUATION = ("eval_strategy", "eval_on_start", "do_eval", "eval_steps", "eval_delay")

_HONOURED_GRPO_OPTIONS = {
    *("num_generations", "max_completion_length", "generation_batch_size", "steps_per_generation", "num_iterations"),
    *("temperature", "shuffle_dataset", "disable_dropout", "reward_weights", "scale_rewards"),
    *("loss_type", "epsilon", "epsilon_high", "delta", "importance_sampling_level", "mask_truncated_completions"),
    *("beta", "use_bias_correction_kl", "sync_ref_model", "ref_model_mixup_alpha", "ref_model_sync_steps"),
    *("log_completions", "num_completions_to_print", "log_unique_prompts", "router_aux_loss_coef"),
    *("use_vllm", *VLLM, *COLOCATE, *SAPO, *VESPO),
}
LIBRARY_OPTIONS = {item.name for item in fields(GRPOConfig)}
_ADDED_BY_GRPO = LIBRARY_OPTIONS - {item.name for item in fields(TrainingArguments)}
# These must stay at their defaults. So must any option that trl adds later.
REFUSED = {
    *("do_predict", "auto_find_batch_size", "enable_jit_checkpoint", "label_names"),
    *("label_smoothing_factor", "neftune_noise_alpha", "use_liger_kernel", "liger_kernel_config", "torch_compile"),
    *("torch_compile_backend", "torch_compile_mode", "fsdp", "fsdp_config", "parallelism_config"),
    *("remove_unused_columns", "train_sampling_strategy", "length_column_name", "include_num_input_tokens_seen"),
    # These belong to transformers' evaluation loop, which never runs.
    *("per_device_eval_batch_size", "eval_accumulation_steps", "eval_do_concat_batches", "eval_use_gather_object"),
    *("prediction_loss_only", "include_for_metrics", "batch_eval_metrics", "bf16_full_eval", "fp16_full_eval"),
    *(_ADDED_BY_GRPO - _HONOURED_GRPO_OPTIONS),
}


def _json_object(text: str) -> str:
    """transformers reads the text itself, but its errors name no option."""
    try:
        if text.startswith("{") and json.loads(text) is not None:
            return text
    except ValueError:
        pass
    raise ValueError("should be a mapping, or a JSON object")


_Keywords = Annotated[str, AfterValidator(_json_object)] | dict[str, Any] | None
_SwitchOrText = Annotated[bool | str | None, Field(union_mode="left_to_right")]
_BelowOne = Annotated[float, Field(ge=0, lt=1)]

# Stricter types than the libraries declare. The other options are checked against the libraries' own.
NARROWED: dict[str, Any] = {
    **dict.fromkeys(("num_iterations", "ref_model_sync_steps", "ddp_timeout"), PositiveInt),
    **dict.fromkeys(("generation_batch_size", "steps_per_generation", "torch_empty_cache_steps"), PositiveInt | None),
    **dict.fromkeys(("ddp_bucket_cap_mb", "dataloader_prefetch_factor", "vllm_max_model_length"), PositiveInt | None),
    **dict.fromkeys(("temperature", "adam_epsilon", "vllm_server_timeout", *SAPO), PositiveFloat),
    **dict.fromkeys(("epsilon_high", "delta", "vllm_importance_sampling_clip_max"), PositiveFloat | None),
    **dict.fromkeys(("warmup_steps", "weight_decay", "max_grad_norm", "eval_delay", "epsilon"), NonNegativeFloat),
    **dict.fromkeys(VESPO, NonNegativeFloat),
    **dict.fromkeys(("eval_steps", "vllm_importance_sampling_clip_min"), NonNegativeFloat | None),
    **dict.fromkeys(("adam_beta1", "adam_beta2"), _BelowOne),
    **dict.fromkeys(("eval_strategy", "logging_strategy"), IntervalStrategy),
    **dict.fromkeys(("activation_checkpointing_kwargs", "gradient_checkpointing_kwargs"), _Keywords),
    **dict.fromkeys(("resume_from_checkpoint", "trackio_static_space_id"), _SwitchOrText),
    **dict.fromkeys(("fsdp", "include_num_input_tokens_seen"), _SwitchOrText),
    "gradient_accumulation_steps": PositiveInt,
    "dataloader_num_workers": NonNegativeInt,
    **dict.fromkeys(("save_total_limit", "num_completions_to_print"), NonNegativeInt | None),
    "ref_model_mixup_alpha": Share,
    "seed": Seed,
    "data_seed": Seed | None,
    "save_strategy": SaveStrategy,
    "hub_strategy": HubStrategy,
    "optim": OptimizerNames,
    "lr_scheduler_type": SchedulerType,
    "lr_scheduler_kwargs": _Keywords,
    "importance_sampling_level": Literal["token", "sequence"],
    "accelerator_config": Any,  # also an AcceleratorConfig, which transformers checks
}


def check_usable(args: TrainingArguments) -> None:
    """Refuses what the trainer would fail on only after loading the weights."""
    scheduler, keywords = args.lr_scheduler_type.value, args.lr_scheduler_kwargs
    if scheduler in ("constant", "constant_with_warmup"):
        refuse_unused(args, ["lr_scheduler_kwargs"], "a scheduler that is not constant")
    try:
        get_scheduler(scheduler, torch.optim.SGD([torch.zeros(1)], args.learning_rate or 1), 1, 100, keywords)
    except (ValueError, TypeError) as error:
        raise InputError(f"lr_scheduler_kwargs {keywords} do not fit lr_scheduler_type {scheduler}: {error}") from None
    try:
        with suppress(ValueError):  # some optimizers need the model
            Trainer.get_optimizer_cls_and_kwargs(args)
    except ImportError as error:
        raise InputError(f"optim {args.optim.value} is not installed: {error}") from None
    for name in args.report_to:
        if name not in get_available_reporting_integrations():
            raise InputError(f"report_to {name!r} is not an integration of transformers that is installed")
    metric = args.metric_for_best_model
    # A cold start is evaluated by its loss alone, and GRPO by all but that.
    is_evaluated = metric and args.eval_strategy != "no" and metric.endswith("loss") != isinstance(args, GRPOConfig)
    if (metric or args.save_strategy == "best") and not is_evaluated:
        raise InputError(
            "metric_for_best_model, save_strategy best and an lr_scheduler_type that follows a metric need eval_data, "
            "and one of its metrics as metric_for_best_model, such as rtwi, or loss in a cold start"
        )
