import argparse
from dataclasses import fields
from pathlib import Path

from rtwi_train.cli import command_parser, positive
from rtwi_train.cli.vote import add_vote_arguments
from rtwi_train.data import load_questions
from rtwi_train.evaluation.table import format_table
from rtwi_train.settings import Settings
from rtwi_train.voting import VoteOptions


def run(argv: list[str]) -> None:
    args = _parser().parse_args(argv)
    vote, questions = VoteOptions(args.alpha, args.tau), load_questions(args.data)
    from rtwi_train.evaluation.run import Candidate, EvalOptions, evaluate  # torch loads once the input is good

    candidates = [Candidate(adapter, adapter, args.withhold_crops) for adapter in dict.fromkeys(args.adapter)]
    if args.with_base or not candidates:
        candidates.insert(0, Candidate("base model" if "base" in args.adapter else "base", None, args.withhold_crops))
    options = EvalOptions(args.budget, args.batch_size, args.seed, args.dtype, args.tools, vote, overrides=args)
    print(format_table(evaluate(args.model, candidates, questions, args.out, options)))


def _parser() -> argparse.ArgumentParser:
    parser = command_parser("eval")
    parser.add_argument("--model", help="a folder or Hub id; default: the adapters' base model")
    parser.add_argument("--adapter", nargs="+", action="extend", default=[], help="LoRA adapters or checkpoints")
    parser.add_argument("--with-base", action="store_true", help="evaluate the base model beside the adapters")
    parser.add_argument("--data", required=True, help="a JSON Lines question file, or signs:name=value,...")
    parser.add_argument("--out", required=True, type=Path, help="the folder for traces.jsonl and summary.json")
    parser.add_argument("--budget", type=positive, default=32, help="traces a question (32)")
    parser.add_argument("--batch-size", type=positive, default=64, help="traces sampled at a time (64)")
    parser.add_argument("--withhold-crops", action="store_true", help="a control: show every crop as blank")
    parser.add_argument("--tools", nargs="+", default=[], help="your own tools, as module:function")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], help="default: bfloat16 on a GPU")
    parser.add_argument("--seed", type=int, default=0)
    add_vote_arguments(parser)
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
    return parser
