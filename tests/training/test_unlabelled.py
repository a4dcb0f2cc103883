"""Training on rows without an answer: the options, the mixture, and the guards."""

import json
from collections import Counter
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.torch import load_file

import tiny
from rtwi_train import InputError, RTAPConfig, RTWIConfig
from rtwi_train.cli import main
from rtwi_train.core.trace_files import read_traces
from rtwi_train.data.withholding import withhold_answers
from rtwi_train.training.collapse import COLLAPSED, HEALTHY, WINDOW, Sighting, Windows
from rtwi_train.training.signal import Products, Signal
from rtwi_train.training.task import Task
from traces import make_trace

slow = pytest.mark.slow


def signal_of(groups, slope, rng):
    signal = Signal()
    for _ in range(groups):
        places = rng.uniform(-1, 1, 8)
        chance = rng.uniform(0.3, 0.7) + slope * places  # questions differ in how hard they are
        signal.add(Products.of(places, 1.0 * (rng.random(8) < chance)))
    return signal


def test_the_slope_is_found_and_fades_to_nothing_without_a_signal():
    rng = np.random.default_rng(0)
    assert signal_of(600, 0.3, rng).slope == pytest.approx(0.3, abs=0.04)
    assert signal_of(600, -0.3, rng).slope == 0
    assert sum(signal_of(60, 0, rng).slope == 0 for _ in range(40)) >= 37
    fading = signal_of(300, 0.3, rng)
    for _ in range(2000):
        fading.add(Products.of(rng.uniform(-1, 1, 8), 1.0 * (rng.random(8) < 0.5)))
    assert fading.slope < 0.02


def window(rng, answers=(0.25,) * 4, doubt=1.0, tool_rate=0.9):
    chosen = rng.choice(len(answers), WINDOW, p=answers)
    return [Sighting(str(answer), [*doubt * rng.gamma(2, 0.5, 2)], rng.binomial(8, tool_rate) / 8) for answer in chosen]


@pytest.mark.parametrize(
    ("change", "seen"),
    [({"answers": (0.95, 0.05)}, "commonest answer"), ({"doubt": 0.1}, "doubt"), ({"tool_rate": 0.1}, "call a tool")],
)
def test_each_kind_of_collapse_is_seen(change, seen):
    rng, windows = np.random.default_rng(0), Windows()
    assert not windows.add(window(rng)[1:])
    assert windows.add(window(rng)[:1])
    windows.add(window(rng, **change))
    [fault] = windows.fallen_below(COLLAPSED)
    assert seen in fault


@pytest.mark.parametrize("steady", [{}, {"answers": (0.75, 0.25)}, {"answers": (0.97, 0.03)}, {"tool_rate": 0.01}])
def test_a_steady_run_never_counts_as_collapsed(steady):
    rng, windows = np.random.default_rng(0), Windows()
    for _ in range(40):
        windows.add(window(rng, **steady))
        assert not windows.fallen_below(COLLAPSED if steady else HEALTHY)


def test_few_labelled_rows_fill_their_share_of_the_batches():
    def mixed(share):
        task = Task(RTWIConfig(unlabelled=True, labelled_share=share), "signs:count=800,labelled=0.05", ())
        batches = [task.mix(task.questions[at : at + 4], at) for at in range(0, 800, 4)]
        assert batches == [task.mix(task.questions[at : at + 4], at) for at in range(0, 800, 4)]
        assert all(len({question.id for question in batch}) == 4 for batch in batches)
        return Counter(bool(question.answer) for batch in batches for question in batch)[True] / 800

    assert (mixed(0.5), mixed(0.2), mixed(0)) == (pytest.approx(0.5, abs=0.05), pytest.approx(0.2, abs=0.05), 0.05)


