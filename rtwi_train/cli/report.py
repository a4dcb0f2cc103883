from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rtwi_train.cli.options import DATA_HELP, ColumnOptions, parse, vote_options
from rtwi_train.core.options import REQUIRED, option, refuse_unused
from rtwi_train.data import Origin
from rtwi_train.evaluation.report import write_report
from rtwi_train.rtwi.voting import VoteOptions


@dataclass
class ReportOptions(ColumnOptions):
    folder: Path = option(REQUIRED, "The folder of an evaluation or a training run.", positional=True, metavar="DIR")
    data: str | None = option(None, f"Where the images are now, if they have moved: {DATA_HELP}")
    questions: Sequence[str] = option((), "Include these questions' traces, whatever the size.", metavar="ID")

    def __post_init__(self) -> None:
        if not self.data:
            refuse_unused(self, ["columns"], "data")


def run(argv: list[str]) -> None:
    voting = {"voting (default: all traces, or as a live run voted)": vote_options(VoteOptions())}
    args, given = parse("report", ReportOptions, argv, voting)
    origin = Origin.of(args.data, args.columns) if args.data else None
    print(write_report(args.folder, given, origin, args.questions))
