import threading
import time
from dataclasses import replace

import pytest

import tiny
from rtwi_train import InputError, RTWIConfig, RTWITrainer
from rtwi_train.grading import is_correct
from rtwi_train.grading.judge import Judge, judge_for, read_verdict
from traces import make_trace

TRUTH = "The man wears a red hat."


def answering(*answers):
    return [make_trace([0.1], answer=answer, idx=n, ground_truth=TRUTH) for n, answer in enumerate(answers)]


def test_each_distinct_answer_is_asked_once(judge_server, monkeypatch):
    monkeypatch.setenv("RTWI_JUDGE_API_KEY", "secret")
    judge = Judge(judge_server.url, "any")
    for _ in range(2):
        judge.grade(traces := answering("red hat", "cap", "red hat", None, TRUTH.upper()))
        assert [is_correct(trace) for trace in traces] == [True, False, True, False, True]
    assert sorted(judge_server.asked) == ["cap", "red hat"]
    assert {headers["Authorization"] for headers in judge_server.headers} == {"Bearer secret"}


@pytest.mark.parametrize("key", ["", "secret"])
def test_nothing_that_was_meant_for_openai_is_sent(judge_server, monkeypatch, key):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "private")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Team: private\nAuthorization: Bearer private\nUser-Agent: private")
    monkeypatch.setenv("RTWI_JUDGE_API_KEY", key)
    Judge(judge_server.url, "any").check()
    assert "private" not in "".join(map(str, judge_server.headers))
    assert {headers["Authorization"] for headers in judge_server.headers} == {f"Bearer {key}" if key else None}


def test_it_waits_as_long_as_the_server_asks(judge_server):
    judge_server.retry_after, times = "0.8", []  # the client's own first pause is at most 0.5 s
    judge_server.interfere = lambda candidate: times.append(time.monotonic()) or (len(times) == 1 and 429)
    Judge(judge_server.url, "any").grade(traces := answering("hat"))
    assert traces[0].verdict == "right" and times[1] - times[0] >= 0.8


def test_the_temperature_is_dropped_only_for_a_server_that_rejects_it(judge_server):
    judge = Judge(judge_server.url, "any")
    judge_server.interfere = lambda candidate: candidate == "too long" and 400
    for answer in ("too long", "red"):
        judge.grade(answering(answer))
    assert judge_server.bodies[-1]["temperature"] == 0

    judge_server.bodies.clear()
    judge_server.interfere = lambda candidate: "temperature" in judge_server.bodies[-1] and 400
    judge.check()
    assert ["temperature" in body for body in judge_server.bodies] == [True, False, False, False, False]


@pytest.mark.parametrize(
    ("reply", "verdict"),
    [
        ("**Yes**", True),
        ("Yes, there is no difference.", True),
        ("No doubt about it: yes.", True),
        ("The candidate means the same.\n\nVerdict: YES", True),
        ('{"verdict": "no"}', False),
        ("\\boxed{\\text{no}}", False),
        ("Yes, both name a colour. But the colours differ.\nFinal answer: no", False),
        ('The candidate says "yes", and the reference denies it, so no.', False),
        ("<think>No. Wait.</think>\nYes", True),
        ("<think>Yes.", None),
        ("Yes, or maybe not: no.", None),
        ("I cannot say yes or no.", None),
        ("No image was given.", None),
        ("", None),
    ],
)
def test_the_verdict_is_read_from_the_whole_reply(reply, verdict):
    assert read_verdict(reply) is verdict


def test_an_unclear_reply_gets_a_reminder(judge_server):
    judge_server.interfere = lambda candidate: len(judge_server.bodies[-1]["messages"]) == 2 and "They match."
    Judge(judge_server.url, "any").grade(traces := answering("hat", "cap"))
    assert [trace.verdict for trace in traces] == ["right", "wrong"]


@pytest.mark.parametrize(("reply", "cause"), [("yes", "'yellow' matches"), ("no", "'blue' does not match")])
def test_a_judge_that_always_says_the_same_is_refused(judge_server, reply, cause):
    judge_server.interfere = lambda candidate: reply
    with pytest.raises(InputError, match=cause):
        judge_for([], judge_server.url, "any", "--judge-")


def test_a_lost_connection_is_named(judge_server, monkeypatch):
    monkeypatch.setattr("rtwi_train.grading.judge.RETRIES", 0)
    judge_server.finish_request = lambda connection, address: None  # hangs up at once
    with pytest.raises(InputError, match="does not work: no reply"):
        judge_for([], judge_server.url, "any", "--judge-")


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
    with pytest.raises(InputError, match=r"judge failed.* for 5 batches"):
        dead.train()
    assert [entry["judge/failure_rate"] for entry in dead.state.log_history] == [1] * 4


def test_a_failed_verdict_gives_its_whole_group_no_advantage_and_no_biased_figure(judge_server, folders, tmp_path):
    """The exact matches need no judge. Compared with the unanswered trace alone, they would be paid."""
    questions = [replace(question, answer="A", free_text=True) for question in tiny.questions(2)]
    options = {**tiny.SETTINGS, **tiny.STEP, "judge_url": judge_server.url, "judge_model": "any"}
    trainer = tiny.ScriptedTrainer(folders["qwen"], RTWIConfig(output_dir=str(tmp_path), **options), questions)
    trainer.task.judge.grade = lambda traces: [
        setattr(t.scoring, "verdict", "failed") for t in traces if t.answer == "B"
    ]
    tiny.wake_lora(trainer.model)
    assert not any(change.any() for change in tiny.update_of(trainer).values())
    log = trainer.state.log_history[0]
    assert log["judge/failure_rate"] == 1 and not log.keys() & {"reward", "rewards/correctness/mean", "auroc/leap"}
