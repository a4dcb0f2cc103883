import json
import sys
from collections import Counter
from dataclasses import dataclass

from rtwi_train.cli.options import DATA_HELP, ColumnOptions, parse
from rtwi_train.core.errors import InputError
from rtwi_train.core.options import REQUIRED, option
from rtwi_train.core.question import Question
from rtwi_train.data import is_published_flaw, read_source
from rtwi_train.data.images import image_size
from rtwi_train.grading import needs_judge, normalise
from rtwi_train.metrics.table import align

ROWS_SHOWN = 10


@dataclass
class DataOptions(ColumnOptions):
    source: str = option(REQUIRED, f"The questions: {DATA_HELP}", positional=True, metavar="SOURCE")
    jsonl: bool = option(False, "Print every row as it was read.")
    unlabelled: bool = option(False, "Accept rows without an answer.")


def run(argv: list[str]) -> None:
    args, _ = parse("data", DataOptions, argv, {})
    reading = read_source(args.source, args.columns, args.unlabelled)
    questions = list(reading.questions.values())
    if args.jsonl:
        for question in questions:
            row = {
                name: getattr(question, name) for name in ("id", "question", "answer", "options", "category", "boxes")
            }
            sizes = list(map(image_size, question.images))
            row["image_size"] = sizes[0] if len(sizes) == 1 else sizes or None
            rare = ("other_answers", "earlier_turns", "written_turns", "other_columns")
            print(json.dumps(row | {name: value for name in rare if (value := getattr(question, name))}, default=str))
    elif questions:
        _print_overview(questions)
        for layout, count in reading.layouts.items():
            print(f"Layout: {layout}" + f", {count:,} rows" * (len(reading.layouts) > 1))
    if reading.problems and not is_published_flaw(args.source, reading):
        raise InputError("\n".join([f"{len(reading.problems)} bad rows, {len(questions)} good", *reading.problems]))
    sys.stderr.writelines(f"Left out: {problem}\n" for problem in reading.problems)


def _print_overview(questions: list[Question]) -> None:
    rows = [["id", "image", "question", "answer", "options", "boxes", "category"]]
    for item in questions[:ROWS_SHOWN]:
        size = ", ".join("{} x {}".format(*image_size(image)) for image in item.images) or "none"
        cells = (item.id, size, item.question, item.answer, len(item.options), len(item.boxes), item.category or "")
        rows.append([text if len(text) <= 50 else text[:47] + "..." for text in map(str, cells)])
    print(align(rows), end="\n\n")
    counts = {
        "with options": sum(bool(item.options) for item in questions),
        "with boxes": sum(bool(item.boxes) for item in questions),
        "need a judge": sum(map(needs_judge, questions)),
    }
    rare = {
        "with several images": sum(len(item.images) > 1 for item in questions),
        "without an answer": sum(not item.answer for item in questions),
        "without an image": sum(item.image is None for item in questions),
        "with several answers": sum(bool(item.other_answers) for item in questions),
        "with a system prompt or earlier turns": sum(bool(item.earlier_turns) for item in questions),
        "with written turns": sum(bool(item.written_turns) for item in questions),
    }
    counts |= {name: count for name, count in rare.items() if count}
    print(f"{len(questions):,} questions:", ", ".join(f"{count:,} {name}" for name, count in counts.items()))
    if letters := Counter(normalise(item.answer, item.options) for item in questions if item.options and item.answer):
        print("Right options:", ", ".join(f"{letter} {count}" for letter, count in sorted(letters.items())))
