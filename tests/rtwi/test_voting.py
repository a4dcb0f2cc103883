import json
import math
import random
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rtwi_train.cli import main
from rtwi_train.rtwi.voting import ABLATIONS, METHODS, Ballot, Unavailable, VoteOptions, vote
from rtwi_train.rtwi.voting.rtwi import TurnWatch
from traces import make_trace

VECTORS = Path(__file__).parents[1] / "rtwi-vectors"
TRACES = str(VECTORS / "traces.jsonl")


def elect(method, traces, **options):
    return vote(method, [Ballot(replace(trace, idx=n)) for n, trace in enumerate(traces)], VoteOptions(**options))


def answering(answers, **fields):
    return [make_trace([0.5], answer=None if answer == "-" else answer, **fields) for answer in answers]


@pytest.mark.parametrize("mode", ["offline", "online"])
def test_the_command_reproduces_the_authors_results_without_torch(mode):
    program = "import sys; from rtwi_train.cli import main; main(); assert 'torch' not in sys.modules"
    arguments = ["vote", TRACES, "--mode", mode, "--method", "rtwi", "--tau", "0.1", "--jsonl"]
    output = subprocess.run([sys.executable, "-c", program, *arguments], check=True, capture_output=True).stdout
    expected = [json.loads(line) for line in (VECTORS / "expected.jsonl").read_text().splitlines()]
    assert sum(theirs[mode] is not None for theirs in expected) >= 47
    for ours, theirs in zip(map(json.loads, output.splitlines()), expected, strict=True):
        assert ours["qid"] == theirs["qid"]
        for name, value in (theirs[mode] or {}).items():
            assert ours[name] == (pytest.approx(value, abs=1e-6) if name.startswith("eta") else value)


def lines_of(capsys, *arguments):
    main(["vote", *map(str, arguments), "--jsonl"])
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def test_the_order_of_lines_does_not_matter(tmp_path, capsys):
    lines = Path(TRACES).read_text().splitlines()[:160]
    outputs = []
    for ordered in (lines, random.Random(0).sample(lines, len(lines))):
        (tmp_path / "t.jsonl").write_text("\n".join(ordered))
        outputs.append(sorted(map(str, lines_of(capsys, tmp_path / "t.jsonl", "--method", "rtwi", "--budget", 20))))
    assert outputs[0] == outputs[1]
    assert len(outputs[0]) == 5


def test_a_sweep_equals_separate_votes(capsys):
    swept = lines_of(capsys, TRACES, "--method", "rtwi", "--mode", "online", "--alpha", 0.2, 0.6, "--budget", 12, 32)
    assert len(swept) == 48 * 4
    alone = lines_of(capsys, TRACES, "--method", "rtwi", "--mode", "online", "--alpha", 0.6, "--budget", 12)
    assert [line | {"alpha": 0.6, "budget": 12} for line in alone] == swept[1::4]


def test_methods_that_a_file_cannot_serve_are_named(capsys):
    main(["vote", TRACES])
    assert "Left out: deepconf (question 0 lacks `top20_logprob`" in capsys.readouterr().out
    for arguments, cause in ((["--method", "cisc"], "lacks `logprob`"), (["--budget", "40"], "has 32 traces")):
        with pytest.raises(SystemExit):
            main(["vote", TRACES, *arguments])
        assert cause in capsys.readouterr().err


def test_near_certain_traces_do_not_overflow():
    traces = [make_trace([2.0], [0.1], answer="C"), make_trace([2e-6], answer="B"), make_trace([1e-6], answer="A")]
    assert elect("rtwi", traces, alpha=0, tau=0.1).answer == "A"


def test_without_tool_use_the_reasoning_threshold_stands_in():
    warmup = [make_trace([value], answer=answer) for value, answer in zip((0.2, 0.4, 0.6), "ABC", strict=True)]
    result = elect(
        "rtwi",
        [*warmup, make_trace([0.3], [0.1]), make_trace([0.5], [0.1])],
        mode="online",
        warmup=3,
        alpha=0.5,
        consensus=1,
    )
    assert (result.details["k"], result.details["eta_mining"]) == (32, None)
    assert result.dropped == {2: "unreliable reasoning", 4: "unreliable mining"}


