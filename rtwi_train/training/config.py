"""The options of both trainers. docs/training.md describes them."""

import math
import os
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from typing import Any, get_args

import torch
from transformers import TrainingArguments
from trl import GRPOConfig

from rtwi_train.backends.vllm.server import KEY_VARIABLE
from rtwi_train.core.addresses import check_address
from rtwi_train.core.errors import InputError
from rtwi_train.core.sampling import BACKEND_HELP, BackendName
from rtwi_train.core.settings import DTYPES, Settings, overridden
from rtwi_train.models.loading import has_fast_bfloat16
from rtwi_train.rtwi.rewards import DEFAULT_WEIGHTS, SHAPINGS, Scores

# What each of trl's losses averages over within one call. The last three divide by the whole batch's tokens.
LOSS_UNITS = {
    **dict.fromkeys(("grpo", "dr_grpo", "sapo", "luspo"), "traces"),
    "bnpo": "tokens",
    **dict.fromkeys(("dapo", "cispo", "vespo"), None),
}

# Every other option that GRPOConfig adds must stay at its default, so one that trl adds later is refused too.
_HONOURED_GRPO_OPTIONS = {
    *("num_generations", "max_completion_length", "generation_batch_size", "steps_per_generation", "num_iterations"),
    *("temperature", "shuffle_dataset", "disable_dropout", "reward_weights", "scale_rewards"),
    *("loss_type", "epsilon", "epsilon_high", "delta", "importance_sampling_level", "mask_truncated_completions"),
    *("sapo_temperature_neg", "sapo_temperature_pos", "vespo_k_pos", "vespo_lambda_pos", "vespo_k_neg"),
    *("vespo_lambda_neg", "beta", "use_bias_correction_kl", "sync_ref_model", "ref_model_mixup_alpha"),
    *("ref_model_sync_steps", "use_vllm", "vllm_server_base_url", "vllm_server_timeout"),
    *(f"vllm_importance_sampling_{name}" for name in ("correction", "mode", "clip_min", "clip_max")),
}
_REFUSED_TRAINER_OPTIONS = (
    *("do_predict", "load_best_model_at_end", "auto_find_batch_size", "enable_jit_checkpoint"),
    *("label_smoothing_factor", "neftune_noise_alpha", "use_liger_kernel", "torch_compile", "torch_compile_backend"),
    *("torch_compile_mode", "fsdp", "parallelism_config", "remove_unused_columns", "train_sampling_strategy"),
    "include_num_input_tokens_seen",
)
_EVALUATION_OPTIONS = ("eval_strategy", "eval_on_start", "do_eval")
_SAVED = " Default: as saved with the adapter or model, else as in docs/training.md."


def option(default: Any, text: str) -> Any:
    return field(default=default, metadata={"help": text})


