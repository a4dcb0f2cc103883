"""One spelling for answers that are plainly the same. Votes are counted on it."""

import re
import unicodedata
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache
from string import ascii_uppercase

_STYLED = re.compile(r"\\(?:text|textbf|textrm|mathrm|mathbf|boxed)\s*\{([^{}]*)\}")
_DECORATION = re.compile(r"\\(?:displaystyle|left|right)(?![a-z])|\\[,;:! ]|~|\^\s*\{\s*\\circ\s*\}|\^\s*\\circ|°")
_LETTER = re.compile(r"(?:(?:option|choice) )?\(?([a-z])\)?")
_LETTER_AND_TEXT = re.compile(r"\(?([a-z])(?:[.:] |\) ?)(.+)")
_ANOTHER_OPTION = re.compile(r"(?:^|[\s,;/])\(?[a-z][.):](?:\s|$)|\([a-z]\)|(?:^|\s)(?:or|and) [a-z]$")
_LIST_SEPARATOR = re.compile(r", ?and |[,;&] ?| and | & | ")
_DECIMAL = r"[+-]?(?:\d+\.?\d*|\.\d+)"
_RATIO = re.compile(rf"(-?)({_DECIMAL})(?:/({_DECIMAL}))?")
_FRACTION = re.compile(rf"(-?)\\frac\{{({_DECIMAL})\}}\{{({_DECIMAL})\}}")
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?")


def normalise(answer: str, options: Sequence[str] = ()) -> str:
    """An option's capital letter, several as `A,C`, a reduced fraction, or else lower-case text."""
    text = clean(answer)
    choices = dict(zip(ascii_uppercase, map(clean, options), strict=False))
    letters = _letters(text)
    if len(letters) == 1 and (not choices or letters[0] in choices):
        return letters[0]
    for name, choice in choices.items():
        if text == choice:
            return name
    if letters and (not choices or choices.keys() >= set(letters)):
        return ",".join(letters)
    if both := _LETTER_AND_TEXT.fullmatch(text):
        # Where the options are only in the question or the image, the text after the letter cannot be checked.
        unchallenged = not choices and not _ANOTHER_OPTION.search(both[2])
        if unchallenged or choices.get(both[1].upper()) == clean(both[2]):
            return both[1].upper()
    return text


def is_letters(normalised: str) -> bool:
    return bool(re.fullmatch(r"[A-Z](?:,[A-Z])*", normalised))


def is_number(normalised: str) -> bool:
    return bool(re.fullmatch(r"-?\d+(?:/\d+)?", normalised))


@lru_cache(maxsize=4096)
def clean(answer: str) -> str:
    text = unicodedata.normalize("NFC", answer).replace("\N{MINUS SIGN}", "-")
    text = _DECORATION.sub(" ", _STYLED.sub(r"\1", re.sub(r"\\[dt]frac", r"\\frac", text)))
    text = " ".join(text.casefold().split())
    text = text.rstrip(".").strip("$* ").rstrip(".") or text
    text = re.sub(r"\^\{(\w)\}", r"^\1", re.sub(r" ?([/{}=+^]) ?", r"\1", re.sub(r"(?<=\d) ?: ?(?=\d)", ":", text)))
    return _number(text) or text


def _letters(text: str) -> list[str]:
    parts = [_LETTER.fullmatch(part) for part in ([text] if _LETTER.fullmatch(text) else _LIST_SEPARATOR.split(text))]
    return sorted({part[1].upper() for part in parts if part}) if all(parts) else []


def _number(text: str) -> str | None:
    if len(text) > 100:
        return None
    if _THOUSANDS.fullmatch(text):
        text = text.replace(",", "")
    match = _RATIO.fullmatch(text) or _FRACTION.fullmatch(text)
    if not match or not (denominator := Fraction(match[3] or 1)):
        return None
    return str((-1 if match[1] else 1) * Fraction(match[2]) / denominator)
