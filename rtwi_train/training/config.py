"""The options of both trainers. docs/training.md describes them."""

import os
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, make_dataclass
from typing import Annotated, Any, ClassVar, Literal, get_args

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from transformers import TrainingArguments
from trl import GRPOConfig

from rtwi_train.backends.vllm.server import KEY_VARIABLE
from rtwi_train.core.addresses import check_address
from rtwi_train.core.errors import InputError
from rtwi_train.core.options import Share, check, option, options_of, overrides_of, refuse_unused
from rtwi_train.core.plugins import Function, function_name
from rtwi_train.core.sampling import BACKEND_HELP, CACHE_HELP, COMPILE_HELP, SERVER_OPTIONS_HELP, BackendName
from rtwi_train.core.settings import DTYPES, Settings
from rtwi_train.grading.graders import GRADER_HELP
from rtwi_train.grading.judge import NO_JUDGE
from rtwi_train.models.loading import has_fast_bfloat16
from rtwi_train.rtwi.rewards import DEFAULT_WEIGHTS, SHAPINGS, UNLABELLED_TERMS
from rtwi_train.rtwi.shaping import Scores
from rtwi_train.training import inherited

# What each of trl's losses averages over within one call. The last three divide by the whole batch's tokens.
LOSS_UNITS = {
    **dict.fromkeys(("grpo", "dr_grpo", "sapo", "luspo"), "traces"),
    "bnpo": "tokens",
    **dict.fromkeys(("dapo", "cispo", "vespo"), None),
}
# Our options for a new adapter, by peft's names for them.
LORA_OPTIONS = {"lora_r": "r", **{name: name for name in ("lora_alpha", "lora_dropout", "use_rslora", "use_dora")}}
KL_SCOPES = ("all", "answers", "unlabelled_answers")
_CORRECTIONS = ("token_truncate", "token_mask", "sequence_truncate", "sequence_mask")

# A field for each of the settings. None keeps what was saved with the adapter or model.
_SettingOverrides: Any = make_dataclass(
    "SettingOverrides", [(item.name, item.type, option(None, **item.flag)) for item in overrides_of(Settings)]
)


def weight_options(terms: Iterable[str]) -> list[str]:
    """The names of the options that weigh these terms."""
    return [f"{name}_weight" for name in terms]


def _named(options: dict[str, Any]) -> dict[str, Any]:
    """The options, with names in place of the user's functions."""

    def name(value: object) -> object:
        if isinstance(value, list):
            return [name(item) for item in value]
        return function_name(value) if callable(value) else value

    return {key: name(value) for key, value in options.items()}