@dataclass
class RunOptions:
    """The model, the data and the conversation."""

    model_name_or_path: str | None = option(None, "A folder or Hub id. Default: the adapter's base model.")
    adapter: str | None = option(None, "A LoRA adapter to go on training.")
    data: str | None = option(None, "A question file, a benchmark's name, hub:ID or signs. See docs/data.md.")
    columns: list[str] | None = option(None, "Which of the data's columns hold what, as question=prompt.")
    skip_bad_rows: bool = option(False, "Report bad rows and go on without them.")
    dtype: str | None = option(None, "Of the weights. Default: bfloat16 for LoRA under bf16, else float32.")
    use_peft: bool = option(True, "Train a LoRA adapter; false trains the weights themselves.")
    load_in_4bit: bool = option(False, "QLoRA: hold the language model's weights in four bits.")
    lora_r: int | None = option(None, "The rank of a new adapter. Default: 16.")
    lora_alpha: int | None = option(None, "The scale of a new adapter. Default: 32.")
    backend: BackendName = option("auto", BACKEND_HELP)
    train_vision: bool = option(False, "Train the vision tower too. Images are then encoded again in every pass.")
    tools: list[str] | None = option(None, "Your own tools, as module:function.")
    system_prompt: str | None = option(None, "The system prompt." + _SAVED)
    describe_tools: bool | None = option(None, "Put the tools' schemas in the prompt." + _SAVED)
    min_pixels: int | None = option(None, "Smaller overviews are enlarged." + _SAVED)
    max_pixels: int | None = option(None, "Larger overviews are reduced." + _SAVED)
    crop_min_pixels: int | None = option(None, "Smaller crops are enlarged." + _SAVED)
    crop_max_pixels: int | None = option(None, "Larger crops are reduced." + _SAVED)
    max_turns: int | None = option(None, "Turns in a trace, the answer's included." + _SAVED)
    max_turn_tokens: int | None = option(None, "Sampled tokens in a turn." + _SAVED)
    max_completion_length: int | None = option(None, "Tokens after the prompt, observations included." + _SAVED)
    max_cycles: int | None = option(None, "Think-answer cycles that a trace may ask for." + _SAVED)
    min_cycles: int | None = option(None, "Cycles that a trace is prompted through, asking or not." + _SAVED)
    # Defaults that differ from transformers'.
    bf16: bool | None = option(None, "Mixed precision. Default: on where a GPU has bfloat16.")
    activation_checkpointing: bool | None = option(None, "Gradient checkpointing. Default: on.")
    remove_unused_columns: bool = option(False, "Not supported.")
    logging_steps: float = option(10, "Log every this many steps.")

    @property
    def zero_stage(self: Any) -> int:
        return self.deepspeed_plugin.zero_stage if self.deepspeed_plugin else 0

    def __getstate__(self) -> dict[str, Any]:
        """Every checkpoint holds a pickle of the config, which must not hold a key."""
        return {**vars(self), "hub_token": None}

    def _prepare(self: Any) -> None:
        self._refuse_changes(_REFUSED_TRAINER_OPTIONS)
        self._check_switches()
        overridden(Settings(), vars(self))
        self._check_choice("dtype", (None, *DTYPES))
        self._check_choice("backend", get_args(BackendName))
        self._check_positive(*(name for name in ("lora_r", "lora_alpha") if getattr(self, name) is not None))
        self._check_positive("per_device_train_batch_size", "gradient_accumulation_steps")
        for name in ("adapter", "load_in_4bit", "use_vllm"):
            if getattr(self, name, None) and not self.use_peft:
                raise InputError(f"{name} needs use_peft: true")
        if self.bf16 is None:
            self.bf16 = has_fast_bfloat16() and not self.fp16 and not self.use_cpu
        if self.activation_checkpointing is None and self.gradient_checkpointing is None:
            self.activation_checkpointing = True
        self.dataloader_pin_memory = False  # batches hold no tensors
        if not torch.accelerator.is_available():
            os.environ.setdefault("DS_ACCELERATOR", "cpu")  # or DeepSpeed, if installed, warns on standard output
            self.use_cpu |= self.ddp_backend is None  # several CPU processes would otherwise each train alone

    def _check_resolved(self: Any) -> None:
        if self.n_gpu > 1:
            raise InputError(
                f"{self.n_gpu} GPUs are visible to one process. Use them all with `accelerate launch recipes/grpo.py` "
                "(or recipes/sft.py), or choose one with CUDA_VISIBLE_DEVICES=0"
            )
        if self.load_in_4bit and self.zero_stage == 3:
            raise InputError("load_in_4bit cannot be sharded by ZeRO-3; use DDP or ZeRO-2")
        if self.activation_checkpointing_kwargs:  # without this key, torch would choose the reentrant kind
            self.activation_checkpointing_kwargs = {"use_reentrant": False, **self.activation_checkpointing_kwargs}
            if self.activation_checkpointing_kwargs["use_reentrant"]:
                raise InputError("use_reentrant is not supported: it drops the gradients of LoRA in the vision tower")

    def _refuse_changes(self, names: Iterable[str]) -> None:
        defaults = {item.name: item.default for item in fields(self)}
        for name in names:
            # The parser, like YAML, reads "no" as false.
            if getattr(self, name) not in (("no", False) if defaults[name] == "no" else (defaults[name],)):
                raise InputError(f"{name} is not supported by rtwi-train; remove it (it is {getattr(self, name)!r})")

    def _check_switches(self) -> None:
        for item in fields(self):
            if isinstance(item.default, bool) and not isinstance(getattr(self, item.name), bool):
                raise InputError(f"{item.name} must be true or false, not {getattr(self, item.name)!r}")

    def _check_choice(self, name: str, choices: Iterable[str | None]) -> None:
        if getattr(self, name) not in choices:
            raise InputError(f"{name} must be one of {', '.join(filter(None, choices))}, not {getattr(self, name)!r}")

    def _check_positive(self, *names: str) -> None:
        for name in names:
            if type(getattr(self, name)) is not int or getattr(self, name) < 1:
                raise InputError(f"{name} must be a whole number above 0, not {getattr(self, name)!r}")


