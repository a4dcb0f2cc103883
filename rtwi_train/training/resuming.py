"""What a resumed run may change. Every checkpoint records the rest, and a change to any of it is refused."""

import json
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields, is_dataclass
from pathlib import Path
from typing import Any

from rtwi_train.core.errors import InputError, refuse_changes
from rtwi_train.core.files import absolute, read_json
from rtwi_train.core.plugins import Function, source_digest
from rtwi_train.core.settings import FILE_NAME as SETTINGS
from rtwi_train.core.settings import Settings
from rtwi_train.data.fingerprints import image_samples, model_digest, rows_digest
from rtwi_train.grading.graders import GRADERS
from rtwi_train.rollout.environment import Environment
from rtwi_train.rtwi.rewards import DEFAULT_WEIGHTS
from rtwi_train.training.config import RunOptions
from rtwi_train.training.demonstrations import Script
from rtwi_train.training.ownership import STATE
from rtwi_train.training.task import Task

Record = dict[str, Any]  # as JSON holds it

RECORD, VERSION = "rtwi_run.json", 1

# These shape the remaining steps, so they may change while there are any.
SCHEDULE = """
    learning_rate lr_scheduler_type lr_scheduler_kwargs warmup_steps weight_decay adam_beta1 adam_beta2 adam_epsilon
    max_grad_norm confidence_learning_rate
""".split()  # noqa: SIM905
# These take effect on a resume, and are not recorded. For the first line, the rows that they load are.
FREE = """
    data columns skip_bad_rows traces
    max_steps num_train_epochs output_dir resume_from_checkpoint restore_callback_states_from_checkpoint
    ignore_data_skip save_strategy save_steps save_total_limit save_only_model save_on_each_node trace_steps
    trace_groups logging_strategy logging_steps logging_first_step log_level log_level_replica log_on_each_node debug
    disable_tqdm report_to run_name project trackio_space_id trackio_bucket_id trackio_static_space_id
    push_to_hub hub_token hub_model_id hub_private_repo hub_strategy hub_always_push hub_revision skip_memory_metrics
    eval_data eval_columns eval_limit eval_budget eval_strategy eval_steps eval_delay eval_on_start do_eval do_train
    per_device_eval_batch_size backend max_tokens_per_pass rollout_batch_size torch_empty_cache_steps tf32
    activation_checkpointing activation_checkpointing_kwargs gradient_checkpointing gradient_checkpointing_kwargs
    dataloader_num_workers dataloader_prefetch_factor dataloader_persistent_workers use_cpu local_rank ddp_backend
    ddp_timeout ddp_bucket_cap_mb ddp_find_unused_parameters judge_url use_vllm vllm_server_base_url vllm_server_timeout
    cache_gb compile_decoding sample_ahead vllm_mode vllm_gpu_memory_utilization vllm_max_model_length
    vllm_enable_sleep_mode vllm_server_options log_completions num_completions_to_print log_unique_prompts
    tool_timeout stop_on_collapse router_aux_loss_coef
""".split()  # noqa: SIM905
METRIC_DRIVEN = {"reduce_lr_on_plateau", "greedy"}  # schedules that cannot be replayed with other options
_LORA_METADATA = ("base_model_name_or_path", "revision", "inference_mode", "peft_version", "auto_mapping")


def record_of(args: RunOptions, environment: Environment, data: Task | Sequence[Script], lora: Record | None) -> Record:
    """The run's options, with what they came to in place of names and unset values. `lora` is peft's config."""
    is_grpo, model = isinstance(data, Task), environment.family.config.name_or_path
    questions = data.questions if isinstance(data, Task) else [script.question for script in data]
    turns = () if isinstance(data, Task) else (text for script in data for text in script.texts)
    options = {
        **{item.name: getattr(args, item.name) for item in fields(args) if item.init and item.name not in FREE},
        **{name: value for name, value in asdict(environment.settings).items() if name not in FREE},
        **_lora_options(lora),
        "method": "GRPO" if is_grpo else "cold start",
        "model_name_or_path": model and absolute(model),
        "adapter": args.adapter and absolute(args.adapter),
        "the digest of model_name_or_path": model_digest(model) if model else None,
        "the digest of adapter": model_digest(args.adapter) if args.adapter else None,
        "data": f"{len(questions):,} rows with the digest {rows_digest(questions, turns)}",
        "the list of tools": environment.toolbox.names,
        **(_rewards(data) if isinstance(data, Task) else {"the list of rewards": []}),
        "the number of processes": args.world_size,
        "deepspeed": args.deepspeed_plugin is not None,
        "the ZeRO stage": args.zero_stage,
    }
    if options.get("unlabelled") and args.metric_for_best_model == "rtwi":  # eval_data brings these, and may be added
        options |= {"metric_for_best_model": None, "greater_is_better": None}
    return {"version": VERSION, "options": _as_json(options), "images": image_samples(questions)}


