import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rtwi_train.rtwi.boxes import share_held
from rtwi_train.rtwi.reliability import Stage
from rtwi_train.rtwi.rewards import DEFAULT_WEIGHTS, Reward
from rtwi_train.rtwi.zoom_terms import Evidence
from traces import make_trace


def unlabelled(*turns, **fields):
    return make_trace(*turns, ground_truth="", **fields)


def paid(group, reward=None):
    (reward or Reward()).assign(group)
    return [trace.turn_advantages for trace in group]


def test_without_an_answer_by_hand():
    group = [
        unlabelled([1.0], [0.1]),
        unlabelled([1.0], [0.95], answer="B"),
        unlabelled([1.0], [1.0], answer="B"),
        unlabelled([2.0], answer="B"),  # no call
    ]
    terms = Reward().terms(group)
    assert terms["zoom_vote"].tolist() == [1, 0, 0, 0]  # the filter keeps two traces, and the leap decides
    assert terms["zoom_reasoning"] == pytest.approx([1, (-1 + 0.5) / 2, (-1 - 0.5) / 2, 0])
    second = (0.05 / 1.95) / (0.1 * 0.9 / 1.1)  # its leap, in margins
    assert terms["zoom_leap"] == pytest.approx([1, (-1 + second) / 2, (-1 - second) / 2, 0])
    zoom = sum(DEFAULT_WEIGHTS[name] * values for name, values in terms.items()) - 1 / 4
    assert paid(group) == [[pytest.approx(value), 0] for value in zoom[:3]] + [[0]]
    assert Reward(vote_method="majority").terms(group)["zoom_vote"].tolist() == [0, 1, 1, 1]


def test_with_an_answer_a_lucky_guess_pays_its_zoom_less():
    group = [make_trace([1.0], [0.1]), make_trace([1.0], [1.0]), make_trace([1.0], [1.0], answer="B")]
    expected = [[1 / 3 + 0.6, 1 / 3], [1 / 3 - 0.3, 1 / 3], [-2 / 3 - 0.3, -2 / 3]]
    assert np.array(paid(group, Reward(shaping="zoom", slope=0.3))) == pytest.approx(np.array(expected))
    assert paid(group, Reward(shaping="zoom", slope=0.0)) == paid(group, Reward(shaping="none"))


def test_scaled_rewards_leave_a_faint_slope_faint():
    group = [make_trace([1.0], [0.1]), make_trace([1.0], [1.0])]
    assert paid(group, Reward(shaping="zoom", slope=0.01, divide_by_deviation=True)) == [
        [pytest.approx(x), 0] for x in (0.02, -0.02)
    ]


def test_two_spellings_support_each_other():
    group = [unlabelled([1.0], [0.1], answer=answer) for answer in ("0.5", "1/2", "3", None)]
    assert Evidence(group).support() == pytest.approx([1 / 3, 1 / 3, 0, 0])


def test_a_trace_holds_what_made_each_advantage():
    group = [unlabelled([1.0], [doubt]) for doubt in (0.1, 0.5, 0.9)]
    paid(group, Reward({**DEFAULT_WEIGHTS, "odd": 0.5}, user_terms={"odd": lambda _: [0, 1, 0]}))
    for trace in group:
        assert trace.weights == {"odd": 0.5}
        for weights, reward in ((trace.weights, trace.reward), (trace.zoom_weights, trace.zoom_reward)):
            assert sum(weight * trace.rewards[name] for name, weight in weights.items()) == pytest.approx(reward)
    assert group[0].scores == pytest.approx({"mining": -1, "reasoning": -0.1, "leap": 0.9})


def test_the_top_share_counts_a_token_in_part():
    stage = Stage(np.array([0.0] * 13 + [1.0, 4.0]))
    assert stage.mean_of_top(0.1) == pytest.approx((4 + 0.5) / 1.5)
    assert Stage(np.array([0.2, 0.7])).mean_of_top(0.1) == pytest.approx(0.7)


