"""One spelling for answers that are plainly the same. Votes are counted on it."""

import re
import unicodedata
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache

from rtwi_train.core.question import lettered

_STYLED = re.compile(r"\\(?:text|textbf|textrm|mathrm|mathbf|boxed)\s*\{([^{}]*)\}")
_DECORATION = re.compile(r"\\(?:displaystyle|left|right)(?![a-z])|\\[,;:! ]|~|\^\s*\{\s*\\circ\s*\}|\^\s*\\circ|°")
_LETTER = re.compile(r"(?:(?:option|choice) )?\(?([a-z])\)?")
_LETTER_AND_TEXT = re.compile(r"\(?([a-z])(?:[.:)] ?| - )(.+)")
_ALTERNATIVE = re.compile(r"\bor\b|(?<![\w\\^'])(?<!\d )[b-h](?![\w'])|\(a\)|\ba[.):]|(?:[,;/]|\band) ?a$")
_LIST_SEPARATOR = re.compile(r", ?and |[,;&] ?| and | & | ")
_DECIMAL = r"[+-]?(?:\d+\.?\d*|\.\d+)"
_RATIO = re.compile(rf"(-?)({_DECIMAL})(?:/({_DECIMAL}))?")
_FRACTION = re.compile(rf"(-?)\\frac\{{({_DECIMAL})\}}\{{({_DECIMAL})\}}")
_UNIT = re.compile(
    r"(?<=[\d}]) ?(?:\\?%|(?:square |cubic )?(?:[mcdk]?m|[mk]?g|ml|s|min|h|in|ft|inch|inches|feet|foot|yards?|miles?"
    r"|(?:milli|centi|kilo)?(?:met(?:er|re)|lit(?:er|re)|gram)s?|(?:degree|second|minute|hour|unit)s?)(?:\^[23])?)$"
)
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?")


def normalise(answer: str, options: Sequence[str] = ()) -> str:
    """An option's capital letter, several as `A,C`, a reduced fraction, or else lower-case text."""
    text = clean(answer)
    choices = lettered(map(clean, options))
    letters = _letters(text)
    if len(letters) == 1 and (not choices or letters[0] in choices):
        return letters[0]
    for name, choice in choices.items():
        if text == choice:
            return name
    if letters and (not choices or choices.keys() >= set(letters)):
        return ",".join(letters)
    # Without options, "J. Smith" is a name. "(J) Smith" is a choice either way.
    letter = leading_letter(answer, options) if choices or text.startswith("(") else None
    return letter or text


def leading_letter(answer: str, options: Sequence[str] = ()) -> str | None:
    """The B of `B. some text`, unless the text is another option or offers one."""
    if not (both := _LETTER_AND_TEXT.fullmatch(clean(answer))):
        return None
    letter, text = both[1].upper(), clean(both[2])
    choices = lettered(map(clean, options))
    if choices.get(letter) == text:
        return letter
    doubtful = (choices and letter not in choices) or text in choices.values() or _ALTERNATIVE.search(text)
    return None if doubtful else letter


def is_letters(normalised: str) -> bool:
    return bool(re.fullmatch(r"[A-Z](?:,[A-Z])*", normalised))


def as_quantity(text: str) -> tuple[str, str] | None:
    """The number and the unit, if any, of a cleaned text that is no more than those."""
    match = _UNIT.search(text)
    number = _number(text[: match.start()].strip() if match else text)
    return (number, match[0].strip() if match else "") if number else None


@lru_cache(maxsize=4096)
def clean(answer: str) -> str:
    text = unicodedata.normalize("NFC", answer).replace("\N{MINUS SIGN}", "-")
    for _ in range(3):  # styles may be nested
        text = _STYLED.sub(r"\1", text)
    text = _DECORATION.sub(" ", re.sub(r"\\[dt]frac", r"\\frac", text))
    text = " ".join(text.casefold().split())
    text = text.rstrip(".").strip("$* ").rstrip(".") or text
    text = re.sub(r"\^\{(\w)\}", r"^\1", re.sub(r" ?([/{}=+^]) ?", r"\1", re.sub(r"(?<=\d) ?: ?(?=\d)", ":", text)))
    return _number(text) or text


def _letters(text: str) -> list[str]:
    parts = [_LETTER.fullmatch(part) for part in ([text] if _LETTER.fullmatch(text) else _LIST_SEPARATOR.split(text))]
    return sorted({part[1].upper() for part in parts if part}) if all(parts) else []


def _number(text: str) -> str | None:
    if len(text) > 100 or re.match(r"0\d", text):  # 007 is a code
        return None
    if _THOUSANDS.fullmatch(text):
        text = text.replace(",", "")
    match = _RATIO.fullmatch(text) or _FRACTION.fullmatch(text)
    if not match or not (denominator := Fraction(match[3] or 1)):
        return None
    return str((-1 if match[1] else 1) * Fraction(match[2]) / denominator)
