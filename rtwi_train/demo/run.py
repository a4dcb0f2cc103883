"""The whole method in a few minutes on a CPU: build a tiny Qwen3-VL, cold-start it, train an adapter, evaluate."""

from pathlib import Path

from transformers.utils import logging

from rtwi_train.core.errors import InputError
from rtwi_train.core.sampling import SamplerOptions
from rtwi_train.core.settings import CROP_WITHHELD
from rtwi_train.data import Origin, load_questions
from rtwi_train.demo.progress import train_and_save
from rtwi_train.demo.toy import Toy
from rtwi_train.evaluation.run import Candidate, evaluate
from rtwi_train.metrics.tally import Summary
from rtwi_train.rtwi.voting import VoteOptions
from rtwi_train.training.config import RTWIConfig
from rtwi_train.training.grpo import RTWITrainer

TOY = Toy("choice", cold_start_steps=400, grpo_steps=150, stray_share=0.15)
TEST_QUESTIONS, TEST_BUDGET = 300, 16


def run_demo(out: Path, seed: int) -> dict[str, Summary]:
    if out.exists() and any(out.iterdir()):
        raise InputError(f"{out} is not empty; choose another folder")
    logging.disable_progress_bar()
    model, adapter = out / "model", str(out / "adapter")
    print("1/3 Cold start: a random model learns to zoom and read, on easy scenes only", flush=True)
    TOY.cold_start(model, seed)
    print("2/3 GRPO: a LoRA adapter learns where to zoom on hard scenes, without any answers", flush=True)
    grpo = TOY.grpo_options(model, seed)
    grpo.update(data=f"{grpo['data']},labelled=0", unlabelled=True, save_strategy="steps")  # the guard needs saves
    train_and_save(RTWITrainer(args=RTWIConfig(**grpo, output_dir=adapter)))
    print("3/3 Evaluation: model and adapter are reloaded and tried on hard scenes that they have not seen", flush=True)
    candidates = [Candidate("before"), Candidate("after", adapter), Candidate("crops withheld", adapter, CROP_WITHHELD)]
    data, vote = TOY.test_data(TEST_QUESTIONS, seed), VoteOptions(budget=TEST_BUDGET)
    options = SamplerOptions(batch_size=256, dtype="float32")
    return evaluate(None, candidates, load_questions(data), out, vote, options, seed, origin=Origin.of(data))
