import json
import sys
from collections import Counter

from rtwi_train.cli import command_parser
from rtwi_train.cli.options import DATA_HELP, add_columns
from rtwi_train.core.errors import InputError
from rtwi_train.core.question import Question
from rtwi_train.data import is_published_flaw, read_source
from rtwi_train.data.images import image_size
from rtwi_train.grading import normalise
from rtwi_train.metrics.table import align

ROWS_SHOWN = 10


def run(argv: list[str]) -> None:
    parser = command_parser("data")
    parser.add_argument("source", metavar="SOURCE", help=DATA_HELP)
    add_columns(parser)
    parser.add_argument("--jsonl", action="store_true", help="print every row as it was read")
    args = parser.parse_args(argv)
    reading = read_source(args.source, args.columns)
    questions = list(reading.questions.values())
    if args.jsonl:
        for question in questions:
            row = {
                name: getattr(question, name) for name in ("id", "question", "answer", "options", "category", "boxes")
            }
            print(json.dumps({**row, "image_size": None if question.image is None else image_size(question.image)}))
    elif questions:
        _print_overview(questions)
    if reading.problems and not is_published_flaw(args.source, reading):
        raise InputError("\n".join([f"{len(reading.problems)} bad rows, {len(questions)} good", *reading.problems]))
    sys.stderr.writelines(f"Left out: {problem}\n" for problem in reading.problems)


def _print_overview(questions: list[Question]) -> None:
    rows = [["id", "image", "question", "answer", "options", "boxes", "category"]]
    for each in questions[:ROWS_SHOWN]:
        size = "none" if each.image is None else "{} x {}".format(*image_size(each.image))
        cells = (each.id, size, each.question, each.answer, len(each.options), len(each.boxes), each.category or "")
        rows.append([text if len(text) <= 50 else text[:47] + "..." for text in map(str, cells)])
    print(align(rows), end="\n\n")
    counts = {
        "with options": sum(bool(each.options) for each in questions),
        "with boxes": sum(bool(each.boxes) for each in questions),
        "need a judge": sum(each.needs_judge for each in questions),
    }
    print(f"{len(questions):,} questions:", ", ".join(f"{count:,} {name}" for name, count in counts.items()))
    if letters := Counter(normalise(each.answer, each.options) for each in questions if each.options):
        print("Right options:", ", ".join(f"{letter} {count}" for letter, count in sorted(letters.items())))
