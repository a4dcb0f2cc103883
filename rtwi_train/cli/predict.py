from dataclasses import dataclass
from pathlib import Path

from pydantic import PositiveInt

from rtwi_train.cli.options import DATA_HELP, ColumnOptions, ReasonerOptions, parse_for_reasoner
from rtwi_train.core.options import REQUIRED, option
from rtwi_train.data import Origin, load_questions
from rtwi_train.inference.predictions import check_output, run_folder


@dataclass
class PredictOptions(ReasonerOptions, ColumnOptions):
    data: str = option(REQUIRED, f"The questions, which need no answers: {DATA_HELP}", metavar="SOURCE")
    out: Path = option(REQUIRED, "A .jsonl or .csv file. A run to the same file is continued.", metavar="FILE")
    limit: PositiveInt | None = option(None, "Use only the first questions.")
    skip_bad_rows: bool = option(False, "Report bad rows and go on without them.")


def run(argv: list[str]) -> None:
    args, given = parse_for_reasoner("predict", PredictOptions, argv)
    check_output(args.out)
    questions = load_questions(args.data, args.columns, args.skip_bad_rows, unlabelled=True)[: args.limit]
    # torch loads once the input is known to be good.
    from rtwi_train.backends import ranks
    from rtwi_train.inference.reasoner import Reasoner

    ranks.join()
    with ranks.together():
        reasoner = Reasoner(args.model, args.adapter, seed=args.seed, **given)
    reasoner.predict(questions, args.out, Origin.of(args.data, args.columns))
    if ranks.rank() == 0:
        print(f"{len(questions):,} predictions: {args.out}\nTheir traces: {run_folder(args.out)}")
