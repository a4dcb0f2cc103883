"""An answer as a typed value, and when two values are the same."""

import re
from fractions import Fraction
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from rtwi_train.grading.markup import same_text
from rtwi_train.grading.symbolic import evaluate, is_formula
from rtwi_train.grading.units import CURRENCY, in_base_units, read_unit

MAX_CHARACTERS = 300  # a longer answer is text

_SMALL = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen"
_NUMBER_WORDS = {word: number for number, word in enumerate(f"{_SMALL} seventeen eighteen nineteen".split())} | {
    f"{tens} {word}".strip(): 10 * digit + number
    for digit, tens in enumerate(["twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"], 2)
    for number, word in enumerate(["", *_SMALL.split()[1:10]])
}
_SCALES = {"thousand": 3, "k": 3, "K": 3, "million": 6, "M": 6, "billion": 9, "bn": 9, "B": 9, "trillion": 12}
_DECIMAL = r"(?:[1-9]\d{0,2}(?:,\d{3})+|[1-9]\d*|0)(?:\.\d*)?|\.\d+"  # 007 is a code
_NUMBER = re.compile(
    rf"(?P<sign>[+-]?)(?:(?P<whole>\d+) (?=\d+/\d+$))?(?P<top>{_DECIMAL})(?:/(?P<bottom>{_DECIMAL}))?"  # -1 1/2
    r"(?:(?:[eE]|(?:\*| ?x ?)10\^\{?)(?P<power>[+-]?\d{1,3})\}?)?"  # e-19, or *10^{-19}
    r"(?:(?! K) ?(?P<scale>[kKMB]|bn|(?i:thousand|[mb]illion|trillion)))?"  # 40K, but 40 K is a temperature
)
# What may stand before an equals sign without being a value: x, Area, \angle ABC, S_{1}, f(x).
_NAME = re.compile(r"(?:\\angle ?|\\triangle ?|∠)?\\?[^\W\d](?:[^\W\d]| (?=\w\w))*(?:_\w|_\{[^{}]*\}|\([a-z]\))?")


class Quantity(NamedTuple):
    amount: Fraction | str  # a number, or a formula in LaTeX
    unit: str = ""


class Statement(NamedTuple):
    """`x = 3 * 2 = 6`: perhaps a name, then ways to write one value."""

    name: str
    sides: tuple[str, ...]


class Items(NamedTuple):
    kind: str  # its two brackets, "or" for alternatives, or "" for a bare list
    items: tuple[str, ...]


@lru_cache(maxsize=65536)
def parse(text: str) -> Quantity | Statement | Items | None:
    """The value of a cleaned answer; None if it is plain text."""
    if len(text) > MAX_CHARACTERS:
        return None
    if len(alternatives := re.split(r",? or ", text)) > 1:
        return Items("or", tuple(alternatives))
    if quantity := _quantity(text):
        return quantity
    if items := _items(text):
        return items
    if len(sides := re.split(r"(?<![<>!])[=≈]", text)) > 1 and all(sides):
        # "Red = Blue" and "A = B" name no value.
        named = _NAME.fullmatch(sides[0]) and _number(sides[0]) is None and re.search(r"[\d\\]|^[a-z]{1,2}$", sides[1])
        return Statement(sides.pop(0) if named else "", tuple(sides))
    return None


@lru_cache(maxsize=65536)
def same(first: str, second: str) -> bool:
    """Whether two cleaned answers have the same value. A unit or a name may be left out of either."""
    if first == second:
        return True
    match parse(first), parse(second):
        case Quantity() as one, Quantity() as other:
            return _same_quantity(one, other)
        case Items() as one, Items() as other:
            return _same_items(one, other)
        case Items("or", alternatives), _:
            return all(same(alternative, second) for alternative in alternatives)
        case Statement(name, sides), Statement(other_name) if name != other_name or not _holds(first, sides):
            return is_formula(first) and is_formula(second) and _same_amount(first, second)  # two equations
        case Statement(_, sides), _:
            return _holds(first, sides) and any(same(side, second) for side in sides)
        case Quantity(str(formula), ""), None if re.fullmatch(r"-?\d*[a-zA-Z]", second):  # 2x may also be a code
            return _same_amount(formula, second)
        case (None, Quantity()) | (_, Statement()) | (_, Items("or")):
            return same(second, first)
    return same_text(first, second)


