"""The published measures against hand arithmetic, and partial credit in rewards and metrics."""

import io
import json
import sys
from functools import cache
from itertools import combinations
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rtwi_train import InputError, Question
from rtwi_train.core.settings import Settings, load_settings, save_settings
from rtwi_train.core.trace_files import read_traces, write_traces
from rtwi_train.grading.graders import grader_for
from rtwi_train.metrics.measures import Group
from rtwi_train.metrics.statistics import best_of
from rtwi_train.metrics.tally import Tally
from rtwi_train.rtwi.rewards import Reward
from rtwi_train.rtwi.voting import VoteOptions
from traces import make_trace


def credit(name, answer, truth, *others):
    return grader_for(name, [], None).credit(answer, Question("q", None, "?", truth, other_answers=others))


def annotators(answer, count):
    return [answer] * count + ["other"] * (10 - count)


@pytest.mark.parametrize(
    ("name", "answer", "truths", "expected"),
    [
        ("anls", "Coca  COLA ", ["coca cola"], 1),
        ("anls", "kitten", ["sitting"], 1 - 3 / 7),
        ("anls", "CocaCola", ["Coca Cola Company", "Coca Cola"], 1 - 1 / 9),
        ("anls", "cola", ["coke"], 0.5),  # the competition's script keeps a half
        ("anls", "cola", ["coca cola"], 0),  # 4/9
        ("anls", r"\text{\$9.78}", ["$9.78"], 1),
        ("anls", None, ["a"], 0),
        ("relaxed_accuracy", "105", ["100"], 1),
        ("relaxed_accuracy", "105.1", ["100"], 0),
        ("relaxed_accuracy", "100", ["95"], 0),  # 5% of the truth, not of the answer
        ("relaxed_accuracy", "-96", ["-100"], 1),
        ("relaxed_accuracy", r"51\%", ["0.5"], 1),
        ("relaxed_accuracy", "50%", ["50"], 0),
        ("relaxed_accuracy", "0", ["0"], 1),
        ("relaxed_accuracy", "0.0", ["0"], 0),
        ("relaxed_accuracy", "nan", ["3"], 0),
        ("relaxed_accuracy", "YES", ["Yes"], 1),
        *(("vqa_accuracy", "red", annotators("red", n), paid) for n, paid in enumerate([0, 0.3, 0.6, 0.9, 1, 1])),
        ("vqa_accuracy", "The Two dogs.", annotators("2 dogs", 2), 0.6),
        ("vqa_accuracy", "1,000", annotators("1000", 3), 0.9),
        ("vqa_accuracy", "t-shirt", annotators("t shirt", 3), 0.9),
        ("vqa_accuracy", "dont walk", annotators("don't walk", 3), 0.9),
        ("vqa_accuracy", "25", annotators("2.5", 9), 0),
        ("box_iou", "[5, 5, 15, 15]", ["[0, 0, 10, 10]"], 25 / 175),
        ("box_iou", '{"bbox_2d": [0, 0, 0.5, 1]}', ["(0, 0), (1, 1)"], 0.5),
        ("box_iou", "[0, 0, 5, 5]", ["[20, 20, 30, 30]", "[0, 0, 10, 10]"], 0.25),
        ("box_iou", "[20, 20, 30, 30]", ["[0, 0, 10, 10]"], 0),
        ("box_iou", "[10, 10, 0, 0]", ["[0, 0, 10, 10]"], 0),
        ("box_iou", "[0, 0, 10, 10] or [1, 1, 9, 9]", ["[0, 0, 10, 10]"], 0),
        ("box_iou", f"[0, 0, {'9' * 400}, 10]", ["[0, 0, 10, 10]"], 0),
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_published_measures(name, answer, truths, expected):
    assert credit(name, answer, *truths) == pytest.approx(expected)


@given(st.text("abc", min_size=1, max_size=7), st.text("abc", min_size=1, max_size=7))
def test_anls_follows_the_recursive_definition_of_edit_distance(answer, truth):
    @cache
    def distance(a, b):
        if not (a and b):
            return len(a + b)
        return min(distance(a[1:], b) + 1, distance(a, b[1:]) + 1, distance(a[1:], b[1:]) + (a[0] != b[0]))

    similarity = 1 - distance(answer, truth) / max(len(answer), len(truth))
    assert credit("anls", answer, truth) == similarity * (similarity >= 0.5)


@given(st.lists(st.sampled_from([0, 0.3, 0.6, 1]), min_size=3, max_size=7), st.integers(1, 3))
def test_pass_at_k_is_the_mean_best_credit_of_all_subsets(credits, k):
    assert best_of(k, credits) == pytest.approx(fmean(map(max, combinations(credits, k))))


def test_partial_credit_reaches_rewards_and_metrics_through_a_trace_file(tmp_path):
    answers = ["cart", "cart", "card", None]
    group = [make_trace([0.1], answer=answer, idx=n, ground_truth="card") for n, answer in enumerate(answers)]
    group[3].turns[0].text = "The answer is cards"
    grader_for("anls", [], None).grade(group)
    Reward(shaping="none").assign(group)
    assert [trace.advantage for trace in group] == [0.125, 0.125, 0.375, -0.625]
    write_traces(text := io.StringIO(), group)
    (path := tmp_path / "traces.jsonl").write_text(text.getvalue())
    tally = Tally(VoteOptions(), ["majority"])
    tally.add(Group(list(read_traces(path))))
    figures = [tally.summary()[name] for name in ("grader", "pass@1", "pass@4", "majority", "any_format")]
    assert figures == ["anls", 2.5 / 4, 1, 0.75, pytest.approx(3.3 / 4)]


@pytest.mark.parametrize(
    ("grader", "cause"),
    [
        ("box_iou", "question 'q': its answer must be a box"),
        ("vqa_accuracy", "question 'q': it needs every annotator's answer"),
        ("ANLS", "grader must be rules, anls"),
        (lambda answer, question: 2, "must return 0 to 1, not 2"),
        (lambda answer, question: None, "must return 0 to 1, not None"),
    ],
)
def test_what_a_grader_cannot_grade_is_refused_at_the_start(grader, cause):
    with pytest.raises(InputError, match=cause):
        grader_for(grader, [], None).check([Question("q", None, "?", "red")])


def test_a_saved_name_chooses_a_built_in_grader_and_imports_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "saved_graders.py").write_text("def half(answer, question):\n    return 0.5\n")
    for name, grader in {"a": "anls", "b": "box_iou", "own": "saved_graders:half", "plain": None}.items():
        save_settings(tmp_path / name, Settings(), [], grader)
        assert load_settings(name, tool_names=[]) == Settings()
    assert "grader" not in json.loads((tmp_path / "plain/rtwi_settings.json").read_text())
    assert grader_for(None, ["plain", "a"], None).name == "anls"
    assert grader_for(None, ["plain"], None) is grader_for("rules", ["own"], None) is None
    for models in (["own"], ["a", "b"]):
        with pytest.raises(InputError, match="Say which to use with --grader"):
            grader_for(None, models, None)
    assert "saved_graders" not in sys.modules
    assert grader_for("saved_graders:half", ["own"], None).credit("a", Question("q", None, "?", "b")) == 0.5
    with pytest.raises(InputError, match="replaces the judge"):
        grader_for(None, ["a"], "http://localhost:8000")
