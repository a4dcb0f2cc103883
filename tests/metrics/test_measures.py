import math
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rtwi_train.core.trace import Turn
from rtwi_train.metrics import table
from rtwi_train.metrics.cues import call_entropy_share, cue_measures
from rtwi_train.metrics.measures import Group
from rtwi_train.metrics.statistics import auroc, paired_difference, pass_at, wilson_interval
from rtwi_train.metrics.tally import Tally, summarise_models
from rtwi_train.rtwi.voting import VoteOptions
from traces import make_trace


def test_auroc_counts_pairs():
    rng = np.random.default_rng(0)
    scores, correct = rng.integers(0, 5, 60).astype(float), rng.random(60) < 0.4
    pairs = [(right > wrong) + (right == wrong) / 2 for right in scores[correct] for wrong in scores[~correct]]
    assert auroc(np.append(scores, [np.nan, 9]), np.append(correct, [1, np.nan])) == pytest.approx(np.mean(pairs))
    assert np.isnan(auroc(scores, np.ones(60)))


def test_wilson_interval():
    assert wilson_interval(0.5, 100) == pytest.approx([0.4038, 0.5962], abs=1e-4)
    assert wilson_interval(0.0, 10) == pytest.approx([0, 0.2775], abs=1e-4)


def test_pass_at_k_counts_subsets():
    outcomes = [True, True, False, False, False, False, False]
    assert pass_at(3, 2, 7) == pytest.approx(np.mean([any(subset) for subset in combinations(outcomes, 3)]))


@pytest.mark.parametrize(("count", "copies"), [(8, 1), (40, 1), (200, 1), (50, 4)])
def test_paired_intervals_cover_the_truth(count, copies):
    rng, covered, widths = np.random.default_rng(0), [], []
    for _ in range(1000):
        differences = rng.choice([1.0, -1.0, 0.0], count, p=[0.15, 0.05, 0.8]).repeat(copies)
        low, high = paired_difference(differences, np.arange(count).repeat(copies))["interval"]
        covered.append(low <= 0.1 <= high)
        widths.append(high - low)
    assert np.mean(covered) >= 0.93
    # Covering is easy for a wide interval. The differences' variance is 0.19; the made-up win and loss add a little.
    assert np.mean(widths) / (2 * 1.96 * math.sqrt(0.19 / count)) == pytest.approx(1, abs=5 / count)


def looking_at(*boxes):
    return replace(make_trace([0], gold_boxes=[[0, 0, 10, 10], [50, 50, 60, 60]]), turns=[Turn("", boxes=list(boxes))])


def test_cue_measures_by_hand():
    traces = [
        looking_at([0, 0, 10, 10], [0, 0, 10, 5]),
        looking_at([50, 50, 60, 90]),
        looking_at([0, 0, 5, 5]),
        looking_at(),
    ]
    miou, consistency = cue_measures(traces)
    assert miou == pytest.approx(((1 + 0.5) / 2 + 0.25 + 0.25) / 3)
    assert consistency == pytest.approx((0 + 0 + 0.25 + 0.5 + 0) / 5)
    assert all(map(math.isnan, cue_measures([looking_at()])))


def test_share_of_the_largest_entropies_inside_calls():
    trace = make_trace([0.9, 0.1, 0.8, 0.7, 0.0], [2.0])
    trace.turns[0] = Turn("aabbccdd", [2, 2, 2, 2, 0], [[4, 8]])
    assert call_entropy_share(trace, 3) == pytest.approx(2 / 3)


def tally_of(answers, **fields):
    tally = Tally(VoteOptions(), ["majority", "asc"])
    for qid, (category, own) in enumerate(zip(["x/a", "x/b", "y"], answers, strict=True)):
        traces = [
            make_trace([0.1 + (a != "A")] * 2, answer=a, idx=n, qid=qid, category=category, **fields)
            for n, a in enumerate(own)
        ]
        tally.add(Group(traces))
    return tally


