import math
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest

from rtwi_train.core.trace import Turn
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
    rng, covered = np.random.default_rng(0), []
    for _ in range(1000):
        differences = rng.choice([1.0, -1.0, 0.0], count, p=[0.15, 0.05, 0.8]).repeat(copies)
        low, high = paired_difference(differences, np.arange(count).repeat(copies))["interval"]
        covered.append(low <= 0.1 <= high)
    assert 0.93 <= np.mean(covered) < (0.98 if count >= 200 else 1.01)


def looking_at(*boxes):
    return replace(make_trace([0]), turns=[Turn("", boxes=list(boxes))], gold_boxes=[[0, 0, 10, 10], [50, 50, 60, 60]])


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


def test_rows_of_one_cluster_count_once_in_intervals():
    assert tally_of(["A"] * 3, cluster="same").summary()["intervals"]["majority"] == wilson_interval(1, 1)
