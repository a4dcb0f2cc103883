import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rtwi_train import grade
from rtwi_train.core.question import Question
from rtwi_train.grading import credit_ignoring_format, extract_answer, is_correct, needs_judge, rules_can_grade
from traces import make_trace

COLOURS = ["Red", "Dark blue", "3", "None"]


def read_cases(name):
    """The files' labels are model-labelled."""
    return [json.loads(line) for line in (Path(__file__).parent / "cases" / name).read_text("utf-8").splitlines()]


@pytest.mark.parametrize(("name", "count"), [("grading.jsonl", 58), ("benchmark_styles.jsonl", 207)])
def test_labelled_cases(name, count):
    cases = read_cases(name)
    assert len(cases) == count
    assert [case for case in cases if grade(case["response"], case["answer"], case["options"]) != case["right"]] == []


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
        (r"\boxed{C, a}", "A, C", COLOURS),
        (r"\boxed{B. Blue}", "(B) Blue", []),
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
        (r"\boxed{(C) 2021}", "(C) 2019", []),
        (r"\boxed{A. Red, b}", "A", COLOURS),
        (r"\boxed{(B), A (Red)}", "B", []),
        (r"\boxed{A} or [B]", "A", COLOURS),
        (r"\boxed{Red = Dark blue}", "B", COLOURS),
        (r"\boxed{e - 1}", "e", []),
        (r"\boxed{(e)^2}", "e", []),
        (r"\boxed{F(x)}", "F", []),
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
@pytest.mark.parametrize("bomb", ["9^{9^{9^9}}", "(10^{9})!", "(" * 140 + "1+1" + ")" * 140 + "x"], ids=range(3))
def test_no_formula_hangs_grading_even_off_the_main_thread(bomb):
    with ThreadPoolExecutor() as pool:
        assert not pool.submit(grade, f"\\boxed{{{bomb}}}", "2").result(timeout=60)
    assert grade(rf"\boxed{{\sqrt{{{len(bomb) ** 2}}}}}", str(len(bomb)))


@given(st.text(st.characters(exclude_characters="{}\\<"), min_size=1).filter(str.strip))
def test_an_answer_equals_itself(answer):
    assert extract_answer(f"\\boxed{{{answer}}}") == answer.strip()
    assert grade(f"\\boxed{{{answer}}}", answer)


@pytest.mark.parametrize(
    ("question", "as_set"),
    [
        ("Which choices in the picture (A-D) are green?", True),
        ("Which two of the pieces A, B, C or D complete the sequence?", True),
        ("Work out the rule in order to find the grids. What options follow it?", True),
        ("Who are the odd ones out? Select answers from A-I", True),
        ("Put the options A-D in order of size.", False),
        ("List the towns A to D from largest to smallest.", False),
        ("Which letters are on the sign?", False),
        ("", False),
    ],
)
def test_letters_are_a_set_only_in_a_multiple_choice(question, as_set):
    assert grade(r"\boxed{D, B}", "B, D", question=question) == as_set
    assert grade(r"\boxed{B and D}", "B, D", question=question)
    assert not any(grade(rf"\boxed{{{wrong}}}", "B, D", question=question) for wrong in ("B", "B or D", "A, B, D"))


def ending_with(text, **fields):
    """A trace without a box, whose true answer is A."""
    trace = make_trace([0.1], answer=None, **{"stop_reason": "no_answer"} | fields)
    trace.turns[-1].text = text
    return trace


@pytest.mark.parametrize(
    ("text", "right"),
    [
        ("The answer is A.", True),
        ("I zoomed in.\nAnswer: A", True),
        ("**Final answer:** (A) Red", True),
        ("**Answer**: A", True),
        ("red", True),
        ("It is hard to see.\n\nA. Red", True),
        ("The correct option is **A** because the paint shows.", True),
        ("The answer is A. The paint shows it clearly.", True),
        ("<think>The answer is B.</think>\nA", True),
        ("答案是A。", True),
        ("The answer is B.", False),
        ("The answer is A or B.", False),
        ("The answer is A. Or maybe it is B.", False),
        ("The answer is A.\nAlternatively, B.", False),
        ("The answer is not A.", False),
        ("Answer: A. Dark blue", False),
        ("A. Red\nB. Dark blue", False),
        ("A car is parked there.", False),
        ("<think>The answer is A.</think>", False),
    ],
)
def test_a_plain_answer_counts_only_where_format_is_ignored(text, right):
    trace = ending_with(text, options=COLOURS)
    assert (is_correct(trace), credit_ignoring_format(trace)) == (False, right)


def test_ignoring_format_rescues_neither_a_cut_off_trace_nor_a_wrong_box():
    assert not credit_ignoring_format(ending_with("The answer is A.", stop_reason="token_limit"))
    boxed = make_trace([0.1], answer="B")
    boxed.turns[-1].text = r"\boxed{B} The answer is A."
    assert not credit_ignoring_format(boxed)


def test_free_text_needs_a_judge_and_short_answers_do_not():
    def judged(answers, **fields):
        return [answer for answer in answers if needs_judge(Question("q", None, "?", answer, **fields))]

    sentences = [case["answer"] for case in read_cases("freetext.jsonl")]
    sentences += ["It's red", "Two dogs play.", "on the left side", "帽子是红色的", "3 men are there"]
    short = ["B", "A, C", "60 miles per hour", r"\frac{a + b}{2} \sin x", "AB 12 CD 34", "light blue", "红色", "Yes."]
    short += ["Bank of New York Mellon", "red, green, blue and yellow", "3 March 1987", "R. J. Reynolds Tobacco Co."]
    assert judged(sentences + short) == sentences
    assert judged(sentences, free_text=False) == judged(sentences, options=COLOURS) == []
    assert judged(short, free_text=True) == short


def test_the_judge_is_spared_only_what_rules_settle():
    assert all(rules_can_grade(*case) for case in [("b", "C"), ("5", "6"), ("the Dog", "dog"), ("x", "A", COLOURS)])
    assert not any(rules_can_grade(*case) for case in [("red", "The hat is red."), ("5 million", "5"), ("cat", "dog")])
