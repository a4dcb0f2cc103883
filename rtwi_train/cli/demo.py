from dataclasses import dataclass
from pathlib import Path

from rtwi_train.cli.options import parse
from rtwi_train.core.options import Seed, option
from rtwi_train.metrics.table import format_tables, model_rows


@dataclass
class DemoOptions:
    out: Path | None = option(None, "An empty or new folder. Default: a new runs/demo-N.", metavar="DIR")
    seed: Seed = option(0, "The seed of the weights, the scenes and the sampling.")


def run(argv: list[str]) -> None:
    args, _ = parse("demo", DemoOptions, argv, {})
    from rtwi_train.demo.run import run_demo

    out = args.out or next(path for n in range(1, 10**6) if not (path := Path(f"runs/demo-{n}")).exists())
    summaries = run_demo(out, args.seed)
    print(f"\nThe model, the adapter, their traces and report.html are in {out}\n")
    print(format_tables(model_rows(summaries)))
