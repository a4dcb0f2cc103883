import json
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from traces import make_trace

from rtwi_train.cli import main
from rtwi_train.evaluation.metrics import auroc, wilson_interval
from rtwi_train.reliability import Stages
from rtwi_train.voting import VoteOptions, majority, rtwi
from rtwi_train.voting.rtwi import Calibration

VECTORS = Path(__file__).parent / "rtwi-vectors"
KEEP_ALL = VoteOptions(alpha=0)


def test_the_command_reproduces_the_authors_results_without_torch():
    program = "import sys; from rtwi_train.cli import main; main(); assert 'torch' not in sys.modules"
    arguments = ["vote", VECTORS / "traces.jsonl", "--mode", "offline", "--method", "rtwi", "--tau", "0.1", "--jsonl"]
    output = subprocess.run([sys.executable, "-c", program, *arguments], check=True, capture_output=True).stdout
    expected = [json.loads(line) for line in (VECTORS / "expected.jsonl").read_text().splitlines()]
    assert len(expected) == 48
    for ours, theirs in zip(map(json.loads, output.splitlines()), expected, strict=True):
        assert ours["qid"] == theirs["qid"]
        for name, value in theirs["offline"].items():
            assert ours[name] == (pytest.approx(value, abs=1e-6) if name.startswith("eta") else value)
        if theirs["online"]:
            assert ours["tokens"] == ours["tokens_full"] == theirs["online"]["tokens_full"]


def test_the_order_of_lines_does_not_matter(tmp_path, capsys):
    lines = (VECTORS / "traces.jsonl").read_text().splitlines()[:160]
    outputs = []
    for ordered in (lines, random.Random(0).sample(lines, len(lines))):
        (tmp_path / "t.jsonl").write_text("\n".join(ordered))
        main(["vote", str(tmp_path / "t.jsonl"), "--jsonl"])
        outputs.append(sorted(capsys.readouterr().out.splitlines()))
    assert outputs[0] == outputs[1]
    assert len(outputs[0]) == 10


def test_near_certain_traces_do_not_overflow():
    group = [make_trace([2.0], [0.1], answer="C"), make_trace([2e-6], answer="B"), make_trace([1e-6], answer="A")]
    assert rtwi(group, VoteOptions(alpha=0, tau=0.1)).answer == "A"


def test_without_tool_use_the_reasoning_threshold_stands_in():
    calibration = Calibration.fit([Stages.of(make_trace([value])) for value in (0.2, 0.4, 0.6)], 0.5)
    assert (calibration.k, calibration.eta_mining) == (32, None)
    assert calibration.keeps(Stages.of(make_trace([0.3], [0.1])))
    assert not calibration.keeps(Stages.of(make_trace([0.5], [0.1])))


@pytest.mark.parametrize("method", [rtwi, majority])
def test_who_votes(method):
    def winner(*answers, **fields):
        return method([make_trace([0.5], answer=answer, **fields) for answer in answers], KEEP_ALL).answer

    assert winner("7", "7", "0.5", "1/2", r"\frac{1}{2}") == "0.5"
    assert winner("C", "b", "(B)") == "b"
    assert winner("A", "red", "B", options=["blue", "red"]) == "red"
    assert winner(None, None, "C", "A") == "C"
    assert winner("A", stop_reason="token_limit") is None


def test_the_plurality_decides_when_no_kept_trace_has_an_answer():
    group = [make_trace([0.1], answer=None), *(make_trace([0.9], answer=answer) for answer in "ABB")]
    vote = rtwi(group, VoteOptions(alpha=1))
    assert (vote.answer, vote.details["kept"]) == ("B", [])


@pytest.mark.parametrize(("thinking", "winner"), [(True, "A"), (False, "B")])
def test_tau_follows_the_model_type(thinking, winner):
    turns = {"A": ([1.0], [0.5]), "B": ([0.5], [0.5])}  # A weighs exp(1 / 3 tau), and each B weighs 1
    assert rtwi([make_trace(*turns[each], answer=each, thinking=thinking) for each in "ABB"], KEEP_ALL).answer == winner


def test_auroc_counts_pairs():
    rng = np.random.default_rng(0)
    scores, correct = rng.integers(0, 5, 60).astype(float), rng.random(60) < 0.4
    pairs = [(right > wrong) + (right == wrong) / 2 for right in scores[correct] for wrong in scores[~correct]]
    assert auroc(np.append(scores, np.nan), np.append(correct, True)) == pytest.approx(np.mean(pairs))
    assert np.isnan(auroc(scores, np.ones(60, dtype=bool)))


def test_wilson_interval():
    assert wilson_interval(0.5, 100) == pytest.approx([0.4038, 0.5962], abs=1e-4)
    assert wilson_interval(0.0, 10) == pytest.approx([0, 0.2775], abs=1e-4)
