"""Run by test_distributed.py on two ranks: every scenario in one launch, because launches are slow."""

import json
import os
import signal
import sys
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from safetensors.torch import load_file
from transformers import TrainerCallback

import tiny
from rtwi_train import ColdStartConfig, ColdStartTrainer, RTAPConfig, RTAPTrainer, RTWIConfig
from rtwi_train.data.withholding import withhold_answers

SOME_LAYERS = {"activation_checkpointing_kwargs": {"every_n_layers": 2, "preserve_rng_state": False}}
TWO = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "max_steps": 2, "max_grad_norm": 0.02}
# Rank 0 gets the even questions. With a budget of one token, each trace is a pass.
UPDATES = {
    "skipped groups": ("qwen", {"unanimous": ["q1"], "max_tokens_per_pass": 1, "activation_checkpointing": True}),
    "work on one rank": ("qwen", {"unanimous": ["q1", "q3"], "shaping": "none", "loss_type": "grpo"}),
    "no image on a rank": ("qwen", {"broken": ["q1", "q3"], "train_vision": True, "max_tokens_per_pass": 200}),
    "uneven vision calls": (
        "smol",
        {"unanimous": ["q2"], "train_vision": True, "activation_checkpointing": True, **SOME_LAYERS},
    ),
    "reference and reuse": (
        "qwen25",
        {"unanimous": ["q0"], "beta": 0.5, "num_iterations": 2, "max_tokens_per_pass": 200},
    ),
    "recurrent layers": ("qwen35", {"unanimous": ["q1"], "max_tokens_per_pass": 200, "activation_checkpointing": True}),
    "answers on one rank": ("qwen", {"unlabelled": True, "max_tokens_per_pass": 200}),
    "full weights": ("qwen", {"use_peft": False, "beta": 0.5, "loss_type": "grpo"}),
    "r-tap": (
        "qwen",
        {
            "confidence_pretraining_steps": 0,
            "confidence_learning_rate": 1e-3,
            "max_tokens_per_pass": 200,
            "activation_checkpointing": True,
        },
    ),
    "cold start": ("smol", {"per_device_train_batch_size": 1}),
}


def update_trainer(root, name, out, processes, **more):
    """It starts from a saved adapter, which reaches every mode of sharding alike."""
    family, options = UPDATES[name]
    options = {**tiny.SETTINGS, **tiny.STEP, **TWO, **options, **more, "output_dir": str(out)}
    unanimous, broken = options.pop("unanimous", ()), options.pop("broken", ())
    options["per_device_train_batch_size"] *= 2 // processes
    if options.get("use_peft", True):
        options["adapter"] = str(root / f"{family}-{options.get('train_vision', False)}")
    if name == "cold start":
        del options["num_generations"], options["shuffle_dataset"]
        options |= {"eval_data": str(root / "questions.jsonl"), "eval_limit": 3, "eval_steps": 2}  # uneven shares
        return ColdStartTrainer(str(root / family), ColdStartConfig(**options), tiny.questions(4))
    if name == "r-tap":
        return tiny.ScriptedRTAPTrainer(str(root / family), RTAPConfig(**options), tiny.questions(4))
    rows = withhold_answers(tiny.questions(4), 0.5 if options.get("unlabelled") else 1)
    trainer = tiny.ScriptedTrainer(str(root / family), RTWIConfig(**options), rows)
    trainer.unanimous, trainer.broken = unanimous, broken
    return trainer


def weights(folder):
    [path] = Path(folder).glob("*.safetensors")
    return load_file(path)


class Sigterm(TrainerCallback):
    def on_step_end(self, args, state, *_, **__):
        if state.global_step == 1 and dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGTERM)