@dataclass
class ColdStartConfig(RunOptions, TrainingArguments):
    traces: str | None = option(None, "Learn from the right traces of this trace file, not from the rows' boxes.")
    learning_rate: float = option(1e-4, "The initial learning rate.")
    num_train_epochs: float = option(1.0, "Passes over the demonstrations.")

    def __post_init__(self) -> None:
        self._prepare()
        self._refuse_changes(_EVALUATION_OPTIONS)
        super().__post_init__()
        self._check_resolved()


@dataclass
class RTWIConfig(RunOptions, GRPOConfig):
    shaping: str = option("agreement", "How reliability is rewarded: agreement, bonus, none, or the control shuffled.")
    correctness_weight: float = option(DEFAULT_WEIGHTS["correctness"], "Of being right.")
    mining_weight: float = option(DEFAULT_WEIGHTS["mining"], "Of the mining stage's reliability.")
    reasoning_weight: float = option(DEFAULT_WEIGHTS["reasoning"], "Of the reasoning stage's reliability.")
    leap_weight: float = option(DEFAULT_WEIGHTS["leap"], "Of the leap between the two.")
    tool_weight: float = option(DEFAULT_WEIGHTS["tool"], "Of being right and having zoomed.")
    reliability_k: int = option(16, "How many of a stage's largest entropies make its reliability.")
    reward_terms: list[str] | None = option(None, "Your own terms, as module:function, weighted by reward_weights.")
    judge_url: str | None = option(None, "An OpenAI-compatible endpoint that grades free text; none to match by rule.")
    judge_model: str | None = option(None, "The model that the judge's endpoint serves.")
    max_tokens_per_pass: int = option(16384, "The token budget of one forward and backward pass.")
    rollout_batch_size: int = option(64, "Traces sampled at a time on each device.")
    trace_steps: int = option(50, "Save some groups as a trace file every this many steps; 0 for never.")
    trace_groups: int = option(4, "How many groups to save.")
    max_refills: int = option(0, "Dynamic sampling: how often to replace a batch's groups that have no advantage.")
    mask_over_turn: bool = option(False, "Leave traces that hit the turn or token limit out of the loss.")
    eval_data: str | None = option(None, "Questions to vote on every eval_steps steps; by default, at every save.")
    eval_columns: list[str] | None = option(None, "As columns, for eval_data.")
    eval_limit: int | None = option(None, "Use only the first questions of eval_data.")
    eval_budget: int = option(8, "Traces for each of those questions.")
    # Defaults that differ from trl's.
    use_vllm: bool = option(False, "Sample on a vLLM server. See docs/vllm.md.")
    vllm_mode: str = option("server", "Only server is supported.")
    vllm_server_base_url: str = option("http://127.0.0.1:8000", "The server; or several, with commas between.")
    vllm_importance_sampling_mode: str = option("token_truncate", "As in trl. Its default can zero whole long traces.")
    learning_rate: float | None = option(None, "Default: 1e-5 for LoRA, 1e-6 for full fine-tuning.")
    scale_rewards: str = option("none", "none, or group to divide advantages by the group's deviation.")
    disable_dropout: bool = option(True, "Dropout would make the trained policy differ from the sampled one.")

    def __post_init__(self) -> None:
        self._prepare()
        for name, default in (("top_k", 0), ("top_p", 1.0)):
            if getattr(self, name) != default:
                raise InputError(f"{name} is not supported: sampling a truncated distribution biases the gradient")
        added = {item.name for item in fields(GRPOConfig)} - {item.name for item in fields(TrainingArguments)}
        self._refuse_changes(sorted(added - _HONOURED_GRPO_OPTIONS))
        self._check_positive("reliability_k", "max_tokens_per_pass", "rollout_batch_size", "trace_groups")
        self._check_positive("num_generations", "num_iterations")
        if not self.temperature > 0:
            raise InputError(f"temperature must be above 0, not {self.temperature}")
        if self.learning_rate is None:
            self.learning_rate = 1e-5 if self.use_peft else 1e-6
        self.reward_weights: list[float] | None = self.reward_weights or None
        self._check_groups_stay_whole()
        self._check_vllm()
        self._prepare_evaluation()
        if type(self.max_refills) is not int or self.max_refills < 0:
            raise InputError(f"max_refills must be a whole number, not {self.max_refills!r}")
        super().__post_init__()
        self._check_resolved()
        self._check_choice("shaping", SHAPINGS)
        self._check_choice("loss_type", LOSS_UNITS)
        self._check_choice("scale_rewards", ("none", "group"))
        self._check_choice("importance_sampling_level", ("token", "sequence"))
        self._check_steps_align()
        self._check_weights()

    @property
    def term_weights(self) -> dict[str, float]:
        return {name: getattr(self, f"{name}_weight") for name in DEFAULT_WEIGHTS}

    @property
    def steps_a_batch(self) -> int:
        """How many updates learn from one sampled batch."""
        return max(self.steps_per_generation * self.num_iterations // self.gradient_accumulation_steps, 1)

    def _check_vllm(self) -> None:
        modes = [f"{level}_{way}" for level in ("token", "sequence") for way in ("truncate", "mask")]
        self._check_choice("vllm_importance_sampling_mode", modes)
        for url in str(self.vllm_server_base_url).split(","):
            check_address(url.strip(), "the vLLM server", KEY_VARIABLE)
        if self.use_vllm and self.temperature != 1:
            raise InputError("use_vllm needs temperature 1: only then are its raw log-probabilities the sampler's own")
        if self.use_vllm and self.train_vision:
            raise InputError("use_vllm cannot go with train_vision: the server would ignore LoRA on the vision tower")

    def _prepare_evaluation(self: Any) -> None:
        if not self.eval_data:
            if self.eval_strategy not in ("no", False) or self.eval_on_start or self.do_eval or self.eval_steps:
                raise InputError("evaluation during training needs eval_data")
            return
        self._check_positive("eval_budget", *["eval_limit"] * (self.eval_limit is not None))
        if self.eval_strategy in ("no", False):
            self.eval_strategy = "steps"
        self.eval_steps = self.eval_steps or self.save_steps
        self.per_device_eval_batch_size = self.num_generations  # unused, but trl checks it

    def _check_groups_stay_whole(self) -> None:
        batch, size = self.per_device_train_batch_size, self.num_generations
        if batch % size:
            raise InputError(
                f"per_device_train_batch_size {batch} = {batch // size} x num_generations {size} + {batch % size}, "
                f"which cuts a group. Use a multiple of {size}, such as {(batch // size + 1) * size}. "
                "The memory of the update is set by max_tokens_per_pass, not by the batch size."
            )

    def _check_steps_align(self) -> None:
        per_rollout, per_update = self.steps_per_generation * self.num_iterations, self.gradient_accumulation_steps
        if max(per_rollout, per_update) % min(per_rollout, per_update):
            raise InputError(
                f"steps_per_generation {self.steps_per_generation} x num_iterations {self.num_iterations} = "
                f"{per_rollout} and gradient_accumulation_steps {per_update}: one must be a multiple of the other"
            )

    def _check_weights(self) -> None:
        if not all(math.isfinite(weight) for weight in [*self.term_weights.values(), *(self.reward_weights or [])]):
            raise InputError("reward weights must be finite numbers")
        shaped = sum(abs(self.term_weights[name]) for name in Scores._fields)
        if self.shaping == "agreement" and shaped >= self.correctness_weight / 3:
            warnings.warn(
                f"the mining, reasoning and leap weights sum to {shaped:g}, a third of correctness_weight or more, "
                "so a wrong trace may get a positive advantage",
                stacklevel=4,
            )
