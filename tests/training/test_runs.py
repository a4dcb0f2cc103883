"""Whole runs: logs, saved files, resuming, and the commands."""

import json
from pathlib import Path

import pytest
from peft import PeftModel
from transformers import AutoModelForImageTextToText, GenerationConfig

import tiny
from rtwi_train import InputError
from rtwi_train.cli import main
from rtwi_train.core.settings import Settings, load_settings, save_settings
from rtwi_train.core.trace_files import read_traces
from tiny import sampling_trainer

pytestmark = pytest.mark.slow


def test_logs_and_saved_groups(folders, tmp_path):
    trainer = tiny.scripted_trainer(folders["qwen"], tmp_path, 2, ["q1"], max_steps=3, trace_steps=2, trace_groups=1)
    trainer.train()
    log = trainer.state.log_history[0]
    assert (log["rewards/correctness/mean"], log["rewards/tool/mean"]) == (6 / 8, 3 / 8)
    assert (log["tools/rate"], log["tools/errors"], log["unanimous_groups"]) == (0.5, 0.25, 0.5)
    traces = [episode.trace for group in trainer.sample_groups(trainer.task.questions) for episode in group]
    last_turns = [trace.entropy[trace.turn_boundaries[-1][0] :] for trace in traces]
    assert log["reasoning/length"] == pytest.approx(sum(map(len, last_turns)) / 8)
    assert log["reasoning/entropy"] == pytest.approx(sum(sum(turn) / len(turn) for turn in last_turns) / 8)
    for name in ("mining", "reasoning", "leap"):
        assert 0 <= log[f"auroc/{name}"] <= 1
        assert f"rewards/{name}/mean" in log
    assert log["grounded"] == 3 / 6  # the right traces that zoom hold the box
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


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"gradient_accumulation_steps": 3, "beta": 0.1},
        {"num_iterations": 2},
        {"gradient_accumulation_steps": 2, "steps_per_generation": 1},
    ],
    ids=str,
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
        ("latest", {"max_turns": 2}, "checkpoint-1 cannot be resumed .* max_turns was 4 and is now 2"),
    ):
        with pytest.raises(InputError, match=cause):
            sampling_trainer(folders["qwen"], tmp_path / "a", **options).train(str(resume))
    assert sampling_trainer(folders["qwen"], tmp_path / "a", max_steps=2).train("latest").global_step == 2


def test_settings_name_the_tools_that_they_need(tmp_path):
    save_settings(tmp_path, Settings(max_turns=3), ["rotate"])
    assert load_settings(None, str(tmp_path), tool_names=["rotate"]) == Settings(max_turns=3)
    with pytest.raises(InputError, match="--tools module:rotate"):
        load_settings(str(tmp_path), tool_names=[])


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
        trace = next(trace for trace in traces if (trace.model, trace.qid) == (name, "q0"))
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


def test_over_turn_traces_count_in_the_baseline_but_not_in_the_loss(folders, tmp_path):
    """With two turns allowed, the third script is cut off at its second call."""
    trainer, plain = (
        tiny.scripted_trainer(folders["qwen"], tmp_path, max_turns=2, mask_over_turn=True, shaping="none") for _ in "ab"
    )
    episodes = [episode for group in plain.sample_groups(tiny.questions(2)) for episode in group]
    assert [episode.trace.stop_reason for episode in episodes[:4]] == ["answer", "answer", "turn_limit", "no_answer"]
    kept = [
        (each, advantage) for each, advantage in zip(episodes, [0.75, -0.25, None, -0.25] * 2, strict=True) if advantage
    ]
    gain = sum(
        advantage * tiny.plain_logps(plain.model, plain.processing_class, each).sum() for each, advantage in kept
    )
    (0.1 * gain / sum(len(each.sampled) for each, _ in kept)).backward()
    expected = {name: value.grad for name, value in plain.model.named_parameters() if value.requires_grad}
    tiny.assert_close(tiny.update_of(trainer), expected)


def test_dynamic_sampling_refills_unanimous_groups_up_to_its_bound(folders, tmp_path):
    def run(unanimous, max_refills):
        trainer, asked = tiny.scripted_trainer(folders["qwen"], tmp_path, 6, unanimous, max_refills=max_refills), []
        sample = trainer.sample_groups
        trainer.sample_groups = lambda questions: asked.extend(each.id for each in questions) or sample(questions)
        return tiny.update_of(trainer), trainer.state.log_history[0], asked

    update, log, asked = run(["q1", "q2", "q3", "q4"], 9)
    assert asked[-1] == "q5" and len(asked) == len(set(asked))
    assert (log["unanimous_groups"], log["refilled_groups"]) == (0.5, 0.5)  # of the first draw
    direct = tiny.scripted_trainer(folders["qwen"], tmp_path)
    direct.task.questions[:] = tiny.questions(6)[::5]
    tiny.assert_close(update, tiny.update_of(direct))
    _, log, asked = run([f"q{n}" for n in range(1, 6)], 2)
    assert (len(asked), log["refilled_groups"]) == (2 + 2, 0)


def test_evaluation_during_training_votes_and_changes_nothing(learner, tmp_path, capsys):
    options = {"max_steps": 3, "max_turn_tokens": 24, "max_pixels": 64 * 64, "temperature": 0.8}
    held_out = {"eval_data": str(learner / "questions.jsonl"), "eval_steps": 2, "eval_on_start": True}
    watched, alone = (sampling_trainer(str(learner / "model"), tmp_path, **options, **more) for more in (held_out, {}))
    tiny.assert_close(tiny.update_of(watched), tiny.update_of(alone), 0)
    assert all(entry["sampler_gap/max"] < 1e-4 for entry in alone.state.log_history[:3])
    logs = {entry["step"]: entry for entry in watched.state.log_history if "eval_rtwi" in entry}
    assert {0, 2} <= logs.keys()
    capsys.readouterr()
    main(["vote", str(tmp_path / "eval/step-000002.jsonl"), "--json"])
    [summary] = json.loads(capsys.readouterr().out).values()
    assert [logs[2][f"eval_{name}"] for name in ("pass@1", "rtwi")] == [summary["pass@1"], summary["rtwi"]]
    assert summary["traces"] == 4 * 8 and 0 < summary["pass@1"] < 1
