from pathlib import Path

from rtwi_train.cli import command_parser
from rtwi_train.core.settings import DTYPES


def run(argv: list[str]) -> None:
    parser = command_parser("merge")
    parser.add_argument("adapter", metavar="ADAPTER")
    parser.add_argument("--out", required=True, type=Path, help="a new folder for the model")
    parser.add_argument("--model", help="a folder or Hub id; default: the adapter's base model")
    parser.add_argument("--dtype", choices=DTYPES, default="float32", help="default: float32, which loses nothing")
    args = parser.parse_args(argv)
    from rtwi_train.models.merging import merge

    rounding = merge(args.adapter, args.model, args.out, args.dtype)
    print(
        f"Saved {args.out} in {args.dtype}. Rounding it to bfloat16 is {rounding:.0%} the size of the adapter's change."
    )