@dataclass
class RunOptions(_SettingOverrides, TrainingArguments):
    """The model, the data and the conversation."""

    NARROWED: ClassVar = inherited.NARROWED
    MAIN: ClassVar[tuple[str, ...]] = (  # what --help shows
        *("model_name_or_path", "adapter", "data", "output_dir", "max_steps", "learning_rate"),
        *("per_device_train_batch_size", "lora_r", "load_in_4bit", "max_pixels", "save_steps"),
        "resume_from_checkpoint",
    )

    model_name_or_path: str | None = option(None, "A folder or Hub id. Default: the adapter's base model.")
    adapter: str | None = option(None, "A LoRA adapter to go on training.")
    data: str | list[str] | None = option(None, "Files, folders, benchmarks' names, hub:ID or signs.", nargs="+")
    columns: list[str] | None = option(None, "Which of the data's columns hold what, as question=prompt.")
    skip_bad_rows: bool = option(False, "Report bad rows and go on without them.")
    dtype: str | None = option(None, "The weights' type; by default bfloat16 for LoRA under bf16.", choices=DTYPES)
    use_peft: bool = option(True, "Train a LoRA adapter; false trains the weights themselves.")
    load_in_4bit: bool = option(False, "QLoRA: hold the language model in four bits.")
    lora_r: PositiveInt | None = option(None, "The rank of a new adapter. Default: 16.")
    lora_alpha: PositiveInt | None = option(None, "The scale of a new adapter. Default: 32.")
    lora_target_modules: list[str] | None = option(None, "The layers of a new adapter, as q_proj. Default: all-linear.")
    lora_dropout: Annotated[float, Field(ge=0, lt=1)] | None = option(None, "The dropout of a new adapter. Default: 0.")
    use_rslora: bool = option(False, "Scale a new adapter by lora_alpha over the root of lora_r.")
    use_dora: bool = option(False, "Make a new adapter DoRA, which is slower.")
    backend: BackendName = option("auto", BACKEND_HELP, choices=get_args(BackendName))
    train_vision: bool = option(False, "Train the vision tower too. Images are then encoded again in every pass.")
    tools: list[str | Function] | None = option(None, "Your own tools, as module:function.")
    # transformers' options, with other defaults or a shorter help.
    output_dir: str = option("trainer_output", "The folder for the results.")
    max_steps: Annotated[int, Field(ge=-1)] = option(-1, "Updates; -1 goes by num_train_epochs.")
    num_train_epochs: PositiveFloat = option(3.0, "Passes over the data.")
    per_device_train_batch_size: PositiveInt = option(8, "Traces in a batch on each device.")
    save_steps: NonNegativeFloat = option(500, "Updates between checkpoints.")
    resume_from_checkpoint: str | bool | None = option(None, "latest, auto or a checkpoint.", metavar="FROM")
    bf16: bool | None = option(None, "Mixed precision. Default: on where a GPU has bfloat16.")
    activation_checkpointing: bool | None = option(None, "Gradient checkpointing. Default: on.")
    router_aux_loss_coef: NonNegativeFloat | None = option(None, "Only 0: experts train without a balancing loss.")
    remove_unused_columns: bool = option(False, "Not supported.")
    logging_steps: NonNegativeFloat = option(10, "Updates between logs.")

    def __post_init__(self) -> None:
        check(self)
        self._check_combinations()
        self._fill_defaults()
        try:
            super().__post_init__()
        except (ValueError, TypeError, OSError) as error:  # transformers' and trl's own checks
            raise InputError(str(error)) from None
        self._check_resolved()

    @property
    def zero_stage(self) -> int:
        return self.deepspeed_plugin.zero_stage if self.deepspeed_plugin else 0

    @property
    def keeps_best(self) -> bool:
        """Whether the run may end by going back to its best step."""
        return bool(self.load_best_model_at_end)

    def __getstate__(self) -> dict[str, Any]:
        """Every checkpoint holds a pickle of the config, which must hold neither a key nor the user's own objects."""
        return _named({**vars(self)}) | {"hub_token": None}

    def to_dict(self) -> dict[str, Any]:
        """Loggers such as TensorBoard write this as JSON."""
        return _named(super().to_dict())

    def _check_combinations(self) -> None:
        """Refuses options that would be ignored. It sees them as they were given."""
        for name, item in options_of(type(self)).items():
            value = getattr(self, name)
            is_off = value is False and item.default in (None, "no")
            if name in inherited.REFUSED and value != item.default and not is_off:
                raise InputError(f"{name} is not supported by rtwi-train; remove it (it is {value!r})")
        if self.max_steps == 0:
            raise InputError("max_steps must be above 0, or -1 to go by num_train_epochs, not 0")
        if not self.use_peft:
            refuse_unused(self, ["adapter", "load_in_4bit", "lora_target_modules", *LORA_OPTIONS], "use_peft: true")
        if self.optim in ("sgd", "adagrad", "rmsprop", "adafactor"):
            refuse_unused(self, ["adam_beta1", "adam_beta2", "adam_epsilon"], "an Adam optimizer as optim")
        if self.lr_scheduler_type == "constant":
            refuse_unused(self, ["warmup_steps"], "a scheduler that warms up, such as constant_with_warmup")

    def _fill_defaults(self) -> None:
        if isinstance(self.data, list) and len(self.data) < 2:
            self.data = next(iter(self.data), None)
        if getattr(self, "eval_data", None):
            self.eval_strategy: str = "steps" if self.eval_strategy == "no" else self.eval_strategy
            self.eval_steps: float = self.eval_steps or self.save_steps
        if self.bf16 is None:
            self.bf16 = has_fast_bfloat16() and not self.fp16 and not self.use_cpu
        if self.activation_checkpointing is None and self.gradient_checkpointing is None:
            self.activation_checkpointing = True
        self.dataloader_pin_memory = False  # batches hold no tensors
        if not torch.accelerator.is_available():
            os.environ.setdefault("DS_ACCELERATOR", "cpu")  # or DeepSpeed, if installed, warns on standard output
            self.use_cpu |= self.ddp_backend is None  # several CPU processes would otherwise each train alone

    def _check_resolved(self) -> None:
        """The checks that need what transformers derives: devices, plugins and parsed keywords."""
        if self.n_gpu > 1:
            raise InputError(
                f"{self.n_gpu} GPUs are visible to one process. Use them all with `accelerate launch recipes/grpo.py` "
                "(or recipes/sft.py), or choose one with CUDA_VISIBLE_DEVICES=0"
            )
        if self.load_in_4bit and self.zero_stage == 3:
            raise InputError("load_in_4bit cannot be sharded by ZeRO-3; use DDP or ZeRO-2")
        # Without this key, torch would choose the reentrant kind.
        if self.activation_checkpointing_kwargs and self.activation_checkpointing_kwargs.setdefault(
            "use_reentrant", False
        ):
            raise InputError("use_reentrant is not supported: it drops the gradients of LoRA in the vision tower")
        inherited.check_usable(self)


