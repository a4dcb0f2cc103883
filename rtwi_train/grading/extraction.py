"""Finding the answer in a response. Alternatives that stand beside it are kept, so that a hedge stays a hedge."""

import re

MAX_ANSWER_CHARACTERS = 1000
MAX_LISTED_ANSWERS = 26
NEARBY = 80  # characters on each side of a box in which an alternative is looked for

_OPENING = re.compile(r"\\boxed\s*\{|<answer>")
_MARKUP = re.compile(r"\\(?:text|quad|qquad|[()\[\] ,;])|[$*]")
_OR = r"(?:(?i:\b(?:or|maybe|possibly|perhaps|alternatively|(?:could|might|may)(?: also)? be)\b)|或者?是?)"
_VALUE = r"[(\[]?(?:[B-J]\b|A\b(?! [a-z])|-?\d|\\frac|\\sqrt)"
_LIST_GAP = re.compile(r"(?:\([^()]*\)|[\s{},;&、和]|and)*")  # between two boxes
_HEDGE_GAP = re.compile(rf"[\s{{}}]*/[\s{{}}]*|[^.\n]*[.\s]*[^.\n]{{0,12}}{_OR}[^.\n]{{0,25}}\s*")
_ALTERNATIVE_AFTER = re.compile(
    rf"(?:[\s{{}},.;(]*{_OR}"  # straight after the box, anything that follows "or" is an alternative
    rf"|(?:[^.\n]{{0,30}}?{_OR}| ?(?:/|,|and))"  # further on, or in a list,
    rf"(?=[\s,}}]*{_VALUE}\S*(?: \w+)?\s*(?:[.)]|$)))"  # only a letter or a number that ends the sentence is
    rf"(?:[\s,}}]|{_OR})*(\w[^\n<]*?|[(\[\\-][^\n<]+?)(?:\.(?!\d)|\n|<|$)"
)
_ALTERNATIVE_BEFORE = re.compile(
    rf"(?<!\S)(?:({_VALUE}\S*?)(?: \(\w+\))?,?|([^\s,.]+))"  # "4, or", "A (red) or", "red or"
    rf"\s*(?:\bor\b|或者?)\s*{_OR}?\s*$"
)
_STATED = re.compile(r"(?i)\b(?:answer|correct (?:option|choice))\**(?: is\b|\s*:)[\s:*]*|答案[是为:\uff1a]+")


def extract_answer(response: str) -> str | None:
    r"""The content of the last `\boxed{}` or `<answer>` tags; None if it is missing, open, empty or too long.

    Boxes that are listed together, and an unboxed alternative as in `\boxed{4} or 5`, are part of the answer.
    """
    answer, start = None, 0
    for opening in reversed(list(_OPENING.finditer(response))[-MAX_LISTED_ANSWERS:]):
        content, end = _read(response, opening)
        if content is None:
            break
        if answer is None:
            answer = _with_alternative(content, response[end : end + NEARBY])
        elif end <= start <= end + NEARBY and (joiner := _joiner(_MARKUP.sub("", response[end:start]))):
            answer = answer if content == answer else content + joiner + answer
        else:
            break
        start = opening.start()
    before = _ALTERNATIVE_BEFORE.search(_MARKUP.sub("", response[max(start - NEARBY, 0) : start]))
    other = before and (before[1] or before[2])
    return f"{other} or {answer}" if answer and other and not re.search("boxed|answer>", other) else answer


def stated_answer(response: str) -> str | None:
    """What a response with no box gives as its answer: what follows "the answer is", or else its last paragraph."""
    *before, text = _STATED.split(response.rpartition("</think>")[2].strip())
    if not before:
        text = text.rpartition("\n\n")[2]
    elif end := re.search(r"\n|,? (?:because|since)\b|\. (?=[A-Z]\w*,? \w+ \w)", text):
        text = _with_alternative(text[: end.start()], text[end.start() : end.start() + NEARBY])
    return text.replace("**", "").strip() or None if len(text) <= MAX_ANSWER_CHARACTERS else None


def _with_alternative(answer: str, following: str) -> str:
    other = _ALTERNATIVE_AFTER.match(_MARKUP.sub("", following))
    return f"{answer} or {other[1]}" if other else answer


def _joiner(gap: str) -> str | None:
    return " or " if _HEDGE_GAP.fullmatch(gap) else ", " if _LIST_GAP.fullmatch(gap) else None


def _read(response: str, opening: re.Match[str]) -> tuple[str | None, int]:
    closer = "</answer>" if opening[0] == "<answer>" else "}"
    rest = response[opening.end() : opening.end() + MAX_ANSWER_CHARACTERS + len(closer)]
    end = _closing_brace(rest) if closer == "}" else rest.find(closer)
    return (rest[:end].strip() or None) if end >= 0 else None, opening.end() + end + len(closer)


def _closing_brace(text: str) -> int:
    depth = 1
    for match in re.finditer(r"\\.|[{}]", text):
        depth += {"{": 1, "}": -1}.get(match[0], 0)
        if depth == 0:
            return match.start()
    return -1
