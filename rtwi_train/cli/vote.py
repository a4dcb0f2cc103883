import argparse
import json
import sys
from itertools import product
from pathlib import Path
from typing import Any

from rtwi_train.cli import command_parser
from rtwi_train.cli.options import add_vote_options, positive
from rtwi_train.core.settings import overridden
from rtwi_train.metrics import table
from rtwi_train.metrics.measures import Group
from rtwi_train.metrics.tally import Tally, model_groups, summarise_models
from rtwi_train.rtwi.voting import ABLATIONS, METHODS, Unavailable, Vote, VoteOptions

SWEPT = ("budget", "warmup", "alpha", "tau", "consensus")
ALIASES = {"sc": ["majority"], "ablations": ["majority", *ABLATIONS, "rtwi"]}


def run(argv: list[str]) -> None:
    args = _parser().parse_args(argv)
    methods = args.method and [*dict.fromkeys(each for name in args.method for each in ALIASES.get(name, [name]))]
    given = {name: list(dict.fromkeys(getattr(args, name) or [None])) for name in SWEPT}
    points = [dict(zip(SWEPT, values, strict=True)) for values in product(*given.values())]
    labels = [{name: value for name, value in point.items() if len(given[name]) > 1} for point in points]
    tallies: dict[str, list[Tally]] = {}
    try:
        for model, group in model_groups(args.traces):
            if model not in tallies:
                options = [overridden(group.live or VoteOptions(), vars(args) | point) for point in points]
                tallies[model] = [Tally(each, methods) for each in options]
            for tally, label in zip(tallies[model], labels, strict=True):
                votes = tally.add(group)
                for method in votes if args.jsonl else ():
                    print(json.dumps(_line(group, method, votes[method], tally.options) | label))
    except Unavailable as error:
        raise Unavailable(f"{args.traces}: {error}") from None
    summaries = summarise_models(
        {
            " ".join([model, *(f"{name}={value}" for name, value in label.items())]): tally
            for model, own in tallies.items()
            for tally, label in zip(own, labels, strict=True)
        }
    )
    if args.jsonl:
        sys.stderr.writelines(table.printable(note) + "\n" for note in table.notes(summaries))
    elif args.json:
        print(json.dumps(summaries, indent=2))
    else:
        shown = summaries | (table.by_category(summaries) if args.by_category else {})
        print(table.format_tables(table.method_rows(shown), table.trace_rows(shown), remarks=table.notes(summaries)))


def _line(group: Group, method: str, vote: Vote, options: VoteOptions) -> dict[str, Any]:
    return {
        **({"model": group.first.model} if group.first.model else {}),
        "qid": group.first.qid,
        "method": method,
        "answer": vote.answer,
        "correct": group.is_right(vote),
        "tokens": vote.tokens,
        "tokens_full": None if group.live else group.full_tokens(options),
        **vote.details,
        "kept": [ballot.trace.idx for ballot in vote.kept],
    }


def _parser() -> argparse.ArgumentParser:
    parser = command_parser("vote")
    parser.add_argument("traces", type=Path, metavar="TRACES", help="a trace file")
    names = [*METHODS, *ABLATIONS, *ALIASES]
    parser.add_argument(
        "--method", nargs="+", action="extend", type=str.lower, choices=names, metavar="NAME",
        help=f"of {', '.join(names)}; default: RTWI and each baseline that the file allows",
    )  # fmt: skip
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--jsonl", action="store_true", help="print a line for each question and method")
    output.add_argument("--json", action="store_true", help="print the whole summary")
    output.add_argument("--by-category", action="store_true", help="add each category to the tables")
    add_vote_options(parser, "offline, or online for a live run's file", "all", sweep=True)
    baselines = parser.add_argument_group("baselines")
    baselines.add_argument("--cisc-temperature", type=float, help="default: 0.2")
    baselines.add_argument("--deepconf-keep", type=float, help="the share of traces kept: 0.9 is high, 0.1 low (0.9)")
    baselines.add_argument("--deepconf-window", type=positive, help="in tokens (2048)")
    return parser
