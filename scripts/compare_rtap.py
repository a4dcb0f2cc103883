#!/usr/bin/env python
"""Compares R-TAP with plain GRPO, self-consistency and prompted self-refinement on the built-in task.

Every arm starts from one tiny model that has been taught to guess, look and recheck at random. See docs/rtap.md.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers.utils import logging

from rtwi_train import RTAPConfig, RTAPTrainer, RTWIConfig, RTWITrainer
from rtwi_train.core.sampling import SamplerOptions
from rtwi_train.data import load_questions
from rtwi_train.demo.progress import train_and_save
from rtwi_train.demo.toy import Toy
from rtwi_train.evaluation.folder import TRACES
from rtwi_train.evaluation.run import Candidate, evaluate
from rtwi_train.metrics.table import accuracy, align
from rtwi_train.metrics.tally import Tally, model_groups
from rtwi_train.rollout.dialogue import AGAIN, FOLLOW_UP, OOPS
from rtwi_train.rtwi.voting import VoteOptions

TASK = Toy("signs", cold_start_steps=500, grpo_steps=120)
SETTINGS = {"max_cycles": 4, "max_turns": 8, "max_completion_length": 200}
GENERATOR = {"confidence_pretraining_steps": 20, "confidence_samples": 8, "confidence_learning_rate": 3e-3}
ARMS: dict[str, tuple[Any, Any, dict[str, Any]]] = {
    "plain GRPO": (RTWITrainer, RTWIConfig, {"shaping": "none"}),
    "R-TAP, generator": (RTAPTrainer, RTAPConfig, GENERATOR),
    "R-TAP, reliability": (RTAPTrainer, RTAPConfig, {"confidence": "reliability"}),
}
QUESTIONS, TRACES_EACH, REFINEMENTS = 300, 8, 4


def compare(folder: Path, seed: int) -> Iterator[dict[str, Any]]:
    """Finished models and traces are kept, so an interrupted comparison goes on."""
    model, adapters = folder / "model", {name: folder / name.replace(", ", "-").replace(" ", "-") for name in ARMS}
    if not (model / "model.safetensors").exists():
        TASK.cold_start(model, seed, [f"}}{AGAIN}", f"user\n{FOLLOW_UP}", OOPS] * 10, **SETTINGS)
    for name, (trainer, config, options) in ARMS.items():
        if not (adapters[name] / "adapter_model.safetensors").exists():
            train_and_save(trainer(args=config(str(adapters[name]), **TASK.grpo_options(model, seed), **options)))
    candidates = [Candidate("cold start"), *(Candidate(name, str(path)) for name, path in adapters.items())]
    questions = load_questions(TASK.test_data(QUESTIONS, seed))

    def sample(name: str, chosen: list[Candidate], traces: int, **overrides: int) -> dict[str, Any]:
        options = SamplerOptions(batch_size=256, dtype="float32", overrides=overrides)
        return evaluate(
            str(model), chosen, questions, folder / name, VoteOptions(budget=traces), options, seed, report=False
        )

    free, refined = (
        sample("free", candidates, TRACES_EACH),
        sample("refined", candidates[:2], 2, min_cycles=REFINEMENTS),
    )
    budget = max(summary["tokens_per_trace"] for summary in refined.values())
    for name, summary in free.items():
        votes = min(int(budget / summary["tokens_per_trace"]), TRACES_EACH)
        tally = Tally(VoteOptions(budget=votes), ["majority"])
        for group in (group for own, group in model_groups(folder / "free" / TRACES) if own == name):
            tally.add(group)
        yield _row(seed, name, "one trace", summary, "pass@1", 1)
        yield _row(seed, name, f"majority of {votes}", tally.summary(), "majority", votes)
        if name in refined:
            yield _row(seed, name, "self-refinement", refined[name], "pass@1", 1)


def _row(seed: int, model: str, method: str, summary: dict[str, Any], measure: str, traces: int) -> dict[str, Any]:
    costs = {"tokens": traces * summary["tokens_per_trace"], "cycles": summary["cycles"], "oops": summary["oops"]}
    return {
        "seed": seed,
        "model": model,
        "method": method,
        "accuracy": summary[measure],
        "shown": accuracy(summary, measure),
        **costs,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--out", type=Path, default=Path("runs/rtap"))
    parser.add_argument("--jsonl", action="store_true", help="print a line of JSON for each row")
    args = parser.parse_args()
    logging.disable_progress_bar()
    rows = [row for seed in args.seeds for row in compare(args.out / f"seed-{seed}", seed)]
    if args.jsonl:
        print(*(json.dumps({name: value for name, value in row.items() if name != "shown"}) for row in rows), sep="\n")
        return
    cells = (
        [
            str(row["seed"]),
            row["model"],
            row["method"],
            row["shown"],
            f"{row['tokens']:.0f}",
            f"{row['cycles']:.2f}",
            f"{row['oops']:.2f}",
        ]
        for row in rows
    )
    print(align([["seed", "model", "method", "accuracy", "tokens", "cycles", "oops"], *cells]))


if __name__ == "__main__":
    main()
