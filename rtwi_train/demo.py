"""The whole method in a few minutes on a CPU: build a tiny Qwen3-VL, cold-start it, train an adapter, evaluate."""

from pathlib import Path
from typing import Any

import torch
from transformers import ProgressCallback, set_seed
from transformers.utils import logging

from rtwi_train.data import Origin, load_questions
from rtwi_train.data.signs import QUESTION
from rtwi_train.errors import InputError
from rtwi_train.evaluation.run import Candidate, evaluate
from rtwi_train.evaluation.sampler import SamplerOptions
from rtwi_train.evaluation.tally import Summary
from rtwi_train.models.qwen3_vl import Qwen3VL
from rtwi_train.models.tiny import tiny_qwen3_vl
from rtwi_train.report import write_report
from rtwi_train.rollout.zoom import box_for_call
from rtwi_train.settings import CROP_WITHHELD
from rtwi_train.training.config import ColdStartConfig, RTWIConfig
from rtwi_train.training.grpo import RTWITrainer
from rtwi_train.training.sft import ColdStartTrainer
from rtwi_train.voting import VoteOptions

# The cold start sees one other sign, far from red. GRPO and the test see eight, some nearly red.
SIDE = 640
EASY, HARD = (f"signs:size={SIDE},find={level}" for level in ("easy", "hard"))
SETTINGS: dict[str, Any] = {
    "system_prompt": "",
    "describe_tools": False,
    "max_pixels": 64 * 64,
    "crop_max_pixels": 32 * 32,
    "max_turns": 2,
    "max_turn_tokens": 24,
}
COLD_START: dict[str, Any] = {
    "use_peft": False,
    "train_vision": True,
    "per_device_train_batch_size": 16,
    "max_steps": 400,
    "warmup_steps": 10,
    "lr_scheduler_type": "cosine",
}
GRPO: dict[str, Any] = {
    "per_device_train_batch_size": 128,
    "rollout_batch_size": 128,
    "train_vision": True,  # the cold start's tower never had to tell red from orange
    "max_steps": 350,
    "learning_rate": 3e-3,
    "warmup_steps": 10,
}
TEST_QUESTIONS, TEST_BUDGET = 300, 16


def run_demo(out: Path, seed: int) -> dict[str, Summary]:
    if out.exists() and any(out.iterdir()):
        raise InputError(f"{out} is not empty; choose another folder")
    logging.disable_progress_bar()
    print("1/3 Cold start: a random model learns to zoom and read, on easy scenes only", flush=True)
    cold_start(out / "model", seed)
    print("2/3 GRPO: a LoRA adapter learns from rewards alone, on hard scenes", flush=True)
    train_adapter(out / "model", out / "adapter", seed)
    print("3/3 Evaluation: model and adapter are reloaded and tried on hard scenes that they have not seen", flush=True)
    adapter = str(out / "adapter")
    candidates = [Candidate("before"), Candidate("after", adapter), Candidate("crops withheld", adapter, CROP_WITHHELD)]
    data, vote = f"{HARD},split=test,count={TEST_QUESTIONS},seed={seed}", VoteOptions(budget=TEST_BUDGET)
    options = SamplerOptions(batch_size=256, dtype="float32")
    summaries = evaluate(None, candidates, load_questions(data), out, vote, options, seed, origin=Origin.of(data))
    write_report(out, vote)
    return summaries


def cold_start(out: Path, seed: int) -> None:
    count = COLD_START["max_steps"] * COLD_START["per_device_train_batch_size"]
    questions = load_questions(f"{EASY},count={count},seed={seed}")
    calls = [Qwen3VL.write_zooms([box_for_call(each.boxes[0], (SIDE,) * 2)]) for each in questions[:200]]
    phrases = [call.removeprefix("<tool_call>").removesuffix("</tool_call>") for call in calls]
    set_seed(seed)
    model, processor = tiny_qwen3_vl([*phrases, QUESTION, "\\boxed{0}", "user\n", "assistant\n"])
    args = ColdStartConfig(**SETTINGS, **COLD_START, **_common(out, seed))
    vision = {"params": model.model.visual.parameters(), "lr": 6e-4}
    language = {"params": [*model.model.language_model.parameters(), *model.lm_head.parameters()], "lr": 2e-3}
    optimizer = torch.optim.AdamW([vision, language], betas=(0.9, 0.95), weight_decay=0, fused=True)
    _train(ColdStartTrainer(model, args, questions, processor, optimizers=(optimizer, None)), {"loss": "loss"})


def train_adapter(model: Path, out: Path, seed: int) -> None:
    args = RTWIConfig(**GRPO, **_common(out, seed))
    count = args.max_steps * args.generation_batch_size // args.num_generations
    data = f"{HARD},count={count},seed={seed}"
    _train(RTWITrainer(model, args, data), {"right": "rewards/correctness/mean", "zoomed": "tools/rate"})


def _common(out: Path, seed: int) -> dict[str, Any]:
    return {
        "output_dir": str(out),
        "seed": seed,
        "save_strategy": "no",
        "activation_checkpointing": False,
        "bf16": False,
    }


def _train(trainer: Any, shown: dict[str, str]) -> None:
    trainer.remove_callback(ProgressCallback)
    trainer.add_callback(_BriefProgress(shown))
    trainer.train()
    trainer.save_model()


class _BriefProgress(ProgressCallback):
    """A few figures beside the bar, in place of a line of all of them."""

    def __init__(self, shown: dict[str, str]) -> None:
        super().__init__()
        self._shown = shown

    def on_log(self, *args: Any, logs: dict[str, float], **kwargs: Any) -> None:
        if figures := {label: f"{logs[name]:.2f}" for label, name in self._shown.items() if name in logs}:
            self.training_bar.set_postfix(figures)