@pytest.mark.parametrize(
    ("options", "data", "message"),
    [
        ({}, "signs:labelled=0.9", "set unlabelled: true"),
        ({}, [{"image": tiny.noise(8, 8), "question": "?"}], "set unlabelled: true"),
        ({"unlabelled": True}, "signs:count=8", "every row of the data has an answer"),
        ({"unlabelled": True, "tool_weight": 1}, "signs:labelled=0", "tool_weight needs rows with an answer"),
        ({"unlabelled": True, "zoom_box_weight": 1}, "signs:labelled=0", "zoom_box_weight needs rows with boxes"),
        ({"unlabelled": True, "eval_data": "signs:labelled=0"}, "signs:labelled=0", "rows without an answer"),
        ({"unlabelled": True, "columns": ["answer=gt"]}, "signs:labelled=0", "no row has an answer there"),
        ({"unlabelled": True, "importance_sampling_level": "sequence"}, "signs", "its trace's mean advantage"),
        ({"zoom_vote_weight": 2}, "signs", "zoom_vote_weight needs unlabelled"),
        ({"kl_on": "answers"}, "signs", "kl_on needs beta above 0"),
        ({"kl_on": "unlabelled_answers", "beta": 1}, "signs", "kl_on needs unlabelled"),
        ({"shaping": "zoom", "leap_weight": 0.2}, "signs", "leap_weight needs shaping"),
        ({"shaping": "none", "zoom_value_weight": 1}, "signs", "zoom_value_weight needs shaping"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_refused(options, data, message):
    with pytest.raises(InputError, match=message):
        Task(RTWIConfig(**options), data, ())


def test_the_default_shaping():
    assert [RTWIConfig(unlabelled=unlabelled).shaping for unlabelled in (False, True)] == ["agreement", "zoom"]


def test_a_refill_keeps_the_kind_of_row_and_ignores_small_differences_between_zooms():
    task = Task(RTWIConfig(unlabelled=True, max_refills=1), "signs:count=40,labelled=0.25", ())

    def group(question, **pay):
        return [SimpleNamespace(trace=make_trace([1], [1], qid=question.id, ground_truth=question.answer, **pay))]

    asked = [task.questions[at] for at in (3, 0, 1)]
    drawn = [group(question, advantage=0, zoom_advantage=pay) for question, pay in zip(asked, (1, 1, 0), strict=True)]
    kept = task.refill(drawn, asked, lambda fresh: [group(question, advantage=1) for question in fresh])
    assert [new is old for new, old in zip(kept, drawn, strict=True)] == [False, True, False]
    assert [bool(row.trace.ground_truth) for [row] in kept] == [True, False, False]


@slow
def test_a_run_without_tools_has_nothing_to_pay(folders, tmp_path):
    with pytest.raises(InputError, match="this run has no tools"):
        tiny.sampling_trainer(
            folders["qwen"], tmp_path, withhold_answers(tiny.questions()), (), unlabelled=True, zoom=False
        )


def test_rtap_needs_answers():
    with pytest.raises(InputError, match="cannot go with unlabelled"):
        RTAPConfig(unlabelled=True)


@slow
def test_a_file_with_some_answers_through_the_command(learner, tmp_path, capsys):
    rows = [json.loads(line) for line in (learner / "questions.jsonl").read_text().splitlines()]
    cells = [f"{learner / row['image']},{row['question']},{'A' * (row['id'] == 'q0')}" for row in rows]
    (tmp_path / "rows.csv").write_text("\n".join(["image,question,answer", *cells]))
    command = f"train --model_name_or_path {learner}/model --data {tmp_path}/rows.csv --output_dir {tmp_path}/run"
    command += " --max_steps 1 --per_device_train_batch_size 32 --logging_steps 1 --grader anls"
    with pytest.raises(SystemExit):
        main(command.split())
    assert "line 3: no answer" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        main([*command.split(), "--unlabelled", "--dry_run"])
    assert "All checks passed" in capsys.readouterr().out
    main([*command.split(), "--unlabelled"])
    assert "3 of 4 rows have no answer" in capsys.readouterr().err
    traces = list(read_traces(tmp_path / "run" / "traces" / "step-000000.jsonl"))
    without = [trace for trace in traces if trace.ground_truth is None]
    assert (len(traces), len(without)) == (32, 24)
    assert all(trace.advantage == 0 and trace.credit is None for trace in without)
    assert any(trace.zoom_advantage for trace in without)
    log = json.loads((tmp_path / "run" / "trainer_state.json").read_text())["log_history"][0]
    assert {"zoom_reward", "kl", "rewards/zoom_vote/mean", "rewards/correctness/mean"} <= log.keys()


@pytest.fixture
def collapsing(folders, tmp_path, monkeypatch):
    monkeypatch.setattr("rtwi_train.training.collapse.WINDOW", 2)  # a step's questions

    def trainer(out="run", **options):
        options = {**tiny.SETTINGS, **tiny.STEP, "max_steps": 8, "save_strategy": "steps", "save_steps": 1, **options}
        args = RTWIConfig(output_dir=str(tmp_path / out), unlabelled=True, **options)
        return tiny.CollapsingTrainer(folders["qwen"], args, withhold_answers(tiny.questions(2)))

    return trainer


def result_of(trainer, *resume):
    trainer.train(*resume)
    trainer.save_model()
    return adapter(trainer.args.output_dir)


def adapter(*folder):
    return load_file(Path(*folder, "adapter_model.safetensors"))


@slow
def test_a_collapsed_run_stops_and_keeps_the_last_healthy_checkpoint(collapsing, tmp_path, capsys):
    trainer = collapsing(save_total_limit=1)
    result = result_of(trainer)
    assert trainer.state.global_step == 6
    assert "collapsed by step 6: the share of traces that call a tool fell from 0.75 to 0" in capsys.readouterr().err
    # The weights of step 4 sampled the last healthy batch.
    tiny.assert_close(result, adapter(tmp_path, "run", "checkpoint-4"), 0)
    with pytest.raises(AssertionError):
        tiny.assert_close(result, adapter(tmp_path, "run", "checkpoint-6"))


@slow
def test_a_resumed_run_remembers_how_it_started(collapsing, tmp_path):
    collapsing(max_steps=5).train()
    healthy = adapter(tmp_path, "run", "checkpoint-4")
    for _ in ("it collapses in its last step", "the command is run again"):
        tiny.assert_close(result_of(collapsing(max_steps=6), "latest"), healthy, 0)
    tiny.assert_close(result_of(collapsing("branch"), str(tmp_path / "run" / "checkpoint-5")), healthy, 0)
    tiny.write_questions(tmp_path / "held.jsonl", tiny.questions(1))
    going_on = collapsing(stop_on_collapse=False, eval_data=str(tmp_path / "held.jsonl"), eval_budget=1)
    going_on.evaluate = lambda **_: {"eval_rtwi": 0}
    going_on.train("latest")
    assert going_on.state.global_step == 8


@slow
@pytest.mark.parametrize(
    ("scores", "kept"),
    [([1, 2, 5, 3, 2, 1, 0], 2), ([1, 2, 5, 3, 2, 1, 9], 2), ([9, 2, 3, 3, 2, 4, 0], 4)],
    ids=["the best", "not the collapsed step itself", "not one that is worse than the start"],
)
def test_the_best_checkpoint_by_eval_data_comes_first(collapsing, tmp_path, scores, kept):
    tiny.write_questions(tmp_path / "held.jsonl", tiny.questions(1))
    trainer = collapsing(eval_data=str(tmp_path / "held.jsonl"), eval_steps=1, save_steps=2, max_turn_tokens=200)
    trainer.evaluate = lambda **_: trainer.report_evaluation({"eval_rtwi": scores[trainer.state.global_step]})
    tiny.assert_close(result_of(trainer), adapter(tmp_path, "run", f"checkpoint-{kept}"), 0)


@slow
def test_without_a_healthy_checkpoint_nothing_is_saved(collapsing, tmp_path):
    with pytest.raises(InputError, match="the model that the run started from is the one to keep"):
        result_of(collapsing(save_strategy="no"))
    assert not list((tmp_path / "run").glob("*.safetensors"))


@slow
def test_a_run_says_when_reliability_tells_nothing(folders, tmp_path, monkeypatch):
    monkeypatch.setattr("rtwi_train.training.guard.ENOUGH_GROUPS", 2)
    with pytest.warns(UserWarning, match="does not tell right traces from wrong ones"):
        tiny.scripted_trainer(folders["qwen"], tmp_path, shaping="zoom").train()


@slow
def test_the_slope_is_learnt_paid_and_resumed(learner, tmp_path, monkeypatch):
    monkeypatch.setattr("rtwi_train.training.signal.Signal.slope", property(lambda signal: signal.xx / 100))
    asked = [replace(question, image=tiny.noise(128, 128, n)) for n, question in enumerate(tiny.questions(2))]
    options = {"shaping": "zoom", "max_steps": 3, "save_strategy": "steps", "save_steps": 2, "trace_steps": 1}
    options |= {"max_turn_tokens": 24, "max_pixels": 64 * 64}
    unbroken, resumed = (
        tiny.sampling_trainer(str(learner / "model"), tmp_path / n, asked, (), **options) for n in "ab"
    )
    unbroken.train()
    first, last = (read_traces(tmp_path / "a" / "traces" / f"step-00000{step}.jsonl") for step in (0, 2))
    assert not any(trace.rewards["zoom_value"] for trace in first)
    assert any(trace.rewards["zoom_value"] for trace in last)
    resumed.train(str(tmp_path / "a" / "checkpoint-2"))
    tiny.assert_close(tiny.trainable(resumed.model), tiny.trainable(unbroken.model), 0)
