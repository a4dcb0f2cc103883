from pathlib import Path

from rtwi_train.cli import command_parser
from rtwi_train.metrics.table import format_tables, model_rows


def run(argv: list[str]) -> None:
    parser = command_parser("demo")
    parser.add_argument("--out", type=Path, help="an empty or new folder; default: a new runs/demo-N")
    parser.add_argument("--seed", type=int, default=0, help="of the weights, the scenes and the sampling")
    args = parser.parse_args(argv)
    from rtwi_train.demo.run import run_demo

    out = args.out or next(path for n in range(1, 10**6) if not (path := Path(f"runs/demo-{n}")).exists())
    summaries = run_demo(out, args.seed)
    print(f"\nThe model, the adapter, their traces and report.html are in {out}\n")
    print(format_tables(model_rows(summaries)))
