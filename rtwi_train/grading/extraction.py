"""Finding the answer in a response."""

import re

MAX_ANSWER_CHARACTERS = 1000
MAX_LISTED_ANSWERS = 26

_OPENING = re.compile(r"\\boxed\s*\{|<answer>")
_MARKUP = re.compile(r"\\(?:text|quad|qquad)|[\s$*(){}\[\]\\]")
_JOINER = re.compile(r"[,;.]?(or(?:maybe|possibly|perhaps)?|/|and/or)|[,;]?(?:and|&)?", re.IGNORECASE)
_UNBOXED_ALTERNATIVE = re.compile(r"[\s$,.]*[Oo]r (?:maybe |possibly |perhaps )?\(?([A-Z])\)?[\s.]*\Z")


def extract_answer(response: str) -> str | None:
    r"""The content of the last `\boxed{}` or `<answer>` tags; None if it is missing, open, empty or too long.

    Boxes that are listed together, as in `\boxed{A} or \boxed{B}`, are one answer, so that a hedge stays a hedge.
    """
    answer, start = None, 0
    for opening in reversed(list(_OPENING.finditer(response))[-MAX_LISTED_ANSWERS:]):
        content, end = _read(response, opening)
        if content is None:
            break
        if answer is None:
            other = _UNBOXED_ALTERNATIVE.match(response, end)
            answer = f"{content} or {other[1]}" if other and other[1] != content else content
        elif not end <= start <= end + 40 or not (joiner := _JOINER.fullmatch(_MARKUP.sub("", response[end:start]))):
            break
        elif content != answer:
            answer = content + (" or " if joiner[1] else ", ") + answer
        start = opening.start()
    return answer


def stated_answer(response: str) -> str | None:
    """What a response with no box gives as its answer: the text after its last "answer is", or else all of it."""
    text = re.split(r"(?i)\banswer(?: is:?|:)", response.rpartition("</think>")[2])[-1].strip()
    return text if 0 < len(text) <= MAX_ANSWER_CHARACTERS else None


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
