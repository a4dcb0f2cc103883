from dataclasses import dataclass
from pathlib import Path

from rtwi_train.cli.options import parse
from rtwi_train.core.options import REQUIRED, option
from rtwi_train.core.settings import DTYPES


@dataclass
class MergeOptions:
    adapter: str = option(REQUIRED, "A LoRA adapter.", positional=True, metavar="ADAPTER")
    out: Path = option(REQUIRED, "A new folder for the model.", metavar="DIR")
    model: str | None = option(None, "A folder or Hub id. Default: the adapter's base model.")
    dtype: str = option("float32", "The type of the saved weights. float32 loses nothing.", choices=DTYPES)


def run(argv: list[str]) -> None:
    args, _ = parse("merge", MergeOptions, argv, {})
    from rtwi_train.models.merging import merge

    rounding = merge(args.adapter, args.model, args.out, args.dtype)
    print(
        f"Saved {args.out} in {args.dtype}. Rounding it to bfloat16 is {rounding:.0%} the size of the adapter's change."
    )
