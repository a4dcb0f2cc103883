import numpy as np
import pytest

from rtwi_train import InputError
from rtwi_train.data import load_questions
from rtwi_train.data.signs import PLACES


def test_the_number_of_answers():
    for options, digits in (("", "0123"), (",answers=2", "01")):
        assert {question.answer for question in load_questions(f"choice:count=60{options}")} == set(digits)
    with pytest.raises(InputError, match="answers must be from 2 to 10"):
        load_questions("choice:answers=1")


def test_it_is_signs_but_for_the_plates():
    [choice], [signs] = (load_questions(f"{task}:count=1,size=640,find=hard,read=easy") for task in ("choice", "signs"))

    def plates_with_ink(question):
        image = np.asarray(question.image().convert("L"), dtype=float)
        plates = (image[y * 640 // 1000 - 12 :, x * 640 // 1000 - 12 :][:24, :24] for x, y in PLACES)
        return sum(np.abs(np.diff(plate)).max() > 60 for plate in plates)

    assert (plates_with_ink(choice), plates_with_ink(signs)) == (1, 9)


def test_withheld_answers_leave_nothing_behind():
    questions = load_questions("choice:count=100,labelled=0.05", unlabelled=True)
    assert [bool(question.answer) for question in questions] == [bool(question.boxes) for question in questions]
    assert [at for at, question in enumerate(questions) if question.answer] == [19, 39, 59, 79, 99]


def test_a_mapped_answer_may_be_in_one_source_only(tmp_path):
    (tmp_path / "a.csv").write_text("question,label\nWhich?,x\n")
    (tmp_path / "b.csv").write_text("id,question\n1,Which?\n")
    sources = [tmp_path / "a.csv", tmp_path / "b.csv"]
    questions = load_questions(sources, ["image=none", "answer=label"], unlabelled=True)
    assert [question.answer for question in questions] == ["x", ""]


def test_a_file_without_answers(tmp_path):
    path = tmp_path / "rows.csv"
    path.write_text("Question,A,B\nWhich?,x,y\n")
    [question] = load_questions(path, ["image=none"], unlabelled=True)
    assert (question.answer, question.options) == ("", ["x", "y"])
    path.write_text("question,option_1,option_2\nWhich?,x,y\n")
    with pytest.raises(InputError, match="its options seem to be in option_1"):
        load_questions(path, ["image=none"], unlabelled=True)