def main(mode, root, out, server):
    backend = {"use_cpu": False, "ddp_backend": "gloo"} if "zero" in mode else {}
    results = {}

    def sampling(name, terms=(tiny.variety,), **options):
        """Free sampling, so that the ranks differ in turns and crops."""
        options = {**tiny.STEP, **TWO, **backend, "optim": "adamw_torch", "learning_rate": 1e-3, **options}
        args = RTWIConfig(output_dir=str(out / name), data=str(root / "questions.jsonl"), **options)
        return tiny.RTWITrainer(str(root / "model"), args, reward_terms=terms)

    def finish(trainer, resume=None):
        if mode == "zero3":  # or tensors as small as these would never be sharded
            trainer.accelerator.state.deepspeed_plugin.deepspeed_config["zero_optimization"][
                "stage3_param_persistence_threshold"
            ] = 0
        trainer.train(resume)
        trainer.save_model()
        return trainer

    def failure(trainer):
        try:
            finish(trainer)
        except (Exception, SystemExit) as error:
            return f"{type(error).__name__}: {error}"

    for name in UPDATES:
        trainer = update_trainer(root, name, out / name, 2, **backend)
        with mock.patch.object(trainer.backend, "score", wraps=trainer.backend.score) as score:
            finish(trainer)
        results[f"scored in {name}"] = [[row.trace.qid for row in call.args[0]] for call in score.call_args_list]
    trained = next(each for each in trainer.model.parameters() if each.requires_grad)
    results["engine"] = [
        dist.get_world_size(),
        type(trainer.model_wrapped).__name__,
        trainer.args.zero_stage,
        trained.numel() == 0,
    ]

    options = {"max_refills": 1, "eval_data": str(root / "questions.jsonl"), "eval_limit": 3, "eval_budget": 2}
    results["log"] = finish(sampling("unbroken", eval_steps=1, **options)).state.log_history
    trainer = sampling("terminated", **options)
    trainer.add_callback(Sigterm())
    results["sigterm"] = failure(trainer)
    finish(sampling("terminated", **options), "latest")
    checkpoint = str(out / "terminated/checkpoint-1")
    finish(sampling("slower", learning_rate=2.5e-4, **options), checkpoint)
    finish(sampling("clipped", max_grad_norm=1e-6, **options), checkpoint)
    results["changed"] = failure(sampling("changed", beta=0.1, resume_from_checkpoint=checkpoint, **options))
    with mock.patch("transformers.training_args.is_torch_bf16_gpu_available"):
        trainer = finish(sampling("bf16", bf16=True, max_steps=1))
    results["bf16"] = trainer.state.log_history
    rotary = trainer.model.get_decoder().rotary_emb
    results["dtypes"] = [str(each.dtype) for each in (trainer.model.lm_head.weight, rotary.inv_freq)]

    saving = {"save_strategy": "steps", "save_steps": 1, "max_steps": 4, "per_device_train_batch_size": 4}
    args = RTWIConfig(str(out / "collapsed"), unlabelled=True, **tiny.SETTINGS | tiny.STEP | backend | saving)
    trainer = tiny.CollapsingTrainer(str(root / "qwen"), args, withhold_answers(tiny.questions(2)))
    trainer.fault = 2
    with mock.patch("rtwi_train.training.collapse.WINDOW", 2):
        finish(trainer)

    served = {
        "use_vllm": True,
        "vllm_server_base_url": server,
        "gradient_accumulation_steps": 1,
        "learning_rate": 0.003,
    }
    generator = {"confidence_pretraining_steps": 1, "confidence_samples": 2, "data": str(root / "questions.jsonl")}
    args = RTAPConfig(str(out / "served"), **tiny.STEP | TWO | backend | served | generator | {"optim": "adamw_torch"})
    results["served"] = finish(RTAPTrainer(str(root / "model"), args)).state.log_history

    small = served | {"num_generations": 2, "per_device_train_batch_size": 2, "max_turn_tokens": 3}
    trainer = sampling("ahead", sample_ahead=True, shuffle_dataset=True, max_steps=3, **small)
    with mock.patch.object(trainer.served._server, "stream", wraps=trainer.served._server.stream) as stream:
        finish(trainer)
    results["ahead"] = [call.args[1]["model"].split("-")[2] for call in stream.call_args_list if "gen" in call.args[0]]
    os.environ["VLLM_PYTHON"] = str(out / f"bin-{dist.get_rank()}/python")
    del small["vllm_server_base_url"]
    finish(sampling("colocated", vllm_mode="colocate", **small))

    def fails_on_rank_1(group):
        return tiny.variety(group) if trainer.state.global_step == 0 or dist.get_rank() == 0 else 1 / 0

    trainer = sampling("reward", [fails_on_rank_1])
    results["reward"] = failure(trainer)
    trainer = sampling("nan")
    if dist.get_rank() == 1:
        trainer.backend.model.get_decoder().norm.register_forward_hook(
            lambda module, _, x: x * (torch.nan if module.training else 1)
        )
    results["nan"] = failure(trainer)
    trainer = sampling("disk", save_strategy="steps", save_steps=1)
    save_rng = trainer._save_rng_state

    def disk_fills(folder):
        if trainer.state.global_step == 2 and dist.get_rank() == 1:
            raise OSError(28, "No space left on device")
        save_rng(folder)

    trainer._save_rng_state = disk_fills
    results["disk"] = failure(trainer)
    (out / f"rank-{dist.get_rank()}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]), sys.argv[4])
