import json
from pathlib import Path

from rtwi_train.cli import command_parser
from rtwi_train.cli.options import add_model_options, add_vote_options
from rtwi_train.core.errors import InputError
from rtwi_train.metrics.table import printable


def run(argv: list[str]) -> None:
    parser = command_parser("ask")
    parser.add_argument("image", type=Path, metavar="IMAGE")
    parser.add_argument("question", metavar="QUESTION")
    parser.add_argument("--options", nargs="+", default=[], help="the choices, which are lettered from A")
    parser.add_argument("--adapter", help="a LoRA adapter")
    parser.add_argument("--crops", type=Path, metavar="DIR", help="save the evidence crops in this folder")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    add_model_options(parser)
    add_vote_options(parser, "online", "32")
    given = vars(parser.parse_args(argv))
    own = ("image", "question", "options", "crops", "json", "seed")
    image, question, options, folder, as_json, seed = map(given.pop, own)
    if not image.is_file():
        raise InputError(f"{image}: No such file")
    if folder and any(folder.glob("crop-*.png")):
        raise InputError(f"{folder} already holds crops; choose another folder")
    import torch

    from rtwi_train.evaluation.reasoner import Reasoner

    torch.manual_seed(seed)
    result = Reasoner(**given).ask(image, question, options)
    paths = [folder / f"crop-{number}.png" for number in range(1, len(result.crops) + 1)] if folder else []
    for crop, path in zip(result.crops, paths, strict=False):
        path.parent.mkdir(parents=True, exist_ok=True)
        crop.save(path)
    if as_json:
        print(json.dumps({**vars(result), "crops": list(map(str, paths)), "traces": len(result.traces)}))
        return
    answer = (
        "none: no trace gave one" if result.answer is None else ". ".join(filter(None, [result.answer, result.option]))
    )
    print(f"Answer:    {printable(answer)}")
    print(f"Vote:      {result.share:.0%} of the weight, after {len(result.traces)} traces")
    print(f"Evidence:  {', '.join(map(str, result.boxes)) or 'no crops'}" + f", saved in {folder}" * bool(paths))
    print(
        f"Tokens:    {result.tokens:,} used, about {result.tokens_saved:,} saved, {result.tokens_discarded:,} discarded"
    )
