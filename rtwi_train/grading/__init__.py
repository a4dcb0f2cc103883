"""Grading answers by rule, as docs/grading.md describes. `judge` grades the free text that rules cannot."""

import re
from collections.abc import Sequence
from functools import lru_cache

from rtwi_train.core.question import Question
from rtwi_train.core.trace import RIGHT_FROM, Trace
from rtwi_train.grading.extraction import extract_answer, stated_answer
from rtwi_train.grading.markup import clean
from rtwi_train.grading.spelling import choice, letters
from rtwi_train.grading.spelling import normalise as normalise
from rtwi_train.grading.values import same

_DIGITS = re.compile("[0-9]+")
_ASKS_TO_CHOOSE = re.compile(r"(?i:select|choose|choice|option|which (?:two|three|of))|\bA(?:-| to )[C-J]\b")
_ASKS_FOR_ORDER = re.compile(r"(?i)\b(?:(?<!in )order|in order(?! to)|(?:re)?arrange|rank|sort|path|route|\w+est to)\b")
_CLAUSE = re.compile(r"\w (?:is|are|was|were|has|have)\b|^(?:It|He|She|They|There)[ ']|\w[是在有了]\w\w")
_FEW_WORDS = re.compile(r"(?:[A-Za-z0-9.,-]+ ){0,2}[A-Za-z0-9.,$-]*[A-Za-z0-9%]")
_UNSPACED_SCRIPT = re.compile("[\u0e00-\u0e7f\u3040-\u9fff]")  # Thai, Japanese and Chinese


def grade(response: str, answer: str, options: Sequence[str] = (), question: str = "") -> bool:
    """Whether a model's whole response gives the right answer. See `same_answer` for `question`."""
    return same_answer(extract_answer(response), str(answer), options, question)


def is_correct(trace: Trace) -> bool | None:
    """Whether a trace's boxed answer is right. None if there is no ground truth, or the judge failed."""
    if trace.ground_truth is None or trace.verdict == "failed":
        return None
    if trace.credit is not None:
        return trace.credit >= RIGHT_FROM
    if trace.verdict:
        return trace.verdict == "right"
    return is_accepted(trace.answer, trace.asked)


def credit_of(trace: Trace) -> float | None:
    """A grader's credit from 0 to 1, or else `is_correct`."""
    return is_correct(trace) if trace.credit is None else trace.credit


def credit_ignoring_format(trace: Trace) -> float | None:
    """As `credit_of`, but a finished trace with no box is graded on what its last turn plainly states."""
    if trace.answer is not None or trace.ground_truth is None or not trace.finished or not trace.turns:
        return credit_of(trace)
    if trace.grader:
        return trace.unmarked_credit
    return is_accepted(stated_answer(trace.turns[-1].text), trace.asked)


def is_accepted(answer: str | None, question: Question) -> bool:
    """Whether an extracted answer is any of the question's, by rule."""
    return any(same_answer(answer, truth, question.options, question.question) for truth in question.answers)


def same_answer(answer: str | None, truth: str, options: Sequence[str] = (), question: str = "") -> bool:
    """Whether an extracted answer is the true one. `question` shows a multiple choice whose options are not listed."""
    if answer is None:
        return False
    if options and (wanted := choice(truth, tuple(options))):
        return choice(answer, tuple(options)) == wanted
    if _DIGITS.fullmatch(answer) and _DIGITS.fullmatch(truth):  # the commonest case, which needs no parsing
        return answer == truth
    given, expected = letters(answer), letters(truth)
    if len(expected) == 1 or (expected and _is_multiple_choice(question)):
        return len(given) in (0, len(expected)) and choice(answer) == choice(truth)
    if labelled := re.fullmatch(r"\(([A-Z])\) ?([^(]+)", clean(truth)):  # "(B) Blue"
        options = [""] * (ord(labelled[1]) - ord("A")) + [labelled[2]]
        return choice(answer, tuple(options)) == labelled[1]
    if expected and (given or clean(answer).isupper()):
        return (given or tuple(clean(answer))) == expected  # in this order; "AC" is "A, C"
    return same(clean(answer), clean(truth))


def as_candidate(trace: Trace) -> str | None:
    """What a trace votes for: the letters that it chooses, or else its answer. None if that is none of the options."""
    if not (answer := trace.answer) or trace.options:
        return choice(answer, tuple(trace.options)) if answer else None
    chosen = choice(answer) if _is_multiple_choice(trace.question) else None
    # "J. Smith" chooses J only where the question has an option J.
    return chosen if chosen and (letters(answer) or re.search(rf"\b{chosen}[.)]", trace.question)) else answer


@lru_cache(maxsize=65536)
def same_candidate(one: str, other: str) -> bool:
    """Whether either would be right if the other were the truth."""
    return same_answer(one, other) or same_answer(other, one)


def needs_judge(question: Question) -> bool:
    """Whether the gold answer is free text, which rules cannot grade. Names, lists and formulas are not."""
    if question.free_text is not None or question.options:
        return bool(question.free_text)
    if _FEW_WORDS.fullmatch(question.answer):  # the commonest case, which needs no cleaning
        return bool(_CLAUSE.search(question.answer))
    for phrase in re.split(", | and ", text := clean(question.answer)):
        # Words of two letters or more that are no part of a formula or a code.
        words = re.findall(r"(?<!\S)[^\W\d_][^\s\d\\^=+*/_(]+(?!\S)", phrase)
        is_name = sum(word[0].isupper() for word in words) > len(words) / 2 or phrase[:1].isdigit()
        if len(words) > (7 if is_name else 2 if question.answer.endswith(".") else 3):
            return True
    return bool(_CLAUSE.search(text)) or len(_UNSPACED_SCRIPT.findall(text)) > 7


def rules_can_grade(answer: str, truth: str, options: Sequence[str] = ()) -> bool:
    """Whether `same_answer` has the last word on this answer, so that a judge need not be asked."""
    whole_numbers = _DIGITS.fullmatch(clean(answer)) and _DIGITS.fullmatch(clean(truth))
    return bool(options or whole_numbers or (letters(answer) and letters(truth))) or same_answer(answer, truth)


@lru_cache(maxsize=4096)
def _is_multiple_choice(question: str) -> bool:
    return bool(_ASKS_TO_CHOOSE.search(question)) and not _ASKS_FOR_ORDER.search(question)
