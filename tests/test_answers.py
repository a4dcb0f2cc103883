import pytest
from hypothesis import given
from hypothesis import strategies as st

from rtwi_train import grade
from rtwi_train.answers import extract_answer

COLOURS = ["Red", "Dark blue", "3", "None"]


@pytest.mark.parametrize(
    ("response", "answer", "options"),
    [
        (r"so \boxed{B}", "B", COLOURS),
        (r"\boxed{(b)}", "Dark blue", COLOURS),
        (r"\boxed{\text{dark  Blue.}}", "B", COLOURS),
        (r"\boxed{B. Dark blue}", "B", COLOURS),
        (r"\boxed{3.0}", "C", COLOURS),
        ("<answer> None </answer>", "D", COLOURS),
        (r"<answer>\boxed{A}</answer>", "A", COLOURS),
        (r"\boxed{A} no, \boxed{C}", "C", COLOURS),
        (r"\boxed{\frac{1}{2}}", "0.5", []),
        (r"\boxed{-\dfrac{2}{4}}", "-1/2", []),
        (r"\boxed{1,000}", "1000", []),
        (r"\boxed{SAMSUNG}", "Samsung", []),
        (r"\boxed{\{1\}}", r"\{1\}", []),
    ],
)
def test_right(response, answer, options):
    assert grade(response, answer, options)


@pytest.mark.parametrize(
    ("response", "answer", "options"),
    [
        ("B", "B", COLOURS),
        (r"\boxed{A, B}", "B", COLOURS),
        (r"\boxed{B or C}", "B", COLOURS),
        (r"\boxed{B. Red}", "B", COLOURS),
        (r"\boxed{B} or rather \boxed{", "B", COLOURS),
        (r"\boxed{}", "", []),
        (r"\boxed{0.33}", "1/3", []),
        (r"\boxed{1 2}", "12", []),
        (r"\boxed{0,500}", "500", []),
        (r"\boxed{1/0}", "0", []),
        (r"\boxed{9^{9^{9^9}}}", "1", []),
        pytest.param("\\boxed{" * 100_000, "1", [], id="unclosed"),
        pytest.param("\\boxed{" + "9" * 100_000 + "}", "1", [], id="long"),
    ],
)
def test_wrong(response, answer, options):
    assert not grade(response, answer, options)


@given(st.text(st.characters(exclude_characters="{}\\<"), min_size=1).filter(str.strip))
def test_an_answer_equals_itself(answer):
    assert extract_answer(f"\\boxed{{{answer}}}") == answer.strip()
    assert grade(f"\\boxed{{{answer}}}", answer)