def test_a_summary_by_hand():
    tallies = {"old": tally_of(["BBBBBBBB"] * 3), "new": tally_of(["AAAAAAAA", "ABABABAA", "BBBBBBBA"])}
    summary = summarise_models(tallies)["new"]
    assert [summary[name] for name in ("pass@1", "pass@8", "majority")] == pytest.approx([14 / 24, 1, 2 / 3])
    assert summary["methods"]["asc"]["token_saving"] == pytest.approx(1 - (4 + 8 + 4) / 24)
    assert summary["auroc"] == {"mining": None, "reasoning": 1, "leap": None}
    assert {name: own["majority"] for name, own in summary["categories"].items()} == {
        "x": 1,
        "x/a": 1,
        "x/b": 1,
        "y": 0,
    }
    assert summary["vs_first"]["pass@1"]["difference"] == pytest.approx(14 / 24)


def test_grounded_answers_are_counted_over_right_traces():
    def grounded(*questions):
        tally = Tally(VoteOptions(), ["majority"])
        for qid, (box, answers) in enumerate(questions):
            traces = [make_trace([0.1], [0.1], answer=answer, qid=qid, gold_boxes=box) for answer in answers]
            tally.add(Group(traces))
        return tally.summary()["grounded"]

    held, missed = [[2, 2, 4, 4]], [[20, 20, 40, 40]]
    assert grounded((held, "AAA"), (missed, "ABB"), ([], "AAA")) == 3 / 4
    assert grounded((held, "BB"), ([], "AA")) is None


def test_rows_of_one_cluster_count_once_in_intervals():
    assert tally_of(["A"] * 3, cluster="same").summary()["intervals"]["majority"] == wilson_interval(1, 1)


def judged(questions):
    """Each question is a list of (answer, verdict)."""
    tally = Tally(VoteOptions(), ["majority", "rtwi"])
    for qid, pairs in enumerate(questions):
        traces = [make_trace([0.1 * n], answer=a, idx=n, qid=qid, verdict=v) for n, (a, v) in enumerate(pairs)]
        tally.add(Group(traces))
    return tally


@settings(max_examples=40)
@given(st.lists(st.lists(st.sampled_from(["A", "cat", "dog", "hat"]), min_size=2, max_size=2), min_size=1, max_size=3))
def test_bounds_are_what_the_missing_verdicts_could_give(answers):
    """The verdicts on "cat" and "dog" fail. A figure is given only if it is the same however they turn out."""

    def tally_if(cat, dog):
        verdicts = {"A": None, "hat": "wrong", "cat": cat, "dog": dog}
        return judged([[(answer, verdicts[answer]) for answer in group] for group in answers])

    possible = [tally_if(cat, dog).summary() for cat in ("right", "wrong") for dog in ("right", "wrong")]
    summary = summarise_models({"first": tally_if("right", "right"), "failed": tally_if("failed", "failed")})["failed"]
    for name in ("pass@1", "pass@2", "any_format", "majority", "rtwi"):
        low, high = min(figures := [other[name] for other in possible]), max(figures)
        assert (summary.get(name), summary["bounds"].get(name)) == ((low, None) if low == high else (None, [low, high]))
        assert (summary["vs_first"].get(name) is None) == (low < high or name == "pass@2")
    if summary["ungraded"]:
        assert set(summary["auroc"].values()) == {None}


def test_format_and_accuracy_are_told_apart():
    def saying(text, idx, answer=None, stop_reason="no_answer"):
        trace = make_trace([0.1], answer=answer, idx=idx, stop_reason=stop_reason)
        trace.turns[0].text = text
        return trace

    traces = [
        saying("\\boxed{A}", 0, "A", "answer"),
        saying("\\boxed{B}", 1, "B", "answer"),
        saying("The answer is A.", 2),
        saying("The answer is B.", 3),
        saying("The answer is A", 4, stop_reason="token_limit"),
    ]
    (tally := Tally(VoteOptions(), ["majority"])).add(Group(traces))
    summary = tally.summary()
    assert [summary[name] for name in ("pass@1", "format_rate", "any_format")] == pytest.approx([0.2, 0.4, 0.4])
    for rows in (table.model_rows, table.trace_rows):
        cells = dict(zip(*rows({"model": summary}), strict=True))
        assert (cells["pass@1"][:4], cells["format"], cells["any format"]) == ("20.0", "40.0", "40.0")


def test_tables_keep_text_as_it_is_and_columns_straight():
    rows = [["[bold]猫[/]", "x" * 300], ["\x1b[0m", "y"]]
    assert table.align(rows).splitlines() == ["[bold]猫[/]  " + "x" * 300, " [0m" + " " * 9 + "y"]
