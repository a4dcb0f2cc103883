import json
from textwrap import shorten

from rtwi_train.cli import command_parser
from rtwi_train.data import load_questions
from rtwi_train.data.images import image_size
from rtwi_train.evaluation.table import align, printable

ROWS_SHOWN = 10


def run(argv: list[str]) -> None:
    parser = command_parser("data")
    parser.add_argument("source", metavar="SOURCE", help="a JSON Lines question file, or signs:name=value,...")
    parser.add_argument("--jsonl", action="store_true", help="print every row as it was read")
    args = parser.parse_args(argv)
    questions = load_questions(args.source)
    if args.jsonl:
        for question in questions:
            row = {name: value for name, value in vars(question).items() if name != "image"}
            print(json.dumps({**row, "image_size": image_size(question.image)}))
        return
    rows = [["id", "image", "question", "answer", "options", "boxes"]]
    for question in questions[:ROWS_SHOWN]:
        size = "{} x {}".format(*image_size(question.image))
        cells = (question.id, size, question.question, question.answer, len(question.options), len(question.boxes))
        rows.append([shorten(printable(str(cell)), 60, placeholder=" ...") for cell in cells])
    print(align(rows))
    print(f"{len(questions)} questions, {sum(bool(question.boxes) for question in questions)} with boxes")
