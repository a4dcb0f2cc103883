"""Extracting, normalising and grading answers."""

import re
import unicodedata
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache
from string import ascii_uppercase

from rtwi_train.trace import Trace

MAX_ANSWER_CHARACTERS = 1000

_OPENING = re.compile(r"\\boxed\s*\{|<answer>")
_STYLED = re.compile(r"\\(?:text|textbf|mathrm|mathbf|boxed)\s*\{([^{}]*)\}")
_LETTER = re.compile(r"(?:option )?\(?([a-z])\)?")
_LETTER_AND_TEXT = re.compile(r"\(?([a-z])[.):] ?(.+)")
_DECIMAL = r"[+-]?(?:\d+\.?\d*|\.\d+)"
_RATIO = re.compile(rf"(-?)({_DECIMAL})(?:/({_DECIMAL}))?")
_FRACTION = re.compile(rf"(-?)\\[dt]?frac\{{({_DECIMAL})\}}\{{({_DECIMAL})\}}")
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?")


def extract_answer(response: str) -> str | None:
    r"""The content of the last `\boxed{}` or `<answer>` tags; None if it is missing, open, empty or too long."""
    openings = list(_OPENING.finditer(response))
    if not openings:
        return None
    rest = response[openings[-1].end() :][: MAX_ANSWER_CHARACTERS + len("</answer>")]
    end = rest.find("</answer>") if openings[-1][0] == "<answer>" else _closing_brace(rest)
    return (rest[:end].strip() or None) if 0 <= end <= MAX_ANSWER_CHARACTERS else None


def normalise(answer: str, options: Sequence[str] = ()) -> str:
    """One spelling for equal answers: an option's capital letter, a reduced fraction, or lower-case text."""
    text = _clean(answer)
    choices = dict(zip(ascii_uppercase, map(_clean, options), strict=False))
    letter = _LETTER.fullmatch(text)
    if letter and (not choices or letter[1].upper() in choices):
        return letter[1].upper()
    for name, choice in choices.items():
        if text == choice:
            return name
    both = _LETTER_AND_TEXT.fullmatch(text)
    if both and choices.get(both[1].upper()) == _clean(both[2]):
        return both[1].upper()
    return text


def same_answer(answer: str | None, truth: str | None, options: Sequence[str] = ()) -> bool:
    return answer is not None and truth is not None and normalise(answer, options) == normalise(truth, options)


def grade(response: str, answer: str, options: Sequence[str] = ()) -> bool:
    """Whether a model's whole response gives the right answer."""
    return same_answer(extract_answer(response), answer, options)


def is_correct(trace: Trace) -> bool:
    return same_answer(trace.answer, trace.ground_truth, trace.options)


def _closing_brace(text: str) -> int:
    depth = 1
    for match in re.finditer(r"\\.|[{}]", text):
        depth += {"{": 1, "}": -1}.get(match[0], 0)
        if depth == 0:
            return match.start()
    return -1


@lru_cache(maxsize=4096)
def _clean(answer: str) -> str:
    text = _STYLED.sub(r"\1", unicodedata.normalize("NFC", answer)).replace("\N{MINUS SIGN}", "-")
    text = " ".join(text.casefold().split())
    text = text.rstrip(".").strip("$* ").rstrip(".") or text
    return _number(text) or text


def _number(text: str) -> str | None:
    if len(text) > 100:
        return None
    if _THOUSANDS.fullmatch(text):
        text = text.replace(",", "")
    text = re.sub(r" ?([/{}]) ?", r"\1", text)
    match = _RATIO.fullmatch(text) or _FRACTION.fullmatch(text)
    if not match or not (denominator := Fraction(match[3] or 1)):
        return None
    return str((-1 if match[1] else 1) * Fraction(match[2]) / denominator)