def refuse_changed_run(checkpoint: Path, record: Record, args: RunOptions, steps: int) -> None:
    """Refuses what a run of `steps` steps in all, resumed from `checkpoint`, could not honour."""
    state, new = read_json(checkpoint / STATE), dict(record["options"])
    if (checkpoint / RECORD).exists():
        stored = read_json(checkpoint / RECORD)
        if stored.get("version") != VERSION:
            raise InputError(f"{checkpoint / RECORD}: this release does not know its version; upgrade rtwi-train")
        # An option that is newer than the checkpoint was at its default.
        old = _as_json(
            {
                item.name: item.default_factory() if callable(item.default_factory) else item.default
                for item in fields(args)
            }
        )
        old |= asdict(Settings()) | stored["options"]
    else:
        stored, old = {"images": {}}, _unrecorded_options(checkpoint, state)
    for name in ("model_name_or_path", "adapter"):  # the same weights may have moved
        if (digest := old.get(f"the digest of {name}")) and digest == new[f"the digest of {name}"]:
            del new[name]
    for name in [name for name in new if name.startswith("the code of ")]:  # a fault in it may have stopped the run
        if (digest := new.pop(name)) != old.get(name, digest):
            print(f"Note: {name} has changed since {checkpoint}. Later steps use the new code.", file=sys.stderr)
    schedule = {name: new.pop(name) for name in SCHEDULE if name in new}
    if METRIC_DRIVEN & {old.get("lr_scheduler_type"), schedule["lr_scheduler_type"]}:
        new |= schedule
    start = "adapter" if (checkpoint / "adapter_config.json").exists() else "model_name_or_path"
    problem = f"{checkpoint} cannot be resumed with these changes (to make them, start a new run from it as `{start}`)"
    refuse_changes(old, new, problem)
    refuse_changes(stored["images"], record["images"], problem)
    if not any(checkpoint.glob("global_step*")) and not (checkpoint / "optimizer.pt").exists():
        raise InputError(f"{checkpoint} has no optimizer (see save_only_model); start a new run from it as `{start}`")
    if steps < state["global_step"]:
        problem = f"{checkpoint} is past the end that max_steps or num_train_epochs sets"
        raise InputError(f"{problem}: the number of steps was {state['max_steps']} and is now {steps}")
    if steps == state["global_step"]:
        refuse_changes(old, schedule, f"{checkpoint} has no step left; raise max_steps for these changes to count")


def _rewards(task: Task) -> Record:
    functions: dict[str, Function] = {**task.reward_funcs.functions, **task.reward.user_terms}
    grader = task.grader
    weights = {f"the weight of {name}": task.reward.weights[name] for name in functions}
    functions |= {"the grader": grader.function} if grader and grader.name not in GRADERS else {}
    return {
        "the list of rewards": sorted(task.reward.weights.keys() - DEFAULT_WEIGHTS),
        "grader": grader and grader.name,
        **weights,
        **{f"the code of {name}": source_digest(function) for name, function in functions.items()},
    }


def _unrecorded_options(checkpoint: Path, state: Record) -> Record:
    """What the files of a checkpoint of the first release, which has no record, say about its run."""
    settings, config = read_json(checkpoint / SETTINGS), checkpoint / "adapter_config.json"
    lora = read_json(config) if config.exists() else None
    if lora and isinstance(lora["target_modules"], str):  # a pattern, where new adapters have a list of names
        settings["train_vision"] = "vis" in lora.pop("target_modules")
    steps = [entry for entry in state["log_history"] if "loss" in entry]
    rewards = {match[1] for entry in steps for key in entry if (match := re.fullmatch("rewards/(.+)/mean", key))}
    return {
        "the list of tools": settings.pop("tools"),
        "grader": None,
        **asdict(Settings()),
        **settings,
        **_lora_options(lora),
        **({"model_name_or_path": lora["base_model_name_or_path"]} if lora else {}),
        **({"method": "GRPO" if "completions/turns" in steps[0] else "cold start"} if steps else {}),
        **({"the list of rewards": sorted(rewards - DEFAULT_WEIGHTS.keys())} if rewards else {}),
        "per_device_train_batch_size": state["train_batch_size"],
        "the number of processes": len(list(checkpoint.glob("rng_state*.pth"))) or 1,
        "deepspeed": any(checkpoint.glob("global_step*")),
    }


def _lora_options(config: Mapping[str, Any] | None) -> Record:
    """peft's config under the names of our options. Its sets are saved in any order."""
    options = {"lora_r" if name == "r" else name: value for name, value in (config or {}).items()}
    options = {
        name: sorted(value, key=str) if isinstance(value, set | list) else value for name, value in options.items()
    }
    return {"use_peft": config is not None} | {name: options[name] for name in options if name not in _LORA_METADATA}


def _as_json(options: Record) -> Record:
    """The values as they will be read back. Of a user's function or object, which may hold a key, only the name."""

    def plain(value: Any) -> object:
        if callable(value):
            return f"{value.__module__}:{getattr(value, '__name__', type(value).__name__)}"
        return vars(value) if is_dataclass(value) else str(value)

    return json.loads(json.dumps(options, default=plain))