@pytest.mark.parametrize("method", [*METHODS, *ABLATIONS])
def test_who_votes(method):
    def winner(answers, **fields):
        measures = {"logprob": [-1], "top20_logprob": [-9], "vocab_logprob": [-20]}
        return elect(method, answering(answers, **measures, **fields), alpha=0).answer

    assert winner(["0.5", "7", "7", "1/2", r"\frac{1}{2}"]) == "0.5"
    assert winner(["C", "b", "(B)"]) == "b"
    assert winner(["A", "red", "B"], options=["blue", "red"]) == "red"
    assert winner("--CA") == "C"
    assert winner("A", stop_reason="token_limit") is None


def test_spellings_of_one_answer_vote_together(capsys):
    [line] = lines_of(capsys, Path(__file__).with_name("split_vote.jsonl"), "--method", "majority")
    assert (line["answer"], line["correct"]) == ("5", True)
    assert (
        elect("majority", answering(["7", "7", r"\sqrt{8}", r"2\sqrt2", r"\frac{4}{\sqrt{2}}"])).answer == r"\sqrt{8}"
    )
    assert elect("majority", answering(["A", "A", "(B) Blue", "B", "b"])).answer == "(B) Blue"
    assert elect("esc", answering(["5", "5 cm", "5.0", "five", "5cm", *"66666"])).answer == "5"


def test_a_bare_number_does_not_unite_two_units():
    assert elect("majority", answering(["5", "5 m", "5 cm", "6", "6", "6"])).share == 0.5
    assert elect("majority", answering(["5", "5 kg", "5 m", "5 cm", "6", "6", "6"])).answer == "6"


def test_what_is_none_of_the_options_cannot_win():
    options = ["red", "blue"]
    result = elect("rtwi", answering(["green", "green", "C", "C", "A or B", "A or B", "blue"], options=options))
    assert (result.answer, result.share) == ("blue", pytest.approx(1 / 7))
    assert elect("majority", answering(["green"], options=options)).answer is None


def test_share_is_agreement_even_where_the_filter_keeps_one_trace():
    traces = [make_trace([entropy], answer=answer) for entropy, answer in zip((0.1, 1, 2, 3), "ABCD", strict=True)]
    result = elect("rtwi", traces, alpha=1)
    assert (result.answer, len(result.kept), result.weight, result.share) == ("A", 1, 1, 0.25)
    assert elect("rtwi", [*traces, make_trace([3], answer="(a)")], alpha=1).share == 0.4


@pytest.mark.parametrize(("question", "winner"), [("Which two of A-D fit?", "A, C"), ("Rank the bars.", "B")])
def test_letters_vote_as_a_set_only_in_a_multiple_choice(tmp_path, capsys, question, winner):
    row = {"qid": 0, "question": question, "ground_truth": "C, A", "entropy": [0.1], "turn_boundaries": [[0, 0]]}
    answers = ["B", "B", "A, C", "C, A", "C and A"]
    (tmp_path / "t.jsonl").write_text(
        "\n".join(json.dumps(row | {"idx": idx, "pred_answer": answer}) for idx, answer in enumerate(answers))
    )
    [line] = lines_of(capsys, tmp_path / "t.jsonl", "--method", "majority")
    assert (line["answer"], line["correct"]) == (winner, winner != "B")


