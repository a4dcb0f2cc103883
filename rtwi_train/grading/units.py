"""Telling a unit from other words after a number, and converting between units with pint."""

import re
from contextlib import suppress
from fractions import Fraction
from functools import cache, lru_cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pint import UnitRegistry

CURRENCY = r"US\$|[$€£¥₹]|RM|Rs\.?|Rp|USD|EUR|GBP|INR|CNY|RMB|JPY"
_SYNONYMS = {
    r"US\$|(?:US )?[Dd]ollars?|USD": "$",
    r"[Ee]uros?|EUR": "€",
    r"GBP": "£",
    r"Rs\.?|INR|[Rr]upees?": "₹",
    r"[Pp]er ?cent": "%",
    r"(?:° ?|degrees? )?(?:Celsius|celsius)|(?:° ?|degrees? )C": "°C",
    r"(?:° ?|degrees? )?(?:Fahrenheit|fahrenheit)|(?:° ?|degrees? )F": "°F",
    r"deg|degrees?": "°",
    r"years? old": "years",
}
# Pint reads almost any two letters as a prefix and a unit, even the ab of 2ab. So short symbols are listed here.
_SYMBOL = rf"[kMGcdmμn]?(?:[mgsLlNJWVACFΩ]|Hz|Pa|eV)|[KkMGT]B|[hK%°]|°[CF]|in|ft|yd|mi|lb|oz|hr|yr|dB|{CURRENCY}"
_NOUN = r"[a-z]{2,}s|people|person|children|(?:wo)?men|sheep|fish|per|sq|square|cubic|percentage|[个人只元米年度岁次]"
# These look like a plural or a unit.
_CHANGES_THE_NUMBER = re.compile(
    r"(?:hundred|thousand|[mb]illion|trillion|lakh|crore|dozen|mil|pair|third|quarter|radical|fif|eigh|nin|twelf"
    r"|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|\w+teen|\w+tie)(?:ths?|e?s)?"
    r"|halves|plus|minus|less|perhaps|yes|was|versus|cos|\w+wards"
)
_INCOMPLETE = re.compile(r"times .*|(?:.* )?(?:per|sq|square|cubic)|[a-z](?: [a-z])+")  # the last is algebra: m g h


def read_unit(text: str) -> str | None:
    """One spelling of a unit (`km/h`) or of a thing counted (`people`). None for other words, such as `million`."""
    text = next((name for pattern, name in _SYNONYMS.items() if re.fullmatch(pattern, text)), text)
    words = re.split(r"[ /*]", re.sub(r"\^(?:[1-4]|\{-[1-4]\})(?!\d)", "", text))
    if (
        len(words) > 4
        or _INCOMPLETE.fullmatch(text)
        or any(_CHANGES_THE_NUMBER.fullmatch(word.lower()) for word in words)
    ):
        return None
    return text if all(map(_is_unit_word, words)) else None


def _is_unit_word(word: str) -> bool:
    if re.fullmatch(_SYMBOL, word) or re.fullmatch(_NOUN, word.lower()):
        return True
    measure = len(word) > 2 and word.isalpha() and in_base_units(Fraction(1), word)
    return bool(measure and measure[1])  # pint also knows bare constants, such as "tau"


@lru_cache(maxsize=4096)
def in_base_units(number: Fraction, unit: str) -> tuple[Fraction, str] | None:
    """The same exact quantity in pint's base units; None if pint does not know the unit."""
    registry = _registry()
    with suppress(Exception):  # pint's parser raises errors of many kinds
        quantity = registry.Quantity(number, re.sub("[{}]", "", unit)).to_root_units()
        return quantity.magnitude, repr(sorted(quantity.unit_items())) if quantity.unit_items() else ""
    return None


@cache
def _registry() -> "UnitRegistry":
    from pint import UnitRegistry

    return UnitRegistry(non_int_type=Fraction)
