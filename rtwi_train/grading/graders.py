"""A grader replaces the rules and the judge, and may give partial credit."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from numbers import Real

from rtwi_train.core.errors import InputError
from rtwi_train.core.plugins import Function, function_name, load_function
from rtwi_train.core.question import Question
from rtwi_train.core.settings import saved_grader
from rtwi_train.core.trace import RIGHT_FROM, Trace
from rtwi_train.grading import stated_answer
from rtwi_train.grading.published import GRADERS

RULES = "rules"
GRADER_HELP = f"{RULES}, {', '.join(GRADERS)} or module:function. Default: as saved with the adapter, else {RULES}."


@dataclass(frozen=True)
class Grader:
    name: str  # that of a built-in one, or module:function
    function: Callable[[str, Question], float]

    def credit(self, answer: str | None, question: Question) -> float:
        """From 0 to 1. A missing answer gets 0."""
        try:
            credit = 0.0 if answer is None else self.function(answer, question)
        except Exception as error:
            kind = InputError if self.name in GRADERS else RuntimeError  # a user's own code needs its traceback
            raise kind(f"grader {self.name} failed on question {question.id!r}: {error}") from error
        if not (isinstance(credit, Real) and 0 <= float(credit) <= 1):
            raise InputError(f"grader {self.name} must return 0 to 1, not {credit!r:.60} (question {question.id!r})")
        return float(credit)

    def accepts(self, answer: str | None, question: Question) -> bool:
        return self.credit(answer, question) >= RIGHT_FROM

    def check(self, questions: Sequence[Question]) -> None:
        """Try it on the true answers. A user's own may be slow, so it gets only the first."""
        for question in questions if self.name in GRADERS else questions[:1]:
            self.credit(question.answer, question)

    def grade(self, traces: Iterable[Trace]) -> None:
        """The credit is kept in each trace, so that votes and reports need not run the grader."""
        for trace in traces:
            scoring = trace.scoring
            scoring.grader, scoring.credit = self.name, self.credit(trace.answer, trace.asked)
            if trace.answer is None and trace.finished:
                scoring.unmarked_credit = self.credit(stated_answer(trace.turns[-1].text), trace.asked)


def grader_for(given: str | Function | None, models: Iterable[str | None], judge_url: str | None) -> Grader | None:
    """The one that is given, or else the one that these adapters or models were trained with. None means the rules."""
    if given is None:
        saved = {name: model for model in models if (name := saved_grader(model))}
        if len(saved) > 1 or saved.keys() - GRADERS.keys():  # a saved name is never imported
            trained = "; ".join(f"{model} was trained with the grader {name}" for name, model in saved.items())
            raise InputError(f"{trained}. Say which to use with --grader: that name, {RULES} or another")
        given = next(iter(saved), RULES)
    if given == RULES:
        return None
    if judge_url not in (None, "", "none"):
        raise InputError(f"a grader replaces the judge. Leave out the judge's address, or give --grader {RULES}")
    if isinstance(given, str) and given in GRADERS:
        return Grader(given, GRADERS[given])
    if isinstance(given, str) and not {":", "."} & set(given):
        raise InputError(f"grader must be {RULES}, {', '.join(GRADERS)} or module:function, not {given!r}")
    function = load_function(given)
    return Grader(given if isinstance(given, str) else f"{function.__module__}:{function_name(function)}", function)
