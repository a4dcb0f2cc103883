import threading
from dataclasses import replace

import pytest

import tiny
from rtwi_train import InputError, RTWIConfig, RTWITrainer
from rtwi_train.grading import is_correct
from rtwi_train.grading.judge import Judge
from rtwi_train.metrics.measures import Group
from rtwi_train.metrics.tally import Tally
from rtwi_train.rtwi.rewards import Reward
from rtwi_train.rtwi.voting import VoteOptions
from traces import make_trace

TRUTH = "The man wears a red hat."


def answering(*answers):
    return [replace(make_trace([0.1], answer=answer, idx=n), ground_truth=TRUTH) for n, answer in enumerate(answers)]


def test_each_distinct_answer_is_asked_once(judge_server, monkeypatch):
    monkeypatch.setenv("RTWI_JUDGE_API_KEY", "secret")
    judge = Judge(judge_server.url, "any")
    for _ in range(2):
        judge.grade(traces := answering("red hat", "cap", "red hat", None, TRUTH.upper()))
        assert [is_correct(trace) for trace in traces] == [True, False, True, False, True]
    assert sorted(judge_server.asked) == ["cap", "red hat"]
    assert judge_server.keys == {"Bearer secret"}


def test_requests_are_concurrent(judge_server):
    together = threading.Barrier(8, timeout=20)
    judge_server.interfere = lambda candidate: together.wait() * 0
    Judge(judge_server.url, "any").grade(traces := answering(*(f"hat {n}" for n in range(8))))
    assert {trace.verdict for trace in traces} == {"wrong"}


@pytest.mark.parametrize("fault", [500, 429, "It depends.", {"not": "text"}], ids=str)
def test_a_failure_is_retried_and_never_counts_as_wrong(judge_server, fault):
    flaky = [fault]
    judge_server.interfere = lambda candidate: (
        fault if candidate == "man" else candidate == "hat" and flaky and flaky.pop()
    )
    judge = Judge(judge_server.url, "any")
    judge.grade(traces := answering("man", "hat", "cap"))
    assert [is_correct(trace) for trace in traces] == [None, True, False]
    Reward(shaping="none").assign(traces)
    assert [trace.advantage for trace in traces] == [0, 0.5, -0.5]
    tally = Tally(VoteOptions(), ["majority"])
    tally.add(Group(traces))
    summary = tally.summary()
    assert (summary["pass@1"], summary["ungraded"], "majority" in summary) == (0.5, 1, False)

    judge_server.interfere = lambda candidate: None
    judge.grade(traces)
    assert is_correct(traces[0])


def test_training_on_free_text_stops_at_the_start_without_a_working_judge(judge_server, tmp_path):
    questions = [replace(question, answer=TRUTH) for question in tiny.questions(1)]
    judge_server.interfere = lambda candidate: 401
    for options, cause in (
        ({}, "1 of 1 answers are free text.*--judge_url"),
        ({"judge_url": judge_server.url}, "needs --judge_model"),
        ({"judge_url": judge_server.url, "judge_model": "any"}, "HTTP 401; set RTWI_JUDGE_API_KEY"),
        ({"judge_url": judge_server.url + "?key=1", "judge_model": "any"}, "cannot hold a user or a query"),
        ({"judge_url": "none"}, "cannot load the model"),
    ):
        with pytest.raises(InputError, match=cause):
            RTWITrainer(str(tmp_path), RTWIConfig(output_dir=str(tmp_path), **options), questions)


def test_the_judge_gives_the_reward_and_a_dead_one_stops_the_run(judge_server, folders, tmp_path):
    questions = [replace(question, answer="just a cat") for question in tiny.questions(2)]  # contains "A", not "B"
    options = {**tiny.SETTINGS, **tiny.STEP, "judge_url": judge_server.url, "judge_model": "any"}
    alive, dead = (
        tiny.ScriptedTrainer(
            folders["qwen"], RTWIConfig(output_dir=str(tmp_path), **{**options, "max_steps": n}), questions
        )
        for n in (1, 9)
    )
    alive.train()
    assert alive.state.log_history[0]["rewards/correctness/mean"] == 0.5
    judge_server.interfere = lambda candidate: 503
    with pytest.raises(InputError, match="no verdict for 5 batches"):
        dead.train()
    assert [entry["judge/failure_rate"] for entry in dead.state.log_history] == [1] * 4