def long_turns(rng):
    """Eight traces of a model that thinks at length. The first three saw the target, and doubt a fifth less."""
    lengths = rng.integers(1000, 4000, (8, 2))
    doubts = [0.8] * 3 + [1.0] * 5
    return [
        [rng.gamma(0.5, 0.6, m), doubt * rng.gamma(0.5, 0.6, r)] for (m, r), doubt in zip(lengths, doubts, strict=True)
    ]


def group_of(turns, answers="AAABBCDB", **fields):
    return [
        unlabelled(*map(list, own), answer=answer, idx=idx, **fields)
        for idx, (own, answer) in enumerate(zip(turns, answers, strict=True))
    ]


@pytest.mark.parametrize("thinking", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_the_scale_of_entropy_and_the_length_of_turns_change_nothing(seed, thinking):
    rng = np.random.default_rng(seed)
    turns = long_turns(rng)
    expected = np.array(paid(group_of(turns, thinking=thinking)))
    assert expected[:3, 0].min() > 0 > expected[3:, 0].mean()
    for scale in (0.01, 3):
        changed = [[scale * np.tile(turn, rng.integers(1, 4)) for turn in own] for own in turns]
        assert np.array(paid(group_of(changed, thinking=thinking))) == pytest.approx(expected, abs=1e-6)


def test_the_control_is_as_large_and_says_nothing():
    rng, gains, sizes = np.random.default_rng(0), [], []
    for _ in range(150):
        group = group_of([[[1.0], [rng.uniform(0, 0.2) + (n > 2)]] for n in range(8)])
        real, control = (Reward(shuffle_reliability=on).terms(group)["zoom_reasoning"] for on in (False, True))
        assert sorted(control) == pytest.approx(sorted(real))
        gains.append(control[:3].mean())
        sizes.append(real[:3].mean())
    assert abs(np.mean(gains)) < 0.1 < 0.6 < np.mean(sizes)


def test_certainty_earns_nothing_after_a_failed_call_or_without_an_answer():
    failed, mute, doubtful = unlabelled([1.0], [0.0]), unlabelled([1.0], [0.0], answer=None), unlabelled([1.0], [2.0])
    failed.turns[0].errors = ["no such box"]
    assert Reward().terms([failed, mute, doubtful])["zoom_reasoning"].tolist() == [-0.5, -0.5, 1]


any_trace = st.builds(
    unlabelled,
    *[st.lists(st.floats(0, 2.3), min_size=1, max_size=12)] * 2,
    answer=st.sampled_from(["A", "B", None]),
    stop_reason=st.sampled_from(["answer", "answer", "token_limit"]),
) | st.builds(unlabelled, st.lists(st.floats(0, 2.3), min_size=1, max_size=12))


@given(st.lists(any_trace, min_size=2, max_size=8))
def test_an_answer_is_never_paid_and_reliability_neither_asks_for_calls_nor_deters_them(group):
    assert not any(advantages[-1] for advantages in paid(group))
    for name in ("zoom_reasoning", "zoom_leap"):
        values = np.array([trace.rewards[name] for trace in group])
        assert abs(values.sum()) < 1e-9
        assert np.abs(values).max() <= 1 + 1e-9
        assert not any(value for value, trace in zip(values, group, strict=True) if len(trace.turns) == 1)


def test_a_crop_holds_a_box_from_half_of_its_area():
    def held(*gold):
        return share_held(make_trace([1.0], [1.0], gold_boxes=list(gold)))  # its crop is 0, 0, 9, 9

    assert [held([2, 2, 4, 4]), held([7, 0, 11, 4]), held([8, 0, 12, 4]), held([20, 20, 30, 30])] == [1, 1, 0, 0]
    assert held([2, 2, 4, 4], [20, 20, 30, 30]) == 0.5
    on_another_image = make_trace([1.0], [1.0], gold_boxes=[[2, 2, 4, 4]])
    on_another_image.turns[0].box_images = [1]
    assert share_held(on_another_image) == 0
    group = [make_trace([1.0], [1.0], gold_boxes=[[2, 2, 4, 4]]), on_another_image]
    assert paid(group, Reward({**DEFAULT_WEIGHTS, "zoom_box": 2}, "none")) == [[1, 0], [-1, 0]]