def test_letters_and_numbers_need_neither_sympy_nor_pint():
    program = """
import subprocess, sys
from rtwi_train.grading import same_answer, same_candidate
subprocess.Popen = None
answers = ["B", "(c)", "A, C", "5", "-0.5", "1/2", r"\\frac{3}{4}", "1,000", "50%", "1e-3", "red"]
assert sum(same_candidate(one, other) for one in answers for other in answers) == len(answers)
assert same_answer("B", "B", [r"\\sqrt{2}", "5 furlongs"]) and not {"sympy", "pint"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_plurality_decides_when_no_kept_trace_has_an_answer():
    result = elect("rtwi", [make_trace([0.1], answer=None), *answering("ABB")], alpha=1)
    assert (result.answer, result.kept) == ("B", [])


@pytest.mark.parametrize(("thinking", "winner"), [(True, "A"), (False, "B")])
def test_tau_follows_the_model_type(thinking, winner):
    turns = {"A": ([1.0], [0.5]), "B": ([0.5], [0.5])}  # A weighs exp(1 / 3 tau), and each B weighs 1
    traces = [make_trace(*turns[each], answer=each, thinking=thinking) for each in "ABB"]
    assert elect("rtwi", traces, alpha=0).answer == winner


@pytest.mark.parametrize(
    ("method", "log_weights"),
    [
        ("rtwi", (0.6 / 1.0, 0.1 / 2.1)),
        ("rtwi-no-w", (0.6, 0.1)),
        ("rtwi-no-leap", (1 / 1.0, 1 / 2.1)),
        ("rtwi-no-vote", (0, 0)),
    ],
)
def test_weights_of_the_ablations(method, log_weights):
    result = elect(method, [make_trace([0.8], [0.2]), make_trace([1.1], [1.0], answer="B")], alpha=0, tau=0.5)
    assert result.weight == pytest.approx(1 / (1 + math.exp((log_weights[1] - log_weights[0]) / 0.5)), abs=1e-5)


def test_the_ablation_without_the_filter_never_aborts():
    traces = [make_trace([0.1], [0.1], answer=each) for each in "AB"] + [make_trace([2.0] * 9, [0.1], answer="B")]
    results = [elect(method, traces, mode="online", warmup=2) for method in ("rtwi", "rtwi-no-filter")]
    assert [(each.answer, each.tokens, each.dropped) for each in results] == [("A", 5, {2: "aborted"}), ("B", 14, {})]


@given(st.lists(st.integers(0, 20).map(lambda n: n / 8), max_size=40), st.integers(1, 8), st.integers(0, 20))
def test_a_turn_is_aborted_at_the_same_token_live_and_replayed(entropies, k, limit):
    prefixes = (sorted(entropies[:count])[-k:] for count in range(k, len(entropies) + 1))
    expected = next((count for count, top in enumerate(prefixes, k) if sum(top) / k > limit / 8), None)
    live = TurnWatch(k, -limit / 8)
    assert next((count for count, each in enumerate(entropies, 1) if live([each])), None) == expected
    assert TurnWatch(k, -limit / 8)(entropies) == expected


@pytest.mark.parametrize(("against", "needed"), [(0, 4), (1, 6), (2, 8), (3, 9)])
def test_asc_stops_at_the_published_counts(against, needed):
    assert elect("asc", answering("B" * against + "A" * 20)).tokens == against + needed


def test_esc_takes_the_first_unanimous_window():
    result = elect("esc", answering("BBBBC" + "CBBBB" + "-----" + "AAAAA" + "BBBBB"))
    assert (result.answer, result.tokens) == ("A", 20)
    result = elect("esc", answering("ABBBB" + "BAAA"))
    assert (result.answer, result.tokens) == ("B", 9)


def test_cisc_weighs_by_response_probability():
    traces = [make_trace([0, 0], answer=a, logprob=[math.log(p)] * 2) for a, p in (("B", 0.3), ("B", 0.4), ("A", 0.9))]
    result = elect("cisc", traces)
    assert (result.answer, result.weight) == ("A", pytest.approx(math.exp(4.5) / sum(map(math.exp, (1.5, 2, 4.5)))))
    assert elect("cisc", traces, mode="online", warmup=2).tokens == 4


def test_self_certainty_gives_borda_points_and_silent_traces_take_ranks():
    traces = [make_trace([0], answer=a, vocab_logprob=[v]) for a, v in (("B", -11), (None, -13), ("A", -14))]
    result = elect("self-certainty", traces)
    assert (result.answer, result.weight) == ("A", pytest.approx(3**0.5 / (3**0.5 + 1)))


def test_deepconf_filters_weighs_and_aborts_on_the_lowest_window():
    confidences = [("A", [9, 9, 7]), ("B", [9, 1, 5]), ("C", [4, 6, 9]), ("B", [9, 5, 3, 9, 9]), ("C", [6])]
    traces = [make_trace([0] * len(c), answer=a, top20_logprob=[-n for n in c]) for a, c in confidences]
    options = {"deepconf_window": 2, "deepconf_keep": 0.5}  # lowest windows: 8, 3, 5, 4 and 6
    offline = elect("deepconf", traces, **options)
    assert (offline.answer, offline.weight, [*offline.dropped]) == ("C", pytest.approx(11 / 19), [1, 3])
    online = elect("deepconf", traces, mode="online", warmup=3, **options)
    assert (online.tokens, online.dropped) == (9 + 3 + 1, {1: "low confidence", 3: "aborted"})


def test_a_live_run_is_not_passed_off_as_whole_traces():
    traces = answering("AA", live={"mode": "online", "budget": 8, "warmup": 2})
    assert elect("rtwi", traces, mode="online", budget=8, warmup=2).answer == "A"
    for method, options in (("majority", {"mode": "online", "budget": 8, "warmup": 2}), ("rtwi", {})):
        with pytest.raises(Unavailable, match="live online run"):
            elect(method, traces, **options)
