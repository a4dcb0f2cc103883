import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from types import GenericAlias
from typing import Any

from rtwi_train.cli.options import parse
from rtwi_train.core.errors import InputError
from rtwi_train.core.options import REQUIRED, option, options_of
from rtwi_train.core.settings import overridden
from rtwi_train.metrics import table
from rtwi_train.metrics.measures import Group
from rtwi_train.metrics.tally import Tally, model_groups, require_graded, summarise_models
from rtwi_train.rtwi.voting import ABLATIONS, METHODS, Unavailable, Vote, VoteOptions

SWEPT = ("budget", "warmup", "alpha", "tau", "consensus")
ALIASES = {"sc": ["majority"], "ablations": ["majority", *ABLATIONS, "rtwi"]}
ONLINE_ONLY = ("warmup", "consensus")
READ_BY = {  # the options that only some methods read
    **dict.fromkeys(("alpha", "tau"), ("rtwi", *ABLATIONS)),
    **dict.fromkeys(ONLINE_ONLY, ("rtwi", *ABLATIONS, "cisc", "deepconf", "self-certainty")),
    **dict.fromkeys(("deepconf_keep", "deepconf_window"), ("deepconf",)),
    "cisc_temperature": ("cisc",),
}
VOTING = [
    replace(item, type=GenericAlias(list, item.type), flag={**item.flag, "metavar": "X"})
    if item.name in SWEPT
    else item
    for item in options_of(VoteOptions).values()
]


@dataclass
class VoteCommandOptions:
    traces: Path = option(REQUIRED, "A trace file.", positional=True, metavar="TRACES")
    method: Sequence[str] = option(
        (),
        "By default RTWI, and each baseline that the file allows.",
        choices=[*METHODS, *ABLATIONS, *ALIASES],
        action="extend",
        type=str.lower,
    )
    jsonl: bool = option(False, "Print a line for each question and method.")
    json: bool = option(False, "Print the whole summary.")
    by_category: bool = option(False, "Add each category to the tables.")

    def __post_init__(self) -> None:
        if self.jsonl + self.json + self.by_category > 1:
            raise InputError("choose one of jsonl, json and by_category")


def run(argv: list[str]) -> None:
    title = "voting (default: all traces, or as a live run voted; several values make a sweep)"
    args, given = parse("vote", VoteCommandOptions, argv, {title: VOTING})
    methods = [*dict.fromkeys(method for name in args.method for method in ALIASES.get(name, [name]))] or None
    for name in sorted(given.keys() & READ_BY.keys()):
        if methods and not {*methods} & {*READ_BY[name]}:
            raise InputError(f"--{name.replace('_', '-')} needs --method {' or '.join(READ_BY[name])}")
    swept = {name: list(dict.fromkeys(given.get(name) or [None])) for name in SWEPT}
    points = [dict(zip(SWEPT, values, strict=True)) for values in product(*swept.values())]
    labels = [{name: value for name, value in point.items() if len(swept[name]) > 1} for point in points]
    tallies: dict[str, list[Tally]] = {}
    try:
        for model, group in model_groups(args.traces):
            if model not in tallies:
                options = [overridden(group.live or VoteOptions(), given | point) for point in points]
                if options[0].mode == "offline" and (unused := [name for name in ONLINE_ONLY if name in given]):
                    raise InputError(f"--{unused[0]} needs --mode online")  # which is a live run's default
                tallies[model] = [Tally(point, methods) for point in options]
            for tally, label in zip(tallies[model], labels, strict=True):
                votes = tally.add(group)
                for method in votes if args.jsonl else ():
                    print(json.dumps(_line(group, method, votes[method], tally.options) | label))
    except Unavailable as error:
        raise Unavailable(f"{args.traces}: {error}") from None
    summaries = summarise_models(
        {
            " ".join([model, *(f"{name}={value}" for name, value in label.items())]): tally
            for model, sweep in tallies.items()
            for tally, label in zip(sweep, labels, strict=True)
        }
    )
    if args.jsonl:
        sys.stderr.writelines(table.printable(note) + "\n" for note in table.notes(summaries))
    elif args.json:
        print(json.dumps(summaries, indent=2))
    else:
        shown = summaries | (table.by_category(summaries) if args.by_category else {})
        print(table.format_tables(table.method_rows(shown), table.trace_rows(shown), remarks=table.notes(summaries)))
    require_graded(summaries)


def _line(group: Group, method: str, vote: Vote, options: VoteOptions) -> dict[str, Any]:
    return {
        **({"model": group.first.model} if group.first.model else {}),
        "qid": group.first.qid,
        "method": method,
        "answer": vote.answer,
        "correct": group.is_right(vote),
        **({"credit": group.credit(vote)} if group.first.grader else {}),
        "tokens": vote.tokens,
        "tokens_full": None if group.live else group.full_tokens(options),
        **vote.details,
        "kept": [ballot.trace.idx for ballot in vote.kept],
    }
