from pathlib import Path

from rtwi_train.cli import command_parser
from rtwi_train.cli.options import DATA_HELP, add_columns, add_vote_options
from rtwi_train.core.settings import overridden
from rtwi_train.data import Origin
from rtwi_train.evaluation.report import write_report
from rtwi_train.rtwi.voting import VoteOptions


def run(argv: list[str]) -> None:
    parser = command_parser("report")
    parser.add_argument("folder", type=Path, metavar="DIR", help="of an evaluation or a training run")
    parser.add_argument("--data", help=f"where the images are now, if they have moved: {DATA_HELP}")
    add_columns(parser)
    parser.add_argument("--questions", nargs="+", default=[], metavar="ID", help="show these in detail first")
    add_vote_options(parser, "offline, or online for a live run", "all")
    args = parser.parse_args(argv)
    origin = Origin.of(args.data, args.columns) if args.data else None
    print(write_report(args.folder, overridden(VoteOptions(), vars(args)), origin, args.questions))
