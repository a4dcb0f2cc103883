from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rtwi_train import grade
from rtwi_train.grading import extract_answer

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
        (r"\boxed{C, a}", "A, C", []),
        (r"\boxed{A and C}", "A, C", COLOURS),
        (r"\boxed{AC}", "A, C", []),
        (r"$\boxed{A}$ and $\boxed{C}$", "A, C", []),
        (r"\boxed{B}, \boxed{B}", "B", COLOURS),
        (r"\boxed{(D) PC Room}", "D", []),
        (r"\boxed{60^{\circ}}", "60", []),
        (r"\boxed{\frac{\sqrt{8}}{2}}", r"$\sqrt{2}$", []),
        (r"\boxed{3 \cdot 2 = 6}", "6", []),
        (r"\boxed{x = 5}", "5", []),
        (r"\boxed{(x+1)^2}", "x^2 + 2x + 1", []),
        (r"\boxed{12 \text{ cm}}", "12", []),
        (r"\boxed{D. PC Room}", "D", []),
        (r"\boxed{A. The car is red}", "A", ["The colour of the car is red.", "It is blue."]),
        (r"\boxed{A.red}", "A", COLOURS),
        (r"\boxed{A - 5}", "A", ["5 cm", "6 cm"]),
        (r"\boxed{\text{\textbf{A}}}", "A", COLOURS),
        (r"\boxed{5cm}", "5 cm", []),
        (r"\boxed{8:5}", "B", ["$1: 1$", "$8: 5$"]),
        (r"\boxed{48}", "B", [r"$30 \mathrm{~cm}^{2}$", r"$48 \mathrm{~cm}^{2}$"]),
        (r"\boxed{1.5\pi}", "A", [r"$\frac{3 \pi}{2}$", r"$\pi$"]),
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
        (r"$\boxed{A}$ or $\boxed{B}$", "B", COLOURS),
        (r"\boxed{A}\boxed{B}", "B", COLOURS),
        (r"<answer>A</answer> <answer>B</answer>", "B", COLOURS),
        (r"\boxed{(B) or (C)}", "B", []),
        (r"\boxed{B) or C}", "B", []),
        (r"\boxed{B. yes C. no}", "B", []),
        (r"\boxed{A or C}", "A, C", []),
        (r"\boxed{A}", "A, C", []),
        (r"\boxed{A, B, C}", "A, C", []),
        (r"\boxed{5 \text{ or } 6}", "6", []),
        (r"\boxed{5, 6}", "6", []),
        (r"\boxed{5}", "A", ["5 m", "5 cm"]),
        (r"\boxed{5 \text{ km}}", "5 cm", []),
        (r"\boxed{A: B, C, D}", "A", []),
        (r"\boxed{A. or maybe B}", "A", []),
        (r"\boxed{A} or B", "A", COLOURS),
        (r"\boxed{A}. Or \boxed{B}", "B", COLOURS),
        (r"\boxed{A. red or dark blue}", "A", COLOURS),
        (r"\boxed{J. Smith}", "J. Doe", []),
        (r"\boxed{B12}", "12B", []),
        (r"\boxed{12}", "12B", []),
        (r"\boxed{A0}", "B0", []),
        (r"\boxed{555-1234}", "556-1235", []),
        (r"\boxed{2020-01-05}", "A", ["2020-05-01", "2021-01-01"]),
        (r"\boxed{10:30}", "11:33", []),
        (r"\boxed{2 3}", "5", []),
        (r"\boxed{5m}", "5cm", []),
        (r"\boxed{7}", "007", []),
        (r"\boxed{stop}", "post", []),
        (r"\boxed{__import__('os').abort()1}", "2", []),
        (r"\boxed{B} or rather \boxed{", "B", COLOURS),
        (r"\boxed{}", "", []),
        (r"\boxed{0.33}", "1/3", []),
        (r"\boxed{1 2}", "12", []),
        (r"\boxed{0,500}", "500", []),
        (r"\boxed{1/0}", "0", []),
        pytest.param("\\boxed{" * 100_000, "1", [], id="unclosed"),
        pytest.param("\\boxed{" + "9" * 100_000 + "}", "1", [], id="long"),
    ],
)
def test_wrong(response, answer, options):
    assert not grade(response, answer, options)


@pytest.mark.slow
@pytest.mark.parametrize("bomb", ["9^{9^{9^9}}", "(10^{9})!", "(" * 450 + "1" + ")" * 450 + "x"], ids=range(3))
def test_no_formula_hangs_grading_even_off_the_main_thread(bomb):
    with ThreadPoolExecutor() as pool:
        assert not pool.submit(grade, f"\\boxed{{{bomb}}}", "2").result(timeout=60)
    assert grade(rf"\boxed{{\sqrt{{{len(bomb) ** 2}}}}}", str(len(bomb)))


@given(st.text(st.characters(exclude_characters="{}\\<"), min_size=1).filter(str.strip))
def test_an_answer_equals_itself(answer):
    assert extract_answer(f"\\boxed{{{answer}}}") == answer.strip()
    assert grade(f"\\boxed{{{answer}}}", answer)
