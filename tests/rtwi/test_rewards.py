import math
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rtwi_train import InputError
from rtwi_train.rtwi.rewards import DEFAULT_WEIGHTS, Reward
from rtwi_train.rtwi.shaping import Scores
from traces import make_trace

entropies = st.lists(st.floats(0, math.log(10)), min_size=1, max_size=24)
any_trace = st.builds(
    lambda turns, **fields: make_trace(*turns, **fields),
    st.lists(entropies, min_size=1, max_size=3),
    answer=st.sampled_from(["A", "B", None]),
    zoomed=st.booleans(),
    stop_reason=st.sampled_from(["answer", "answer", "answer", "turn_limit", "token_limit"]),
)
groups = st.lists(any_trace, min_size=2, max_size=12)


def advantages(group, reward=None):
    (reward or Reward(shaping="agreement")).assign(group)
    return [trace.advantage for trace in group]


def test_by_hand():
    group = [
        make_trace([1.0], [0.2]),  # w_m -1.0, w_r -0.2, leap 0.8
        make_trace([0.5], [0.25], answer="B"),  # w_m -0.5, w_r -0.25, leap 0.25
        make_trace([0.6]),  # w_r -0.6 only
        make_trace([0.1], [0.1], stop_reason="token_limit"),  # no score, and not right
    ]
    terms = Reward(shaping="agreement").terms(group)
    assert terms["correctness"].tolist() == [1, 0, 1, 0]
    assert terms["mining"] == pytest.approx([2 / 4 * 0.5 * -1, 2 / 4 * -0.5 * 1, 0, 0])
    assert terms["reasoning"] == pytest.approx([3 / 4 / 3 * 0.75, 3 / 4 * -2 / 3 * 0.25, 3 / 4 / 3 * -1, 0])
    assert terms["leap"] == pytest.approx([0.25, 0.25, 0, 0])
    assert terms["tool"].tolist() == [1, 0, 0, 0]
    rewards = np.array([1 - 0.025 + 0.01875 + 0.0125, -0.025 - 0.0125 + 0.0125, 1 - 0.025, 0])
    assert advantages(group) == pytest.approx(rewards - rewards.mean())


def test_scores_take_the_k_largest_of_all_mining_turns():
    assert Scores.of(make_trace([0.1, 0.9], [0.7, 0.2], [0.3]), 2) == pytest.approx((-0.8, -0.3, 0.5))
    assert Scores.of(make_trace([0.1], [0.9]), 2).leap == 0
    assert np.isnan(Scores.of(make_trace([0.9], [0.3], zoomed=False), 2)).tolist() == [True, False, True]


@given(groups, st.lists(st.floats(0.001, 1), min_size=3, max_size=3))
def test_right_traces_gain_and_wrong_ones_lose(group, shares):
    weights = dict(zip(Scores._fields, 0.333 * np.array(shares) / sum(shares), strict=True))
    right = np.array([trace.answer == "A" for trace in group])
    for reward in (Reward(shaping="agreement"), Reward({**DEFAULT_WEIGHTS, **weights}, "agreement")):
        assert np.sign(advantages(group, reward)).tolist() == np.sign(right - right.mean()).tolist()


@given(groups, st.sampled_from(["A", "B"]))
def test_unanimous_groups_have_no_advantage(group, answer):
    if answer == "A":
        group = [replace(trace, stop_reason="answer") for trace in group]
    assert not any(advantages([replace(trace, pred_answer=answer) for trace in group]))


TRICKS = {
    "padding": lambda mining, last: (mining + [0.0] * 30, last + [0.0] * 30),
    "noisy mining": lambda mining, last: (mining + [2.3] * 30, last),
    "short last turn": lambda mining, last: (mining + last, [0.0]),
}


def expected_advantage(group, chance, reward):
    """Of the first trace, exactly, when each finished trace is right by the same chance whatever its scores."""
    total = 0.0
    for answers in product("AB", repeat=len(group)):
        outcome = [replace(trace, pred_answer=answer) for trace, answer in zip(group, answers, strict=True)]
        total += (
            math.prod(chance if answer == "A" else 1 - chance for answer in answers) * advantages(outcome, reward)[0]
        )
    return total


@pytest.mark.parametrize("trick", TRICKS)
@settings(max_examples=25)
@given(entropies, entropies, st.lists(any_trace, min_size=1, max_size=4), st.floats(0.05, 0.95))
def test_tricks_earn_nothing_in_expectation(trick, mining, last, others, chance):
    honest, tricky, unscored = make_trace(mining, last), make_trace(*TRICKS[trick](mining, last)), make_trace(last)
    plain = expected_advantage([honest, *others], chance, Reward(shaping="none"))
    for first in (honest, tricky, unscored):
        assert expected_advantage([first, *others], chance, Reward(shaping="agreement")) == pytest.approx(
            plain, abs=1e-12
        )


def test_the_bonus_can_be_farmed():
    honest, tricky = make_trace([0.5], [0.9]), make_trace(*TRICKS["short last turn"]([0.5], [0.9]))
    assert expected_advantage([tricky, honest], 0.5, Reward(shaping="bonus")) > 0.005


@given(groups)
def test_bonuses_are_bounded_and_only_for_right_traces(group):
    terms = Reward(shaping="bonus").terms(group)
    for name in Scores._fields:
        assert all(0 <= value <= right for value, right in zip(terms[name], terms["correctness"], strict=True))


def test_user_terms_are_weighted_and_checked():
    group = [make_trace([0.1] * 4), make_trace([0.1] * 2)]
    reward = Reward({**DEFAULT_WEIGHTS, "length": -0.5}, user_terms={"length": lambda g: [len(t.entropy) for t in g]})
    assert advantages(group, reward) == [-0.5, 0.5]
    for bad in ([1.0], [1.0, math.nan], [1.0, None], None):
        with pytest.raises(InputError, match="length must return one finite number"):
            replace(reward, user_terms={"length": lambda _, bad=bad: bad}).assign(group)


@given(groups)
def test_the_shuffled_control_keeps_the_signs_of_the_advantages(group):
    assert np.sign(advantages(group, Reward(shaping="shuffled"))).tolist() == np.sign(advantages(group)).tolist()


def test_the_shuffled_control_forgets_whose_scores_they_are():
    rng, terms = np.random.default_rng(0), {"agreement": [], "shuffled": []}
    for _ in range(200):
        # Right traces are always the more reliable ones, in both stages.
        levels = [(entropy + rng.uniform(0, 0.01), answer) for entropy, answer in zip(range(4), "AABB", strict=True)]
        group = [make_trace([entropy / 2], [entropy / 2], answer=answer) for entropy, answer in levels]
        for shaping, own in terms.items():
            own.append([Reward(shaping=shaping).terms(group)[name] for name in ("mining", "reasoning")])
    real, shuffled = (np.array(own) for own in terms.values())
    assert real.mean() == pytest.approx(1 / 3)
    assert np.abs(shuffled.mean(axis=0)).max() < 0.08
    assert np.sort(np.abs(shuffled)) == pytest.approx(np.sort(np.abs(real)))
    assert shuffled[:, 0] == pytest.approx(shuffled[:, 1])  # a trace's scores move together


@given(groups)
def test_the_shuffled_control_repeats_and_gives_no_trace_a_score_that_it_lacks(group):
    first, second = (Reward(shaping="shuffled").terms(group) for _ in range(2))
    for name in Scores._fields:
        assert first[name].tolist() == second[name].tolist()
        assert not first[name][[math.isnan(getattr(Scores.of(trace, 16), name)) for trace in group]].any()
