"""Whole runs: logs, saved files, resuming, and the commands."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import torch
import yaml
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText, GenerationConfig

from rtwi_train import InputError, RTWIConfig, RTWITrainer
from rtwi_train.cli import main
from rtwi_train.settings import Settings, load_settings, save_settings
from rtwi_train.trace import read_traces

ROOT = Path(__file__).parents[1]


def variety(group):
    """Gives a random model something to learn."""
    return [sum(trace.token_ids) % 5 for trace in group]


def sampling_trainer(folder, out, **options):
    args = RTWIConfig(output_dir=str(out), **{**tiny.SETTINGS, **tiny.STEP, "max_turn_tokens": 5, **options})
    return RTWITrainer(folder, args, tiny.questions(6), reward_terms=[variety])


def test_logs_and_saved_groups(folders, tmp_path):
    trainer = tiny.scripted_trainer(folders["qwen"], tmp_path, 2, ["q1"], max_steps=3, trace_steps=2, trace_groups=1)
    trainer.train()
    log = trainer.state.log_history[0]
    assert (log["rewards/correctness/mean"], log["rewards/tool/mean"]) == (6 / 8, 3 / 8)
    assert (log["tools/rate"], log["tools/errors"], log["unanimous_groups"]) == (0.5, 0.25, 0.5)
    traces = [episode.trace for group in trainer.sample_groups(trainer.questions) for episode in group]
    last_turns = [trace.entropy[trace.turn_boundaries[-1][0] :] for trace in traces]
    assert log["reasoning/length"] == pytest.approx(sum(map(len, last_turns)) / 8)
    assert log["reasoning/entropy"] == pytest.approx(sum(sum(turn) / len(turn) for turn in last_turns) / 8)
    for name in ("mining", "reasoning", "leap"):
        assert 0 <= log[f"auroc/{name}"] <= 1
        assert f"rewards/{name}/mean" in log
    assert sorted(path.name for path in (tmp_path / "traces").iterdir()) == ["step-000000.jsonl", "step-000002.jsonl"]
    saved = list(read_traces(tmp_path / "traces" / "step-000002.jsonl"))
    assert [(trace.rewards["correctness"], trace.advantage > 0) for trace in saved] == [(1, True), (0, False)] * 2


def test_the_models_own_top_k_is_ignored(folders, tmp_path):
    model = AutoModelForImageTextToText.from_pretrained(folders["qwen"])
    model.generation_config = GenerationConfig(do_sample=True, top_k=1, top_p=0.01)
    [group] = sampling_trainer(model, tmp_path).sample_groups(tiny.questions(1))
    assert len({episode.trace.token_ids[0] for episode in group}) > 1


def test_truncated_traces_can_be_masked(folders, tmp_path):
    for masked in (False, True):
        trainer = sampling_trainer(folders["qwen"], tmp_path, max_turn_tokens=1, mask_truncated_completions=masked)
        changed = any(change.any() for change in tiny.update_of(trainer).values())
        assert trainer.state.log_history[0]["completions/clipped_ratio"] == 1
        assert changed != masked


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"gradient_accumulation_steps": 3, "beta": 0.1}, {"num_iterations": 2}], ids=str
)
def test_a_resumed_run_ends_where_an_unbroken_one_does(folders, tmp_path, options):
    options = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2, "optim": "adamw_torch", **options}
    options |= {"learning_rate": 0.01, "shuffle_dataset": True}
    unbroken = sampling_trainer(folders["qwen"], tmp_path / "a", **options)
    assert any(change.any() for change in tiny.update_of(unbroken).values())
    resumed = sampling_trainer(folders["qwen"], tmp_path / "b", **options)
    resumed.train(str(tmp_path / "a" / "checkpoint-2"))
    tiny.assert_close(tiny.trainable(resumed.model), tiny.trainable(unbroken.model), 0)
    assert load_settings(str(tmp_path / "a" / "checkpoint-2"), tool_names=["image_zoom_in_tool"]).max_turn_tokens == 5
    with pytest.raises(InputError, match="already holds a run"):
        sampling_trainer(folders["qwen"], tmp_path / "a", **options).train()


def test_resuming_needs_a_whole_checkpoint_of_the_same_run(folders, tmp_path):
    for name in "ab":
        sampling_trainer(folders["qwen"], tmp_path / name, save_strategy="steps", save_steps=1).train()
    (tmp_path / "a/checkpoint-7").mkdir()
    for resume, options, cause in (
        (tmp_path / "a/checkpoint-7", {}, "not a whole checkpoint"),
        (tmp_path / "b/checkpoint-1", {}, "already holds a run"),
        ("latest", {"max_turns": 2}, "checkpoint-1 was trained with max_turns 4"),
    ):
        with pytest.raises(InputError, match=cause):
            sampling_trainer(folders["qwen"], tmp_path / "a", **options).train(str(resume))
    assert sampling_trainer(folders["qwen"], tmp_path / "a", max_steps=2).train("latest").global_step == 2


def test_settings_name_the_tools_that_they_need(tmp_path):
    save_settings(tmp_path, Settings(max_turns=3), ["rotate"])
    assert load_settings(None, str(tmp_path), tool_names=["rotate"]) == Settings(max_turns=3)
    with pytest.raises(InputError, match="--tools module:rotate"):
        load_settings(str(tmp_path), tool_names=[])


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A user's folder: questions, a reward term, and a config for each stage."""
    monkeypatch.chdir(tmp_path)
    tiny.write_questions(Path("questions.jsonl"), tiny.questions(4))
    Path("my_terms.py").write_text("def odd(group):\n    return [trace.idx % 2 for trace in group]\n")
    shared = {"data": "questions.jsonl", "max_steps": 2, "learning_rate": 0.01, "use_cpu": True, "logging_steps": 1}
    stages = {
        "sft": {**tiny.SETTINGS, "max_turn_tokens": 6, "per_device_train_batch_size": 2},
        "grpo": {"adapter": "sft", "reward_terms": ["my_terms:odd"], "reward_weights": [0.5], "beta": 0.1},
    }
    for name, options in stages.items():
        Path(f"{name}.yaml").write_text(yaml.safe_dump({**shared, **options, "output_dir": name}))


