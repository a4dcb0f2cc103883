"""Grading answers by rule. `judge` grades the free text that rules cannot."""

import re
from collections.abc import Sequence
from string import ascii_uppercase

from rtwi_train.answers.extraction import extract_answer
from rtwi_train.answers.spelling import clean, is_letters, is_number, normalise
from rtwi_train.answers.symbolic import equivalent
from rtwi_train.trace import Trace

__all__ = ["extract_answer", "grade", "is_correct", "normalise", "same_answer"]

_FORMULA = re.compile(r"[\d\\^=+]")
_HEDGE = re.compile(r"\bor\b|\\pm")


def grade(response: str, answer: str, options: Sequence[str] = ()) -> bool:
    """Whether a model's whole response gives the right answer."""
    return same_answer(extract_answer(response), str(answer), options)


def is_correct(trace: Trace) -> bool | None:
    """None if there is no ground truth, or the judge failed."""
    if trace.ground_truth is None or trace.verdict == "failed":
        return None
    return trace.verdict == "right" if trace.verdict else same_answer(trace.answer, trace.ground_truth, trace.options)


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
    choices = dict(zip(ascii_uppercase, options, strict=False))
    if wanted not in choices or not _same_formula(answer, choices.pop(wanted)):
        return False
    return not any(_same_formula(answer, other) for other in choices.values())  # as "5" would be for "5 m" and "5 cm"


def _same_formula(answer: str, truth: str) -> bool:
    given, wanted = clean(answer), clean(truth)
    if is_number(given) and is_number(wanted):
        return given == wanted
    # math-verify reads words as products of letters, and picks one value out of "5 or 6".
    if not (_FORMULA.search(given) and _FORMULA.search(wanted)) or (_HEDGE.search(given) and not _HEDGE.search(wanted)):
        return False
    if _words(given) and _words(wanted) and _words(given) != _words(wanted):
        return False  # it also drops units, which would make "5 cm" equal "5 km"
    return equivalent(truth.strip(" $"), answer.strip(" $"))


def _words(text: str) -> list[str]:
    return re.findall(r"(?<![\\a-z])[a-z]{2,}|(?<=\d )[a-z]$", text)
