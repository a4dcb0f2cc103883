"""Grading answers by rule. `judge` grades the free text that rules cannot."""

import re
from collections.abc import Sequence

from rtwi_train.core.question import Question, lettered
from rtwi_train.core.trace import Trace
from rtwi_train.grading.extraction import extract_answer, stated_answer
from rtwi_train.grading.spelling import as_quantity, clean, is_letters, leading_letter, normalise
from rtwi_train.grading.symbolic import equivalent

__all__ = [
    "extract_answer",
    "grade",
    "is_correct",
    "is_correct_ignoring_format",
    "needs_judge",
    "normalise",
    "rules_can_grade",
    "same_answer",
]

_OPERATOR = re.compile(r"[\\^=*]|.\+")
_DIGIT_GROUPS = re.compile(r"[\d ():-]*\d[ :-]+\d[\d ():-]*")  # a date, time, score or telephone number
_HEDGE = re.compile(r"\bor\b|\\pm")


def grade(response: str, answer: str, options: Sequence[str] = ()) -> bool:
    """Whether a model's whole response gives the right answer."""
    return same_answer(extract_answer(response), str(answer), options)


def is_correct(trace: Trace) -> bool | None:
    """None if there is no ground truth, or the judge failed."""
    if trace.ground_truth is None or trace.verdict == "failed":
        return None
    return trace.verdict == "right" if trace.verdict else same_answer(trace.answer, trace.ground_truth, trace.options)


def is_correct_ignoring_format(trace: Trace) -> bool | None:
    """As `is_correct`, but a finished trace with no box is graded on what its last turn plainly states."""
    if trace.answer is not None or trace.ground_truth is None or not trace.finished or not trace.turns:
        return is_correct(trace)
    return same_answer(stated_answer(trace.turns[-1].text), trace.ground_truth, trace.options)


def needs_judge(question: Question) -> bool:
    """Whether the gold answer is free text, which rules cannot grade."""
    if question.free_text is not None:
        return question.free_text
    text = clean(question.answer)
    words = re.findall(r"(?<![\w\\])[^\W\d_]{2,}\b", text)
    sentence = len(words) > 3 or (len(words) > 1 and {"is", "are", "was", "were", "has", "have"} & set(words))
    return not question.options and bool(sentence or len(re.findall("[\u3040-\u9fff]", text)) > 6)


def rules_can_grade(answer: str, truth: str, options: Sequence[str] = ()) -> bool:
    """Whether `same_answer` has the last word on this answer, so that a judge need not be asked."""
    letters = is_letters(normalise(answer)) and is_letters(normalise(truth))
    return bool(options) or letters or same_answer(answer, truth)


def same_answer(answer: str | None, truth: str, options: Sequence[str] = ()) -> bool:
    if answer is None:
        return False
    given, wanted = normalise(answer, options), normalise(truth, options)
    if given == wanted:
        return True
    if not is_letters(wanted):
        return _same_formula(answer, truth)
    if "," in wanted:
        return sorted(given.upper()) == wanted.split(",")  # "AC" for "A, C"
    if is_letters(given):
        return False
    if not options:
        return leading_letter(answer) == wanted  # the options are in the question or the image
    choices = lettered(options)
    if wanted not in choices or not _same_formula(answer, choices.pop(wanted)):
        return False
    return not any(_same_formula(answer, other) for other in choices.values())  # as "5" would be for "5 m" and "5 cm"


def _same_formula(answer: str, truth: str) -> bool:
    given, wanted = clean(answer), clean(truth)
    if (ours := as_quantity(given)) and (theirs := as_quantity(wanted)):
        return ours[0] == theirs[0] and (ours[1] == theirs[1] or not ours[1] or not theirs[1])
    # math-verify reads anything as algebra: B12 as 12B, and 3-1 as 2-0. So it only sees what is plainly a formula.
    if not any(map(_OPERATOR.search, (given, wanted))) or any(map(_DIGIT_GROUPS.fullmatch, (given, wanted))):
        return False
    if _HEDGE.search(given) and not _HEDGE.search(wanted):
        return False
    if _words(given) and _words(wanted) and _words(given) != _words(wanted):
        return False  # it also drops units
    return equivalent(truth.strip(" $"), answer.strip(" $"))


def _words(text: str) -> list[str]:
    return re.findall(r"(?<![\\a-z])[a-z]{2,}|(?<=\d )[a-z]$", text)
