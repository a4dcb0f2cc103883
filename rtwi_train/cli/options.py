"""Options that several commands share."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from rtwi_train.cli import COMMANDS
from rtwi_train.core.errors import InputError
from rtwi_train.core.options import Option, Seed, option, options_of, overrides_of
from rtwi_train.core.parser import Options, Parser, Sections
from rtwi_train.core.sampling import PAPER_BUDGET, SamplerOptions, Sampling
from rtwi_train.core.settings import Settings
from rtwi_train.rtwi.voting import VoteOptions

DATA_HELP = "a file, folder or glob, a benchmark as NAME or NAME:FOLDER, hub:ID, or signs or pairs with :name=value,..."
MODEL_SECTIONS: Sections = {
    "running the model": [item for item in options_of(SamplerOptions).values() if item.name != "overrides"],
    "sampling (default: the RTWI paper's, for the model's type)": overrides_of(Sampling),
    "settings (default: as saved with the adapter or model)": overrides_of(Settings),
}


@dataclass(kw_only=True)
class ModelOptions:
    model: str | None = option(None, "A folder or Hub id. Default: the adapter's base model.")
    seed: Seed = option(0, "The seed of the sampling.")


@dataclass(kw_only=True)
class ReasonerOptions(ModelOptions):
    adapter: str | None = option(None, "A LoRA adapter.")


@dataclass(kw_only=True)
class ColumnOptions:
    columns: Sequence[str] = option((), "Which columns hold what, as question=prompt.", metavar="FIELD=COLUMN")


def parse(command: str, kind: type[Options], argv: list[str], shared: Sections) -> tuple[Options, dict[str, Any]]:
    """The command's own options, and the values that were given for the shared ones."""
    parser = Parser(f"rtwi {command}", COMMANDS[command])
    return parser.parse(kind, argv, {"options": [*options_of(kind).values()], **shared})


def parse_for_reasoner(command: str, kind: type[Options], argv: list[str]) -> tuple[Options, dict[str, Any]]:
    """The command's own options, and the keywords for a `Reasoner`."""
    voting = vote_options(VoteOptions("online", PAPER_BUDGET))
    args, given = parse(command, kind, argv, {"voting": voting, **MODEL_SECTIONS})
    if given.get("mode") == "offline" and (unused := sorted(given.keys() & {"wave", "warmup", "consensus"})):
        raise InputError(f"--{unused[0]} needs --mode online")
    return args, given


def vote_options(defaults: VoteOptions) -> list[Option]:
    """Those of RTWI's vote, without the baselines'."""
    names = ("mode", "budget", "warmup", "alpha", "tau", "consensus")
    return [replace(options_of(VoteOptions)[name], default=getattr(defaults, name)) for name in names]


def positive(text: str) -> int:
    """An argparse type for the scripts."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, not {text!r}")
    return int(text)
