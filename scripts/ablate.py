"""Trains each reward from the same cold start with the same budget, and compares them. See docs/ablation.md.

Any other --key value changes the training config of all arms, as for `rtwi train`.
"""

import argparse
import json
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ablation.arms import ARMS, read_arm
from rtwi_train.cli.options import DATA_HELP, positive
from rtwi_train.core.errors import InputError
from rtwi_train.data import BUILT_IN


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    arms = f"of {', '.join(ARMS)} (default: all); or a variant, as unlabelled,labelled=0.05"
    parser.add_argument("--arms", nargs="+", default=[*ARMS], metavar="NAME", help=arms)
    parser.add_argument("--seeds", nargs="+", type=seed, default=[0, 1, 2, 3, 4], metavar="N", help="default: 0 to 4")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--task", choices=[*BUILT_IN, "choice2"], help="on a tiny model (default: signs)")
    source.add_argument("--config", type=Path, help="a config of `rtwi train`, for your own model and data")
    parser.add_argument("--test-data", help=f"needed with --config: {DATA_HELP}")
    parser.add_argument("--budget", type=positive, default=16, help="traces a test question (16)")
    parser.add_argument("--max_steps", "--max-steps", type=positive, help="of GRPO; default: the task's or config's")
    parser.add_argument("--out", type=Path, help="an ablation there is continued; default: runs/ablate-NAME")
    parser.add_argument("--jsonl", action="store_true", help="print a JSON line a run, and the tables on stderr")
    try:
        ablate(*parser.parse_known_args(argv))
    except (InputError, OSError) as error:
        parser.exit(2, f"{parser.prog}: error: {error}\n")


def seed(text: str) -> int:
    if not 0 <= int(text) < 2**32:
        raise ValueError
    return int(text)


def ablate(args: argparse.Namespace, overrides: list[str]) -> None:
    for arm in args.arms:
        read_arm(arm)
    # torch loads once the arguments are known to be good.
    from transformers.utils import logging

    from ablation.curves import write_curves
    from ablation.experiment import TASKS, Experiment
    from ablation.results import finished_runs
    from ablation.runs import run_arms
    from ablation.tables import format_comparison, format_run

    logging.disable_progress_bar()
    toy = TASKS[args.task or "signs"]
    if args.max_steps:
        toy, overrides = replace(toy, grpo_steps=args.max_steps), [*overrides, f"--max_steps={args.max_steps}"]
    out = args.out or Path(f"runs/ablate-{args.config.stem if args.config else args.task or 'signs'}")
    experiment = Experiment(out, args.config or toy, args.test_data, args.budget, overrides)
    for result in run_arms(experiment, args.arms, args.seeds):
        print(json.dumps(result) if args.jsonl else format_run(result), flush=True)
        curves = write_curves(out, finished_runs(out))
    summary = f"\n{format_comparison(finished_runs(out))}\nLearning curves: {curves}"
    print(summary, file=sys.stderr if args.jsonl else sys.stdout)


if __name__ == "__main__":
    main()
