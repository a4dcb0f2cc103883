"""Arguments that several commands share."""

import argparse
from dataclasses import fields
from typing import get_args

from rtwi_train.core.sampling import BACKEND_HELP, BackendName
from rtwi_train.core.settings import DTYPES, Settings

DATA_HELP = "a question file, a benchmark as NAME or NAME:FOLDER, hub:ID, or signs or pairs with :name=value,..."


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, not {text!r}")
    return int(text)


def add_columns(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--columns", nargs="+", default=[], metavar="FIELD=COLUMN", help="such as question=prompt")


def add_vote_options(parser: argparse.ArgumentParser, mode: str, budget: str, sweep: bool = False) -> None:
    group = parser.add_argument_group("voting" + " (several values make a sweep)" * sweep)
    group.add_argument("--mode", choices=["offline", "online"], help=f"default: {mode}")
    for flag, kind, text in (
        ("--budget", positive, f"traces a question ({budget})"),
        ("--warmup", positive, "traces that calibrate an online vote (8)"),
        ("--alpha", float, "the share that each of RTWI's filters drops (0.4)"),
        ("--tau", float, "the temperature of RTWI's weights (0.1 for Thinking models, else 1.0)"),
        ("--consensus", float, "the share of the weight at which an online vote stops (0.9)"),
    ):
        group.add_argument(flag, type=kind, nargs="+" if sweep else None, help=text)


def add_model_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", help="a folder or Hub id; default: the adapter's base model")
    parser.add_argument("--tools", nargs="+", help="your own tools, as module:function")
    parser.add_argument("--dtype", choices=DTYPES, help="default: bfloat16 on a GPU")
    parser.add_argument("--backend", choices=get_args(BackendName), help=BACKEND_HELP)
    parser.add_argument("--vllm-url", help="sample on this vLLM server; ranks share out a list with commas")
    parser.add_argument("--batch-size", type=positive, help="traces sampled at a time (64)")
    parser.add_argument("--wave", type=positive, help="traces of one question that a live run samples ahead (8)")
    parser.add_argument("--seed", type=int, default=0)
    sampling = parser.add_argument_group("sampling (default: the RTWI paper's, for the model's type)")
    sampling.add_argument("--temperature", type=float)
    sampling.add_argument("--top-k", type=int)
    sampling.add_argument("--top-p", type=float)
    settings = parser.add_argument_group("settings (default: as saved with the adapter or model)")
    for item in fields(Settings):
        flag = "--" + item.name.replace("_", "-")
        if item.type is bool:
            settings.add_argument(flag, action=argparse.BooleanOptionalAction)
        else:
            settings.add_argument(flag, type=positive if item.type is int else str)