@pytest.mark.slow
def test_from_cold_start_to_vote(project, folder, capsys):
    main(["sft", "sft.yaml", "--model_name_or_path", folder])
    main(["train", "grpo.yaml", "--max_turn_tokens", "4"])
    assert {trace.reward for trace in read_traces(Path("grpo/traces/step-000000.jsonl"))} == {0, 0.5}
    capsys.readouterr()
    evaluation = ["eval", "--adapter", "sft", "grpo", "--data", "questions.jsonl", "--out", "out"]
    main([*evaluation, "--budget", "3"])
    table = capsys.readouterr().out
    main(["vote", "out/traces.jsonl"])
    assert capsys.readouterr().out.split("\n\n")[0] in table

    summary, traces = json.loads(Path("out/summary.json").read_text()), list(read_traces(Path("out/traces.jsonl")))
    assert {
        name: each["max_turn_tokens"] for name, each in json.loads(Path("out/run.json").read_text())["models"].items()
    } == {
        "base": 6,
        "sft": 6,
        "grpo": 4,
    }
    assert len(traces) == 3 * 4 * 3
    # Each row of results really came from its own weights: plain peft gives the same log-probability.
    _, environment = tiny.load(folder)
    first_logprobs = []
    for name in summary:
        plain = AutoModelForImageTextToText.from_pretrained(folder)
        plain = plain if name == "base" else PeftModel.from_pretrained(plain, name)
        trace = next(trace for trace in traces if trace.model == name)
        [[episode]] = tiny.begin(environment, tiny.questions(1), 1)
        episode.suffix.ids, episode.sampled = trace.token_ids[:1], [0]
        logps = tiny.plain_logits(plain, environment.family.processor, episode)[0].log_softmax(-1)
        assert trace.logprob[0] == pytest.approx(logps[trace.token_ids[0]].item(), rel=1e-4)
        first_logprobs.append(round(logps[0].item(), 4))
    assert len(set(first_logprobs)) == 3

    for command in (evaluation, ["train", "grpo.yaml"]):
        with pytest.raises(SystemExit):
            main(command)
        assert "already" in capsys.readouterr().err


def launch(script, *arguments, processes):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "accelerate.commands.launch", "--num_processes", str(processes)]
    if processes > 1:
        command += ["--multi_gpu", "--main_process_ip", "127.0.0.1", "--main_process_port", str(port)]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(
        [*command, script, *arguments], env=environment, timeout=300, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-3000:]


@pytest.mark.slow
def test_the_recipes_run_under_accelerate(project, folders):
    launch(ROOT / "recipes/sft.py", "--config", "sft.yaml", "--model_name_or_path", folders["qwen"], processes=1)
    launch(ROOT / "recipes/grpo.py", "--config", "grpo.yaml", processes=2)
    before, after = (load_file(f"{stage}/adapter_model.safetensors") for stage in ("sft", "grpo"))
    assert before.keys() == after.keys()
    assert not any(torch.equal(before[name], after[name]) for name in before)


@pytest.mark.slow
def test_two_ranks_with_unequal_passes_give_the_update_of_one(folders, tmp_path):
    launch(ROOT / "tests/two_ranks.py", folders["qwen"], tmp_path, processes=2)
    alone = tiny.scripted_trainer(folders["qwen"], tmp_path, 4, ["q1"], per_device_train_batch_size=16, max_steps=2)
    tiny.assert_close(load_file(tmp_path / "update.pt"), tiny.update_of(alone))


@pytest.mark.slow
def test_the_demo_learns_to_use_its_crops(tmp_path):
    offline = {**os.environ, "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-m", "rtwi_train", "demo", "--out", "demo"]
    subprocess.run(command, cwd=tmp_path, env=offline, check=True)
    accuracy = {name: row["pass@1"] for name, row in json.loads((tmp_path / "demo/summary.json").read_text()).items()}
    assert accuracy["after"] >= max(0.8, accuracy["before"] + 0.2)
    assert accuracy["crops withheld"] < 0.15
