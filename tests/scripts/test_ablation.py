"""scripts/ablate.py: its arms, its statistics, and whole ablations of a tiny model."""

import html
import json
import math
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml
from filelock import FileLock
from safetensors.torch import load_file
from transformers import TrainerCallback

from ablation import experiment, runs
from ablation.arms import ARMS
from ablation.curves import mean_curve
from ablation.results import measure
from ablation.tables import AUROCS, difference_rows, mean_interval
from rtwi_train.core.trace_files import read_traces, write_traces
from rtwi_train.demo.toy import Toy
from traces import make_trace

main = runpy.run_path(str(Path(__file__).parents[2] / "scripts/ablate.py"))["main"]


@pytest.mark.parametrize(("count", "t"), [(2, 12.706), (3, 4.303), (5, 2.776), (31, 2.042)])
def test_intervals_follow_the_t_table(count, t):
    values = np.arange(count) ** 2.0
    mean, low, high = mean_interval(np.append(values, math.nan))
    assert mean == pytest.approx(values.mean())
    assert [mean - low, high - mean] == pytest.approx([t * values.std(ddof=1) / count**0.5] * 2, rel=1e-3)


def test_differences_are_paired_by_seed():
    def arm(by_seed):
        names = ("pass@1", "majority", "rtwi")
        return {seed: dict.fromkeys(names, right) | dict.fromkeys(AUROCS) for seed, right in by_seed.items()}

    results = {"none": arm({0: 0.5, 1: 0.7, 2: 0.0}), "default": arm({1: 0.81, 0: 0.59}), "shuffled": arm({1: 1.0})}
    header, *rows = difference_rows(results)
    table = {row[0]: dict(zip(header, row, strict=True)) for row in rows}
    assert list(table) == ["default - none", "default - shuffled", "shuffled - none"]
    assert table["default - none"]["rtwi"] == "+10.0 [-2.7, +22.7]"
    assert table["default - none"]["rtwi errors cut"] == "+25.0 [-6.8, +56.8]"
    assert [table["default - shuffled"][name] for name in ("rtwi", "rtwi errors cut", "auroc_leap")] == [
        "-19.0",
        "-",
        "-",
    ]


def test_auroc_within_questions_ignores_which_questions_are_easy(tmp_path):
    """In both questions the wrong traces are the more reliable and the longer, but the easy one's all rank higher."""
    easy = [("A", 0.2), ("A", 0.2), ("A", 0.2), ("B", 0.1)]
    hard = [("A", 0.9), ("B", 0.8), ("B", 0.8), ("B", 0.8)]
    traces = [
        make_trace([1.0], [entropy] * (1 + (answer == "B")), answer=answer, qid=qid, idx=idx)
        for qid, group in (("easy", easy), ("hard", hard))
        for idx, (answer, entropy) in enumerate(group)
    ]
    with (tmp_path / "traces.jsonl").open("w") as file:
        write_traces(file, traces)
    summary = dict.fromkeys(("pass@1", "majority", "rtwi", "tool_rate", "grounded", "tokens_per_trace"), 0.5)
    result = measure(summary, tmp_path / "traces.jsonl")
    assert (result["auroc_reasoning"], result["auroc_within_reasoning"]) == (9 / 16, 0)
    assert (result["auroc_mining"], result["auroc_length"]) == (0.5, 1)
    assert (result["entropy_mining"], result["entropy_reasoning"]) == pytest.approx((1, 0.5))


def test_curves_average_the_seeds_that_have_a_value():
    histories = [[{"step": 1, "a": 1}, {"step": 2, "a": 4}, {"step": 2}], [{"step": 1, "a": 2}, {"step": 2, "a": None}]]
    assert mean_curve(histories, "a") == [(1, 1.5), (2, 4)]


@pytest.mark.slow
def test_arms_differ_in_their_reward_alone(tmp_path):
    signs = experiment.Experiment(tmp_path, experiment.TASKS["signs"])
    default = signs.checked_config("default").to_dict()
    changes = {
        arm: {name: value for name, value in signs.checked_config(arm).to_dict().items() if value != default[name]}
        for arm in [*ARMS, "leap,leap_weight=0.3"]
    }
    unlabelled = {"shaping": "zoom", "unlabelled": True, "beta": 1, "save_strategy": "steps", "save_steps": 10}
    assert changes == {
        "cold-start": {},
        "default": {},
        "zoom-shuffled": {"shaping": "zoom", "shuffle_reliability": True},
        "oracle": {"shaping": "none", "zoom_box_weight": 2},
        "unlabelled": unlabelled,
        "unlabelled-shuffled": unlabelled | {"shuffle_reliability": True},
        "unlabelled-majority": unlabelled
        | {"vote_method": "majority", "zoom_reasoning_weight": 0, "zoom_leap_weight": 0},
        **{arm: {"shaping": arm} for arm in ("none", "zoom", "shuffled", "bonus")},
        "mining": {"reasoning_weight": 0, "leap_weight": 0},
        "reasoning": {"mining_weight": 0, "leap_weight": 0},
        "leap": {"mining_weight": 0, "reasoning_weight": 0},
        "leap,leap_weight=0.3": {"mining_weight": 0, "reasoning_weight": 0, "leap_weight": 0.3},
    }


