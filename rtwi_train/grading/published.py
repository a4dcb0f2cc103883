"""The measures of published benchmarks, as graders. docs/grading.md gives their definitions."""

import re
from functools import lru_cache

from rtwi_train.core.question import Question

_NUMBER = r"-?(?:\d+\.?\d*|\.\d+)"
_DIGITS = {"none": "0"} | {
    word: str(value)
    for value, word in enumerate("zero one two three four five six seven eight nine ten".split())  # noqa: SIM905
}


def anls(answer: str, question: Question) -> float:
    """DocVQA's: 1 less the edit distance over the longer length, for the nearest accepted answer. Below 0.5 is 0."""
    given, *truths = (" ".join(text.lower().split()) for text in (_without_latex(answer), *question.answers))
    if given in truths:
        return 1.0
    similarity = max(1 - _edit_distance(given, truth) / max(len(given), len(truth)) for truth in truths)
    return similarity if similarity >= 0.5 else 0.0


def relaxed_accuracy(answer: str, question: Question) -> float:
    """ChartQA's: a number within 5% of the truth, or else the same text in any letter case."""
    given = _without_latex(answer)
    for truth in question.answers:
        value, wanted = _as_number(given), _as_number(truth)
        if (
            abs(value - wanted) / abs(wanted) <= 0.05
            if value is not None and wanted
            else given.lower() == truth.lower()
        ):
            return 1.0
    return 0.0


def vqa_accuracy(answer: str, question: Question) -> float:
    """VQA's: a third for each annotator who agrees, up to 1, averaged over leaving each annotator out."""
    if len(question.answers) < 4:
        raise ValueError(f"it needs every annotator's answer, usually ten, and the row has {len(question.answers)}")
    given = _vqa_words(_without_latex(answer))
    agrees = [_vqa_words(truth) == given for truth in question.answers]
    return sum(min(sum(agrees) - left_out, 3) for left_out in agrees) / (3 * len(agrees))


def box_iou(answer: str, question: Question) -> float:
    """Intersection over union with the nearest accepted box. Both are x1, y1, x2, y2 in the same units."""
    given, best = _as_box(answer), 0.0
    for text in question.answers:
        if not (truth := _as_box(text)):
            raise ValueError(f'its answer must be a box as text, such as "[10, 20, 110, 80]", not {text!r:.60}')
        if given:
            shared = _area([*map(max, given[:2], truth[:2]), *map(min, given[2:], truth[2:])])
            best = max(best, shared / (_area(given) + _area(truth) - shared))
    return min(best, 1.0)  # which rounding could pass


GRADERS = {grader.__name__: grader for grader in (anls, relaxed_accuracy, vqa_accuracy, box_iou)}


def _without_latex(answer: str) -> str:
    r"""In a box, models write `\text{50\%}` for 50%."""
    return re.sub(r"\\([%$&#_ ])", r"\1", re.sub(r"\\text(?:bf|rm)?\{([^{}]*)\}", r"\1", answer)).strip()


def _edit_distance(one: str, other: str) -> int:
    row = list(range(len(other) + 1))
    for count, character in enumerate(one, 1):
        above, row = row, [count]
        for at, other_character in enumerate(other):
            row.append(min(row[at] + 1, above[at + 1] + 1, above[at] + (character != other_character)))
    return row[-1]


def _as_number(text: str) -> float | None:
    try:
        return float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        return None


@lru_cache(maxsize=65536)
def _vqa_words(text: str) -> list[str]:
    """In lower case, without punctuation or articles, and with digits for the numbers up to ten."""
    text = re.sub(r"(?<=\d),(?=\d)|\.(?!\d)|(?<=n)'(?=t\b)|'(?=(?:ve|ll|re|clock)\b)", "", text.lower())
    words = re.sub(r'[][;/"{}()=+\\_><@`,?!-]', " ", text).split()
    return [_DIGITS.get(word, word) for word in words if word not in ("a", "an", "the")]


def _as_box(text: str) -> list[float] | None:
    box = [float(number) for number in re.findall(rf"(?<![\w.]){_NUMBER}", text)]  # not the 2 of bbox_2d
    return box if len(box) == 4 and _area(box) > 0 else None


def _area(box: list[float]) -> float:
    return max(box[2] - box[0], 0) * max(box[3] - box[1], 0)
