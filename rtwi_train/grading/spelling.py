"""The many ways to spell a choice: `(b)`, `Blue`, `B. Blue`, `A and C`."""

import re
from collections.abc import Sequence
from functools import lru_cache

from rtwi_train.core.question import lettered
from rtwi_train.grading.markup import clean
from rtwi_train.grading.values import Quantity, parse, same

_LABEL = r"(?i:(?:the )?(?:correct |final )?(?:answer|option|choice)s?(?: is)?:? |选项?|答案[:是为]? ?)?"
_LETTER = re.compile(rf"{_LABEL}[(\[{{]?([a-zA-Z])[)\]}}]?")
_LETTER_AND_TEXT = re.compile(rf"{_LABEL}(?:[(\[]?([a-zA-Z])(?:[.:)\]]+ ?| - )|([A-Z])(?: |(?=\()))(.+)")
_DOUBT = re.compile(
    r"(?i:\b(?:or|not|maybe|possibly|perhaps|wrong|incorrect)\b)"  # a hedge or a denial
    r"|(?<![\w\\'°])[B-J](?![\w'])"  # a second letter
    r"|\bA(?:[.):\]]| ?\(|$)|(?<![\w'])(?<!\d )[a-j]$"  # one that cannot be an article or a unit
)


def normalise(answer: str, options: Sequence[str] = ()) -> str:
    """The capital letters that an answer chooses, as `B` or `A,C`, or else the answer in lower case."""
    chosen = choice(answer, tuple(options)) if options else ",".join(letters(answer))
    return chosen or clean(answer).casefold()


def is_letters(normalised: str) -> bool:
    """Whether `normalise` found letters."""
    return bool(re.fullmatch(r"[A-Z](?:,[A-Z])*", normalised))


@lru_cache(maxsize=65536)
def letters(answer: str) -> tuple[str, ...]:
    """The letters, in the order given, of an answer that is no more than those."""
    text = re.sub(r"^\\?[(\[{]([^()]*,[^()]*?)\\?[)\]}]$", r"\1", clean(answer))
    parts = [_LETTER.fullmatch(part) for part in re.split(r",? and | ?[,;&] ?|(?<=\b\w) |(?<=\)) ?(?=\()", text)]
    return tuple(part[1].upper() for part in parts if part) if all(parts) else ()


@lru_cache(maxsize=65536)
def choice(answer: str, options: tuple[str, ...] = ()) -> str | None:
    """The sorted letters that an answer chooses, as `A,C`; None if it is none of the options, or hedges.

    Without `options` they are taken to be in the question or the image, and only letters can choose.
    """
    text, chosen = clean(answer), letters(answer)
    offered = lettered(map(clean, options))
    if not chosen and re.fullmatch("(?=..)A?B?C?D?E?F?G?H?I?J?", text):  # "AC"
        chosen = tuple(text)
    valid = bool(chosen) and (not offered or offered.keys() >= set(chosen))
    if not (valid and len(chosen) == 1) and (letter := _option_with_value(text, offered)):
        return letter
    if valid:
        return ",".join(sorted(set(chosen)))
    if not (both := _LETTER_AND_TEXT.fullmatch(text)):
        return None
    letter, rest = (both[1] or both[2]).upper(), clean(re.sub(r"^\(([^(),]*)\)$", r"\1", both[3]))
    if offered:
        return letter if letter in offered and _describes(rest, offered.pop(letter), list(offered.values())) else None
    is_phrase = both[2] and rest == both[3]  # "A dog"
    is_algebra = re.match(r"\(?\w\)?(?: - \d|[*/+^]|\(\w\)$)", text)  # e - 1, F(x)
    return None if is_phrase or is_algebra or _DOUBT.search(rest.removeprefix(letter)) else letter


def _option_with_value(text: str, offered: dict[str, str]) -> str | None:
    if spelt_alike := [letter for letter, option in offered.items() if option == text]:
        return spelt_alike[0]
    equal = [letter for letter, option in offered.items() if same(text, option)]
    return equal[0] if len(equal) == 1 else None  # 5 is neither of "5 m" and "5 cm"


def _describes(text: str, option: str, others: list[str]) -> bool:
    """Whether the text after a letter is that option, or a paraphrase that brings in no other."""
    if same(text, option):
        return True
    if any(same(text, other) for other in others) or set(_DOUBT.findall(text)) - set(_DOUBT.findall(option)):
        return False
    if len(letters(option)) == 1 or option.startswith("<image"):  # the real option is a picture
        return True
    words, expected = _words(text), _words(option)
    added = words - expected
    contradicts = isinstance(parse(text), Quantity) and isinstance(parse(option), Quantity)
    contradicts |= any(word[0].isdigit() for word in added) and any(word[0].isdigit() for word in expected - words)
    return bool(words & expected) and not contradicts and not any(added & _words(other) for other in others)


def _words(text: str) -> set[str]:
    return set(re.findall(r"\d+(?:\.\d+)?|[^\W\d]+", text.casefold())) - {"the", "a", "an", "is", "of", "it"}
