import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rtwi_train.cli.options import ReasonerOptions, parse_for_reasoner
from rtwi_train.core.errors import InputError
from rtwi_train.core.options import REQUIRED, option
from rtwi_train.metrics.table import printable


@dataclass
class AskOptions(ReasonerOptions):
    image: Sequence[Path] = option(REQUIRED, "One or more image files.", positional=True, metavar="IMAGE")
    question: str = option(REQUIRED, "What to ask about it.", positional=True, metavar="QUESTION")
    options: Sequence[str] = option((), "The choices, which are lettered from A.", metavar="TEXT")
    crops: Path | None = option(None, "Save the evidence crops in this folder.", metavar="DIR")
    json: bool = option(False, "Print the result as JSON.")

    def __post_init__(self) -> None:
        if missing := [path for path in self.image if not path.is_file()]:
            raise InputError(f"{missing[0]}: No such file")
        if self.crops and (self.crops.is_file() or any(self.crops.glob("crop-*.png"))):
            raise InputError(f"{self.crops} is a file, or already holds crops; choose another folder")


def run(argv: list[str]) -> None:
    args, given = parse_for_reasoner("ask", AskOptions, argv)
    folder = args.crops
    from rtwi_train.inference.reasoner import Reasoner

    result = Reasoner(args.model, args.adapter, seed=args.seed, **given).ask(
        list(args.image), args.question, args.options
    )
    paths = [folder / f"crop-{number}.png" for number in range(1, len(result.crops) + 1)] if folder else []
    for crop, path in zip(result.crops, paths, strict=False):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("xb") as file:  # one may have appeared while the model ran
            crop.save(file, "PNG")
    if args.json:
        print(json.dumps({**result.record(), "crops": list(map(str, paths))}))
        return
    answer = (
        "none: no trace gave one" if result.answer is None else ". ".join(filter(None, [result.answer, result.option]))
    )
    print(f"Answer:    {printable(answer)}")
    print(f"Vote:      {result.share:.0%} of the traces agree, after {len(result.traces)} traces")
    places = [f" in {args.image[index].name}" if len(args.image) > 1 else "" for index in result.box_images]
    evidence = [f"{box}{place}" for box, place in zip(result.boxes, places, strict=True)]
    print(f"Evidence:  {', '.join(evidence) or 'no crops'}" + f", saved in {folder}" * bool(paths))
    print(
        f"Tokens:    {result.tokens:,} used, about {result.tokens_saved:,} saved, {result.tokens_discarded:,} discarded"
    )