@dataclass
class ColdStartConfig(RunOptions):
    """The options of `ColdStartTrainer`."""

    MAIN: ClassVar = (*RunOptions.MAIN, "num_train_epochs", "traces")

    traces: str | None = option(None, "Learn the right traces of this file, not the rows' boxes.")
    eval_data: str | None = option(None, "Rows whose loss is logged at every save, or eval_steps.")
    eval_columns: list[str] | None = option(None, "As columns, for eval_data.")
    eval_limit: PositiveInt | None = option(None, "Use only the first rows of eval_data.")
    learning_rate: NonNegativeFloat = option(1e-4, "The peak learning rate.")
    num_train_epochs: PositiveFloat = option(1.0, "Passes over the demonstrations.")

    def _check_combinations(self) -> None:
        super()._check_combinations()
        if not self.eval_data:
            refuse_unused(self, [*inherited.EVALUATION, "eval_columns", "eval_limit"], "eval_data")


@dataclass
class RTWIConfig(RunOptions, GRPOConfig):
    """The options of `RTWITrainer`."""

    MAIN: ClassVar = (*RunOptions.MAIN, "num_generations", "max_tokens_per_pass", "judge_url", "eval_data")

    shaping: str | None = option(
        None, "Default: agreement, or if unlabelled zoom. none is plain GRPO.", choices=SHAPINGS
    )
    correctness_weight: float = option(DEFAULT_WEIGHTS["correctness"], "The reward for a right answer.")
    mining_weight: float = option(DEFAULT_WEIGHTS["mining"], "The weight of the mining stage's reliability.")
    reasoning_weight: float = option(DEFAULT_WEIGHTS["reasoning"], "The weight of the reasoning stage's reliability.")
    leap_weight: float = option(DEFAULT_WEIGHTS["leap"], "The weight of the rise in reliability between the stages.")
    tool_weight: float = option(DEFAULT_WEIGHTS["tool"], "An extra reward for a right answer after a zoom.")
    reliability_k: PositiveInt = option(16, "How many of a stage's largest entropies make its reliability.")
    zoom_value_weight: float = option(DEFAULT_WEIGHTS["zoom_value"], "Pays a zoom the correctness that it promises.")
    zoom_box_weight: float = option(DEFAULT_WEIGHTS["zoom_box"], "Pays a zoom for holding the row's boxes.")
    unlabelled: bool = option(False, "Train on rows without an answer too.")
    labelled_share: Share = option(0.5, "Rows with an answer are repeated until they are this share of a batch.")
    zoom_vote_weight: float = option(DEFAULT_WEIGHTS["zoom_vote"], "Without an answer: for agreeing with the vote.")
    zoom_reasoning_weight: float = option(DEFAULT_WEIGHTS["zoom_reasoning"], "Without an answer: for reliability.")
    zoom_leap_weight: float = option(DEFAULT_WEIGHTS["zoom_leap"], "Without an answer: for the leap.")
    vote_method: str = option("rtwi", "The vote that stands in for an answer.", choices=("rtwi", "majority"))
    shuffle_reliability: bool = option(False, "A control: the zoom terms get other traces' reliabilities.")
    stop_on_collapse: bool = option(True, "Stop a run without answers that collapses, and keep a healthy checkpoint.")
    kl_on: str | None = option(
        None, "The turns with a KL term. Default: all; if unlabelled, the last choice.", choices=KL_SCOPES
    )
    grader: str | Function | None = option(None, GRADER_HELP)
    reward_funcs: list[str | Function] | None = option(None, "Reward functions as trl takes them, as module:function.")
    reward_terms: list[str | Function] | None = option(None, "Your own terms, as module:function.")
    judge_url: str | None = option(None, "An OpenAI-compatible judge of free text, or none.")
    judge_model: str | None = option(None, "The model that the judge's endpoint serves.")
    max_tokens_per_pass: PositiveInt = option(16384, "Limits the update's memory.")
    rollout_batch_size: PositiveInt = option(64, "Traces sampled at a time on each device.")
    cache_gb: PositiveFloat | None = option(None, CACHE_HELP)
    compile_decoding: bool | None = option(None, COMPILE_HELP)
    sample_ahead: bool = option(False, "Sample the next batch on vLLM during the update, one step off-policy.")
    vllm_server_options: str | None = option(None, SERVER_OPTIONS_HELP)
    trace_steps: NonNegativeInt = option(50, "Save some groups as a trace file every this many steps; 0 for never.")
    trace_groups: PositiveInt = option(4, "How many groups to save.")
    max_refills: NonNegativeInt = option(0, "Dynamic sampling: how often to replace groups that have no advantage.")
    mask_over_turn: bool = option(False, "Leave traces that hit the turn or token limit out of the loss.")
    eval_data: str | None = option(None, "Questions to vote on at every save, or eval_steps.")
    eval_columns: list[str] | None = option(None, "As columns, for eval_data.")
    eval_limit: PositiveInt | None = option(None, "Use only the first questions of eval_data.")
    eval_budget: PositiveInt = option(8, "Traces for each question of eval_data.")
    # trl's options, with other defaults, fewer choices or a shorter help.
    num_generations: Annotated[int, Field(ge=2)] = option(8, "Traces for each question.")
    learning_rate: NonNegativeFloat | None = option(None, "Default: 1e-5 for LoRA, else 1e-6.")
    beta: NonNegativeFloat | None = option(None, "The weight of the KL term. Default: 0; if unlabelled, 1.")
    save_steps: NonNegativeFloat | None = option(None, "Updates between checkpoints. Default: 500; if unlabelled, 50.")  # type: ignore[assignment]
    loss_type: str = option("dapo", "Which of trl's losses to use.", choices=LOSS_UNITS)
    scale_rewards: Literal["none", "group"] | bool = option("none", "group divides advantages by their deviation.")
    disable_dropout: bool = option(True, "Dropout would make the trained policy differ from the sampled one.")
    use_vllm: bool = option(False, "Sample on a vLLM server. See docs/vllm.md.")
    vllm_mode: str = option("server", "colocate starts a server on each rank's GPU.", choices=("server", "colocate"))
    vllm_gpu_memory_utilization: Annotated[float, Field(gt=0, le=1)] | None = option(
        None, "A colocated server's share of the GPU. Default: most of what is free, or 0.3 if it never sleeps."
    )
    vllm_enable_sleep_mode: bool = option(True, "A colocated server gives up its memory during the update.")
    vllm_server_base_url: str = option("http://127.0.0.1:8000", "The server; or several, with commas between.")
    vllm_importance_sampling_mode: str = option("token_truncate", "As in trl.", choices=_CORRECTIONS)

    @property
    def term_weights(self) -> dict[str, float]:
        return {name: getattr(self, f"{name}_weight") for name in DEFAULT_WEIGHTS}

    @property
    def keeps_best(self) -> bool:
        return super().keeps_best or (self.unlabelled and bool(self.eval_data) and self.save_strategy != "no")

    @property
    def steps_a_batch(self) -> int:
        """How many updates learn from one sampled batch."""
        return max(self.steps_per_generation * self.num_iterations // self.gradient_accumulation_steps, 1)

    def _check_combinations(self) -> None:
        for name, default in (("top_k", 0), ("top_p", 1.0)):
            if getattr(self, name) != default:
                raise InputError(f"{name} is not supported: sampling a truncated distribution biases the gradient")
        super()._check_combinations()
        self._check_vllm()
        self._check_rewards()
        for is_met, need, names in (
            (self.eval_data, "eval_data", [*inherited.EVALUATION, "eval_columns", "eval_limit", "eval_budget"]),
            (self.judge_url not in (None, "", NO_JUDGE), "a judge's address as judge_url", ["judge_model"]),
            (self.use_peft, "use_peft: true", ["use_vllm"]),
            (self.use_vllm, "use_vllm: true", [*inherited.VLLM, "sample_ahead"]),
            (not self.use_vllm, "use_vllm: false", ["cache_gb", "compile_decoding", "use_dora"]),
            (self.vllm_mode == "colocate", "vllm_mode: colocate", [*inherited.COLOCATE, "vllm_server_options"]),
            (self.vllm_mode == "server", "vllm_mode: server", ["vllm_server_base_url", "sample_ahead"]),
            (self.vllm_importance_sampling_correction, "vllm_importance_sampling_correction", ["sample_ahead"]),
            (not self.ignore_data_skip, "ignore_data_skip: false", ["sample_ahead"]),
            (not self.disable_dropout, "disable_dropout: false", ["lora_dropout"]),
            (self.log_completions, "log_completions: true", ["num_completions_to_print", "log_unique_prompts"]),
            (self.trace_steps, "trace_steps above 0", ["trace_groups"]),
            (self._has_kl and not self.use_peft, "beta above 0 and use_peft: false", ["sync_ref_model"]),
            (self.sync_ref_model, "sync_ref_model: true", ["ref_model_mixup_alpha", "ref_model_sync_steps"]),
            (self.loss_type == "sapo", "loss_type sapo", inherited.SAPO),
            (self.loss_type == "vespo", "loss_type vespo", inherited.VESPO),
            (self.loss_type not in ("sapo", "vespo"), "a loss_type that clips", ["epsilon_high"]),
            (
                self.loss_type not in ("sapo", "vespo", "cispo"),
                "a loss_type that clips on both sides",
                ["epsilon", "delta"],
            ),
        ):
            if not is_met:
                refuse_unused(self, names, need)
        batch, size = self.per_device_train_batch_size, self.num_generations
        if batch % size:
            raise InputError(
                f"per_device_train_batch_size {batch} = {batch // size} x num_generations {size} + {batch % size}, "
                f"which cuts a group. Use a multiple of {size}, such as {(batch // size + 1) * size}. "
                "The memory of the update is set by max_tokens_per_pass, not by the batch size."
            )

    @property
    def _has_kl(self) -> bool:
        return self.unlabelled if self.beta is None else self.beta > 0

    def _check_rewards(self) -> None:
        self.shaping = self.shaping or ("zoom" if self.unlabelled else "agreement")
        by_turn = self.shaping == "zoom" or self.unlabelled or self.zoom_box_weight
        if by_turn and self.importance_sampling_level != "token":
            raise InputError(
                "importance_sampling_level sequence would give every token its trace's mean advantage, "
                "so it cannot go with shaping: zoom, zoom_box_weight or unlabelled"
            )
        for_unlabelled = ["labelled_share", "vote_method", "stop_on_collapse", *weight_options(UNLABELLED_TERMS)]
        for is_met, need, names in (
            (self.unlabelled, "unlabelled: true", for_unlabelled),
            (self.shaping == "zoom", "shaping: zoom", ["zoom_value_weight"]),
            (
                self.shaping != "zoom",
                "shaping: agreement or bonus",
                weight_options(Scores._fields),
            ),
            (self.shaping == "zoom" or self.unlabelled, "shaping: zoom, or unlabelled: true", ["shuffle_reliability"]),
            (self._has_kl, "beta above 0", ["kl_on"]),
            (self.unlabelled or self.kl_on != "unlabelled_answers", "unlabelled: true", ["kl_on"]),
        ):
            if not is_met:
                refuse_unused(self, names, need)

    def _check_vllm(self) -> None:
        for url in self.vllm_server_base_url.split(","):
            check_address(url.strip(), "vllm_server_base_url: the server", KEY_VARIABLE)
        if self.use_vllm and self.temperature != 1:
            raise InputError("use_vllm needs temperature 1: only then are its raw log-probabilities the sampler's own")
        if self.use_vllm and self.train_vision:
            raise InputError("use_vllm cannot go with train_vision: the server would ignore LoRA on the vision tower")
        if self.use_vllm and self.loss_type == "vespo" and self.vllm_importance_sampling_mode.startswith("sequence"):
            raise InputError("loss_type vespo needs token_truncate or token_mask as vllm_importance_sampling_mode")

    def _fill_defaults(self) -> None:
        self.beta = float(self.unlabelled) if self.beta is None else self.beta
        self.save_steps = (50 if self.unlabelled else 500) if self.save_steps is None else self.save_steps
        super()._fill_defaults()
        if self.learning_rate is None:
            self.learning_rate = 1e-5 if self.use_peft else 1e-6
        self.reward_weights: list[float] | None = self.reward_weights or None
        if self.eval_data:
            self.per_device_eval_batch_size = self.num_generations  # unused, but trl checks it
            self.eval_on_start: bool = self.eval_on_start or self.unlabelled  # the guard compares with the start
        if self.keeps_best:
            self.metric_for_best_model: str | None = self.metric_for_best_model or "rtwi"

    def _check_resolved(self) -> None:
        super()._check_resolved()
        if self.unlabelled and self.stop_on_collapse and self.save_only_model and self.deepspeed_plugin:
            raise InputError("with save_only_model, DeepSpeed could not go back to a checkpoint after a collapse")
        per_rollout, per_update = self.steps_per_generation * self.num_iterations, self.gradient_accumulation_steps
        if max(per_rollout, per_update) % min(per_rollout, per_update):
            raise InputError(
                f"steps_per_generation {self.steps_per_generation} x num_iterations {self.num_iterations} = "
                f"{per_rollout} and gradient_accumulation_steps {per_update}: one must be a multiple of the other"
            )
        if per_rollout != per_update:
            need = "one update a batch: steps_per_generation x num_iterations = gradient_accumulation_steps"
            refuse_unused(self, ["sample_ahead"], need)
        shaped = sum(abs(self.term_weights[name]) for name in Scores._fields)
        if self.shaping == "agreement" and shaped >= self.correctness_weight / 3:
            warnings.warn(
                f"the mining, reasoning and leap weights sum to {shaped:g}, a third of correctness_weight or more, "
                "so a wrong trace may get a positive advantage",
                stacklevel=4,
            )
