"""Hiding known answers, to measure what can be learnt without them."""

from dataclasses import replace

from rtwi_train.core.question import Question


def withhold_answers(questions: list[Question], labelled: float = 0.0) -> list[Question]:
    """This share of the questions, evenly spread, stays as it is. The rest lose their answers and their boxes."""
    return [
        question
        if int((place + 1) * labelled) > int(place * labelled)
        else replace(question, answer="", other_answers=(), boxes=(), written_turns=())
        for place, question in enumerate(questions)
    ]