@pytest.fixture
def ablate(learner, tmp_path, capsys, monkeypatch):
    """Runs the script on a config of the user's own, and returns its lines."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(learner, tmp_path, dirs_exist_ok=True)
    config = {"model_name_or_path": "model", "data": "questions.jsonl", "max_steps": 2, "learning_rate": 1e-2}
    config |= {"per_device_train_batch_size": 16, "logging_steps": 1, "save_steps": 1, "disable_tqdm": True}
    Path("own.yaml").write_text(yaml.safe_dump(config | {"activation_checkpointing": False}))

    def run(arguments, test="--test-data questions.jsonl"):
        capsys.readouterr()
        main(f"--config own.yaml {test} --budget 4 --seeds 3 --arms none --out out --jsonl {arguments}".split())
        return [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    return run


def refusal(capsys, run, *arguments):
    with pytest.raises(SystemExit) as stop:
        run(*arguments)
    assert stop.value.code == 2
    return capsys.readouterr().err.splitlines()[-1]


def weights(folder):
    return np.concatenate([each.numpy().ravel() for each in load_file(f"{folder}/adapter_model.safetensors").values()])


@pytest.mark.slow
def test_arms_start_alike_and_finished_runs_are_kept(ablate, monkeypatch):
    arms = ["cold-start", "none", "default", "shuffled", "leap,leap_weight=0"]
    lines = ablate(f"--arms {' '.join(arms)}")
    assert [(line["arm"], line["seed"]) for line in lines] == [(arm, 3) for arm in arms]
    summary = json.loads(Path("out/seed-3/default/eval/summary.json").read_text())["default"]
    assert lines[2]["auroc_reasoning"] == pytest.approx(summary["auroc"]["reasoning"], abs=0.02)
    none, default, shuffled, weightless = (weights(f"out/seed-3/{arm}/train") for arm in arms[1:])
    assert np.array_equal(none, weightless)
    assert len({each.tobytes() for each in (none, default, shuffled)}) == 3
    page = Path("out/curves.html").read_text()
    first_chart = json.loads(html.unescape(page.split('data-chart="')[1].partition('"')[0]))
    assert [name for name, points in first_chart["series"] if points] == arms[1:] and "default - shuffled" in page

    monkeypatch.setattr(runs, "RTWITrainer", None)
    monkeypatch.setattr(runs, "evaluate", None)
    assert ablate("--arms shuffled none") == [lines[3], lines[1]]


@pytest.mark.slow
def test_arms_see_only_the_answers_that_they_are_given(ablate, capsys):
    arms = ["none,labelled=0.5", "unlabelled", "unlabelled,labelled=0.5"]
    assert [line["arm"] for line in ablate(f"--arms {' '.join(arms)}")] == arms
    seen = [
        {
            trace.qid: trace.ground_truth
            for trace in read_traces(Path(f"out/seed-3/{arm}/train/traces/step-000000.jsonl"))
        }
        for arm in arms
    ]
    assert seen[0] == {"q1": "A", "q3": "A"}
    assert set(seen[1].values()) == {None}
    assert all(answer == seen[0].get(qid) for qid, answer in seen[2].items())
    assert "unlabelled,labelled=0.5 - none,labelled=0.5" in Path("out/curves.html").read_text()


@pytest.mark.slow
def test_a_run_that_stops_early_is_not_counted_and_goes_on(ablate, capsys, monkeypatch):
    class Stop(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            control.should_training_stop = True

    trainer = runs.RTWITrainer
    monkeypatch.setattr(runs, "RTWITrainer", lambda **given: trainer(**given, callbacks=[Stop]))
    assert "stopped at step 1 of 2" in refusal(capsys, ablate, "--arms shuffled")
    [resumed] = ablate("--arms shuffled")  # one step a command is enough only from the checkpoint
    monkeypatch.setattr(runs, "RTWITrainer", trainer)
    [unbroken] = ablate("--arms shuffled --out other")
    assert weights("out/seed-3/shuffled/train") == pytest.approx(weights("other/seed-3/shuffled/train"), abs=1e-6)
    assert resumed["pass@1"] == unbroken["pass@1"]


@pytest.mark.slow
def test_other_settings_never_join_an_ablation(ablate, capsys):
    ablate("--use_peft false")
    assert json.loads(Path("out/seed-3/none/eval/run.json").read_text())["shared"]["model"].endswith("none/train")
    for change, name in (("--max_steps 3", "max_steps"), ("--budget 2", "budget"), ("--leap_weight 0", "leap_weight")):
        assert f"{name} was" in refusal(capsys, ablate, f"--use_peft false --seeds 4 {change}")
    with FileLock("out/seed-3/.lock"):
        assert "another ablation" in refusal(capsys, ablate, "--use_peft false")
    Path("questions.jsonl").write_text(Path("questions.jsonl").read_text().replace("What is it?", "What?"))
    shutil.copy("out/seed-3/none/train/model.safetensors", "model")
    message = refusal(capsys, ablate, "--use_peft false")
    assert all(f"{name} was" in message for name in ("cold start", "training questions", "test questions"))


@pytest.mark.slow
def test_bad_input_is_refused_before_any_work(ablate, capsys):
    for arguments, message in {
        "--arms none best": "unknown arm 'best'",
        "--arms none default,max_steps=9": "cannot read 'max_steps=9'",
        "--arms none default,reliability_k=0": "reliability_k must be",
        "--arms cold-start,leap_weight=1": "takes no options",
        "--arms unlabelled,labelled=5": "labelled must be a fraction",
        "--seeds -1": "invalid seed",
        "--seed 1": "--seed is set for each run",
        "--lerning_rate 1": "lerning_rate",
        "--test-data missing.jsonl": "missing.jsonl",
        "--config missing.yaml": "missing.yaml",
        "--out model": "holds no ablation",
    }.items():
        assert message in refusal(capsys, ablate, arguments)
    assert "needs --test-data" in refusal(capsys, ablate, "", "")
    assert not Path("out").exists()


@pytest.mark.slow
def test_files_of_the_user_are_never_replaced_or_deleted(ablate, capsys):
    Path("out").mkdir()
    Path("out/ablation.json").write_text('{"mine": 1}')
    assert "ablation.json already exists" in refusal(capsys, ablate, "")
    Path("out/ablation.json").unlink()
    ablate("--arms cold-start")
    Path("out/seed-3/none/eval").mkdir(parents=True)
    for path in (Path("out/curves.html"), Path("out/seed-3/none/eval/summary.json")):
        path.write_text("mine")
        assert f"{path} already exists" in refusal(capsys, ablate, "")
        assert path.read_text() == "mine" and not Path("out/seed-3/none/train").exists()
        path.unlink()
    Path("out/seed-3/none/train").mkdir()
    Path("out/seed-3/none/train/notes.txt").write_text("mine")
    ablate("")
    assert [path.read_text() for path in Path("out/seed-3/none").rglob("notes.txt")] == ["mine"]


@pytest.mark.slow
@pytest.mark.parametrize(("task", "shared_seed", "cold_starts"), [("signs", None, 2), ("pairs", 5, 1)])
def test_a_built_in_task_gives_arms_one_cold_start(task, shared_seed, cold_starts, tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(experiment.TASKS, task, Toy(task, 1, grpo_steps=50, cold_start_seed=shared_seed))
    monkeypatch.setattr(experiment, "TEST_QUESTIONS", 2)
    shared = [*f"--task {task} --budget 2 --max_steps 1 --per_device_train_batch_size 8 --out".split(), str(tmp_path)]
    main([*shared, "--arms", "cold-start", "none", "--seeds", "7"])
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[:4] for line in lines[:2]] == [["arm", arm, "seed", "7"] for arm in ("cold-start", "none")]
    assert json.loads((tmp_path / "seed-7/none/training.json").read_text())[-1]["step"] == 1
    main([*shared, "--arms", "cold-start", "--seeds", "8"])
    manifests = [json.loads(path.read_text()) for path in sorted(tmp_path.glob("seed-*/*/eval/run.json"))]
    tests = [manifest["shared"] | {"questions": manifest["questions"]} for manifest in manifests]
    assert tests[0] == tests[1] and tests[1]["questions"] != tests[2]["questions"]
    assert len({test["weights"] for test in tests}) == cold_starts
