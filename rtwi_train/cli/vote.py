import argparse
import json
from collections import defaultdict
from pathlib import Path

from rtwi_train.cli import command_parser
from rtwi_train.evaluation.metrics import Result, summarise
from rtwi_train.evaluation.table import format_table
from rtwi_train.trace import group_key, read_groups
from rtwi_train.voting import METHODS, VoteOptions


def add_vote_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--mode", choices=["offline"], default="offline", help="vote on all traces of a question")
    parser.add_argument("--alpha", type=float, default=VoteOptions.alpha, help="the share that each filter drops (0.4)")
    parser.add_argument("--tau", type=float, help="the vote's temperature (0.1 for Thinking models, else 1.0)")


def run(argv: list[str]) -> None:
    parser = command_parser("vote")
    parser.add_argument("traces", type=Path, metavar="TRACES", help="a trace file")
    parser.add_argument("--method", nargs="+", action="extend", type=str.lower, choices=METHODS, help="default: all")
    parser.add_argument("--jsonl", action="store_true", help="print a line for each question and method")
    add_vote_arguments(parser)
    args = parser.parse_args(argv)
    options, methods = VoteOptions(args.alpha, args.tau), args.method or METHODS
    results = {group_key(group[0]): Result.of(group, options, methods) for group in read_groups(args.traces)}
    if args.jsonl:
        for result in results.values():
            _print_lines(result)
        return
    by_model = defaultdict(list)
    for result in results.values():
        by_model[result.model or args.traces.name].append(result)
    print(format_table({model: summarise(own) for model, own in by_model.items()}))


def _print_lines(result: Result) -> None:
    for method, vote in result.votes.items():
        line = {
            **({"model": result.model} if result.model else {}),
            "qid": result.qid,
            "method": method,
            "answer": vote.answer,
            "correct": bool(result.accuracy[method]) if result.accuracy else None,
            "tokens": result.tokens,
            "tokens_full": result.tokens,
        }
        print(json.dumps(line | vote.details))