def _quantity(text: str) -> Quantity | None:
    text = re.sub(r"^(?:≈|(?i:about|approximately|approx\.) )", "", text)
    currency = ""
    if money := re.fullmatch(rf"(-?)({CURRENCY}) ?(.+)", text):
        text, currency = money[1] + money[3], read_unit(money[2]) or ""
    # A unit starts at a space or a sign, or is two letters or more: the s of 1990s and the x of 5x are no units.
    for gap in re.finditer(r" |(?<=[\d})])(?=[^\W\d]{2}|[^ -~]|%)|$", text):
        amount, rest = text[: gap.start()], text[gap.end() :]
        number = _number(amount)
        # After a formula a letter is more likely a variable, as the h of 2 \pi r h is.
        variables = re.search("[a-zA-Z]", re.sub(r"\\(?:frac|sqrt|pi)", "", amount))
        is_product = rest and (variables or re.fullmatch("(?!m)[a-zA-Z]", rest))
        if number is None and (not is_formula(amount) or "=" in amount or is_product):
            continue
        if (unit := read_unit(rest) if rest else currency) is not None and currency in ("", unit):
            return Quantity(amount if number is None else number, unit)
    return None


def _number(text: str) -> Fraction | None:
    if (words := text.lower().replace("y-", "y ")) in _NUMBER_WORDS:
        return Fraction(_NUMBER_WORDS[words])
    fraction = re.sub(r"^(-?\d*) ?\\frac\{(-?[\d.]+)\}\{([\d.]+)\}$", r"\1 \2/\3", text)
    if not (match := _NUMBER.fullmatch(re.sub(r"^(-?) ", r"\1", fraction))):
        return None
    top, bottom = (Fraction(part.replace(",", "")) for part in (match["top"], match["bottom"] or "1"))
    scale = match["scale"] or ""
    power = int(match["power"] or 0) + _SCALES.get(scale if len(scale) < 2 else scale.lower(), 0)
    size = (int(match["whole"] or 0) + top / bottom) * Fraction(10) ** power if bottom else None
    return -size if size and match["sign"] == "-" else size


def _items(text: str) -> Items | None:
    wrapped = re.fullmatch(r"\\?([(\[{])(.*?)\\?([)\]}])", text)
    kind, inner = (wrapped[1] + wrapped[3], wrapped[2]) if wrapped else ("", text)
    # Where items are set apart by a comma and a space, a comma before three digits is part of a number.
    comma = r",(?!\d{3}(?!\d))" if ", " in inner or not wrapped else ","
    items, depth, start = [], 0, 0
    for mark in re.finditer(rf"([(\[{{])|([)\]}}])|,? and | & |;|{comma}", inner):
        if (depth := depth + bool(mark[1]) - bool(mark[2])) < 0:
            return None if not wrapped else _items(f"{text} ")  # the first bracket closes early: (1, 2), (3, 4)
        if depth == 0 and not mark[2]:
            items.append(inner[start : mark.start()])
            start = mark.end()
    items = [item.strip(" '\"") for item in [*items, inner[start:]]]
    if all(re.match("[a-z]=", item) for item in items):
        items.sort(key=lambda item: item[0])  # y=2, x=1 is the point (1, 2)
    return Items(kind, tuple(items)) if len(items) > 1 else None


def _same_quantity(one: Quantity, other: Quantity) -> bool:
    units = [unit.lower().removesuffix("s") if len(unit) > 3 else unit for unit in (one.unit, other.unit)]
    if not all(units) or units[0] == units[1]:
        return _same_amount(one.amount, other.amount)
    if isinstance(one.amount, str) or isinstance(other.amount, str):
        return _same_amount(one.amount, other.amount) and same(f"1 {one.unit}", f"1 {other.unit}")
    converted = in_base_units(one.amount, one.unit)
    return converted is not None and converted == in_base_units(other.amount, other.unit)


def _same_amount(one: Fraction | str, other: Fraction | str) -> bool:
    if one == other or (isinstance(one, Fraction) and isinstance(other, Fraction)):
        return one == other
    return evaluate(str(one)) is not None and evaluate(str(one)) == evaluate(str(other))


def _same_items(one: Items, other: Items) -> bool:
    kinds = {one.kind, other.kind}
    if len(one.items) != len(other.items) or (len(kinds) > 1 and kinds not in ({"", "()"}, {"", "[]"}, {"", "{}"})):
        return False
    if kinds & {"or", "{}"}:  # in any order
        matches = [[same(item, candidate) for candidate in other.items] for item in one.items]
        return all(map(any, matches)) and all(map(any, zip(*matches, strict=True)))
    return all(map(same, one.items, other.items))


def _holds(statement: str, sides: tuple[str, ...]) -> bool:
    """Whether each side equals the next, or after `≈` rounds to it."""
    return all(same(a, b) or (f"≈{b}" in statement and _rounds_to(a, b)) for a, b in pairwise(sides))


def _rounds_to(exact: str, rounded: str) -> bool:
    value, decimal = parse(exact), re.match(r"-?\d+\.(\d+)", rounded)
    if not (isinstance(value, Quantity) and decimal and (digits := evaluate(str(value.amount)))):
        return False
    return f"{float(digits.split()[0]):.{len(decimal[1])}f}" == decimal[0]
