"""A tiny Qwen3-VL that learns a built-in task from nothing on a CPU, for the demo and the ablation."""

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from transformers import set_seed

from rtwi_train.core.question import Question
from rtwi_train.data import load_questions
from rtwi_train.data.signs import PLACES
from rtwi_train.demo.progress import train_and_save
from rtwi_train.demo.tiny import tiny_qwen3_vl
from rtwi_train.models.families.qwen import Qwen3VL
from rtwi_train.rollout.zoom import box_for_call
from rtwi_train.training.config import ColdStartConfig
from rtwi_train.training.sft import ColdStartTrainer

SIDE = 640
TOKENS_A_CALL = 24
SETTINGS: dict[str, Any] = {
    "system_prompt": "",
    "describe_tools": False,
    "max_pixels": 64 * 64,
    "crop_max_pixels": 32 * 32,
    "max_turns": 2,
}
COMMON: dict[str, Any] = {"save_strategy": "no", "activation_checkpointing": False, "bf16": False, "warmup_steps": 10}
COLD_START: dict[str, Any] = {
    **COMMON,
    "use_peft": False,
    "train_vision": True,
    "per_device_train_batch_size": 16,
    "lr_scheduler_type": "cosine",
}
GRPO: dict[str, Any] = {
    **COMMON,
    "num_generations": 8,
    "per_device_train_batch_size": 128,
    "rollout_batch_size": 128,
    "train_vision": True,  # the cold start's tower never had to tell red from orange
}


@dataclass(frozen=True)
class Toy:
    """GRPO and the test see hard scenes, whose signs are nearer in hue than any that the cold start saw."""

    task: str
    cold_start_steps: int
    grpo_steps: int
    cold_start_level: str = "easy"
    learning_rate: float = 3e-3  # of GRPO
    cold_start_seed: int | None = None  # of one cold start that serves every seed
    stray_share: float = 0.0  # of the demonstrations, which zoom on a random place and so teach doubt of a blank crop
    options: str = ""  # of the task, as answers=2

    def cold_start(self, out: Path, seed: int, phrases: Sequence[str] = (), **settings: Any) -> None:
        """`phrases` become single tokens, and `settings` replace those above."""
        seed = seed if self.cold_start_seed is None else self.cold_start_seed
        count = self.cold_start_steps * COLD_START["per_device_train_batch_size"]
        questions = load_questions(self._source(self.cold_start_level, "train", count, seed))
        rng = random.Random(seed)
        questions = [_astray(question, rng) if rng.random() < self.stray_share else question for question in questions]
        calls = [Qwen3VL.write_zooms([box_for_call(box, (SIDE,) * 2) for box in q.boxes]) for q in questions[:200]]
        phrases = [*re.findall("<tool_call>(.*?)</tool_call>", "".join(calls), re.DOTALL), *phrases]
        set_seed(seed)
        model, processor = tiny_qwen3_vl([*phrases, questions[0].question, "\\boxed{0}", "user\n", "assistant\n"])
        settings = {**SETTINGS, "max_turn_tokens": TOKENS_A_CALL * len(questions[0].boxes), **settings}
        args = ColdStartConfig(
            **settings, **COLD_START, max_steps=self.cold_start_steps, output_dir=str(out), seed=seed
        )
        vision = {"params": model.model.visual.parameters(), "lr": 6e-4}
        language = {"params": [*model.model.language_model.parameters(), *model.lm_head.parameters()], "lr": 2e-3}
        optimizer = torch.optim.AdamW([vision, language], betas=(0.9, 0.95), weight_decay=0, fused=True)
        train_and_save(ColdStartTrainer(model, args, questions, processor, optimizers=(optimizer, None)))

    def grpo_options(self, model: Path, seed: int) -> dict[str, Any]:
        count = self.grpo_steps * GRPO["per_device_train_batch_size"] // GRPO["num_generations"]
        data = self._source("hard", "train", count, seed)
        schedule = {"max_steps": self.grpo_steps, "learning_rate": self.learning_rate}
        return {**GRPO, **schedule, "model_name_or_path": str(model), "data": data, "seed": seed}

    def test_data(self, count: int, seed: int) -> str:
        return self._source("hard", "test", count, seed)

    def _source(self, level: str, split: str, count: int, seed: int) -> str:
        return f"{self.task}:size={SIDE},find={level},split={split},count={count},seed={seed},{self.options}".rstrip(
            ","
        )


def _astray(question: Question, rng: random.Random) -> Question:
    """The question with its box moved to any of the places where a sign can be."""
    [(left, top, right, bottom)] = question.boxes
    x, y = (thousandths * SIDE / 1000 for thousandths in rng.choice(PLACES))
    across, down = (right - left) / 2, (bottom - top) / 2
    return replace(question, boxes=[[x - across, y - down, x + across, y + down]])
