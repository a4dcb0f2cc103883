"""trl's reward functions and habits, and a grader from training through evaluation."""

import asyncio
import json
import math
from dataclasses import replace
from functools import partial
from pathlib import Path

import pyarrow.parquet
import pytest
from safetensors.torch import load_file
from trl.rewards import get_soft_overlong_punishment, think_format_reward

import tiny
from rtwi_train import InputError, RTWIConfig
from rtwi_train.cli import main
from rtwi_train.core.trace_files import read_traces

PLAIN_GRPO = {"correctness_weight": 0, "shaping": "none"}


def trainer_with(folder, out, funcs, rows=None, terms=(), **options):
    args = RTWIConfig(output_dir=str(out), **{**tiny.SETTINGS, **tiny.STEP, **options})
    asked = rows or [
        replace(row, other_columns={"shop": row.id} if row.id == "q0" else {}) for row in tiny.questions(2)
    ]
    return tiny.ScriptedTrainer(folder, args, asked, reward_funcs=funcs, reward_terms=terms)


def rolled_out(trainer):
    return [episode.trace for group in trainer.roll_out(trainer.task.questions) for episode in group]


def test_a_function_gets_what_trl_gives_and_a_term_sees_the_row(folders, tmp_path):
    seen = []

    def spy(completions, images, **kwargs):
        seen.append({"completions": completions, "images": images, **kwargs})
        return [0.0] * len(completions)

    def has_shop(group):
        return ["shop" in trace.asked.other_columns for trace in group]

    funcs = [spy, think_format_reward, get_soft_overlong_punishment(20, 20)]
    trainer = trainer_with(folders["qwen"], tmp_path, funcs, terms=[has_shop])
    traces, [given], first = rolled_out(trainer), seen, trainer.task.questions[0]
    assert given["prompts"][0] == [{"role": "user", "content": first.text}]
    assert given["completions"][0] == [{"role": "assistant", "content": "\\boxed{A}"}]
    [message] = given["completions"][1]
    assert message["content"] == "It is \\boxed{B}"
    assert message["tool_calls"][0]["function"]["arguments"] == {"bbox_2d": [0, 0, 500, 500]}
    assert (given["shop"], given["solution"]) == (["q0"] * 4 + [None] * 4, ["A"] * 8)
    assert given["images"][0][0].tobytes() == first.image.tobytes() and given["trainer_state"] is trainer.state
    for trace in traces:
        assert trace.rewards["soft_overlong_punishment_reward"] == pytest.approx(-min(len(trace.token_ids) / 20, 1))
        assert trace.rewards["has_shop"] == (trace.qid == "q0")


def test_a_prompt_that_is_text_gets_completions_that_are_text(folders, tmp_path):
    rows = [{"prompt": f"What is {n}?", "solution": "A"} for n in range(2)]

    def length(prompts, completions, **kwargs):
        assert prompts[0] == "What is 0?"
        return [len(completion) for completion in completions]

    assert rolled_out(trainer_with(folders["text"], tmp_path, length, rows))[0].rewards["length"] == len("\\boxed{A}")


def test_async_functions_run_side_by_side_and_none_does_not_apply(folders, tmp_path):
    barrier = asyncio.Barrier(2)  # bound to the first loop that waits on it

    async def meeting(completions, values, **kwargs):
        await asyncio.wait_for(barrier.wait(), 5)
        return values * 2

    funcs = [partial(meeting, values=[1, None, 0, None]), partial(meeting, values=[1, 2, None, None])]
    trainer = trainer_with(folders["qwen"], tmp_path, funcs, reward_weights=[1, 2], **PLAIN_GRPO)
    for _ in range(2):
        traces = rolled_out(trainer)[:4]
        assert [trace.reward for trace in traces] == [3, 4, 0, None]
        assert [trace.advantage for trace in traces] == pytest.approx([3 - 7 / 3, 4 - 7 / 3, -7 / 3, 0])
        assert "meeting" not in traces[1].rewards and traces[1].rewards["meeting_"] == 2


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda completions, **_: [1.0], "for each of the 8 completions"),
        (lambda completions, **_: [math.inf] * 8, "a finite number or None"),
        (lambda completions, gold, **_: [], "missing a required argument: 'gold'. It is given .*shop"),
    ],
)
def test_a_function_that_does_not_fit_is_named(folders, tmp_path, function, cause):
    with pytest.raises(InputError, match=f"reward function <lambda>.*{cause}"):
        rolled_out(trainer_with(folders["qwen"], tmp_path, function))


def test_logs_completions_and_the_console(folders, tmp_path, capsys):
    def noted(completions, shop, log_metric, log_extra, **kwargs):
        log_metric("shops", 3)
        log_extra("shop", shop)
        return [None] * len(completions)

    options = {"log_completions": True, "num_completions_to_print": 1, "reward_funcs": [noted]}
    trainer = trainer_with(folders["qwen"], tmp_path, (), **options)
    trainer.unanimous = ["q0", "q1"]  # which leaves AUROC without a value
    trainer.train()
    log = trainer.state.log_history[0]
    assert log["shops"] == 3 and None not in log.values() and "auroc/leap" not in log and len(log) > 30
    [line] = (line for line in capsys.readouterr().out.splitlines() if "'reward'" in line)
    assert line.count(":") < 10
    table = pyarrow.parquet.read_table(tmp_path / "completions/completions_00001.parquet").to_pydict()
    assert (table["completion"][0], table["shop"][3:5], table["correctness"]) == ("\\boxed{A}", ["q0", None], [1] * 8)
    assert json.loads(trainer.args.to_json_string())["reward_funcs"] == ["noted"]


def test_lora_options(folders, tmp_path):
    options = {"lora_target_modules": ["q_proj", "mlp.up_proj"], "use_rslora": True, "use_dora": True}
    trainer = tiny.scripted_trainer(folders["qwen"], tmp_path, lora_dropout=0.1, disable_dropout=False, **options)
    layers = {name: layer for name, layer in trainer.model.named_modules() if hasattr(layer, "lora_A")}
    assert {name.rpartition(".")[2] for name in layers} == {"q_proj", "up_proj"}
    for layer in layers.values():
        assert (layer.scaling["default"], layer.lora_dropout["default"].p) == (32 / 4, 0.1)
    changes = tiny.update_of(trainer)
    assert all(change.any() for change in changes.values()) and any("magnitude" in name for name in changes)
    for wrong, cause in (
        ({"lora_target_modules": ["qkv"]}, "qkv is none of the linear layers that are trained: q_proj"),
        ({"lora_dropout": 0.1}, "lora_dropout needs disable_dropout: false"),
        ({"use_rslora": True, "use_peft": False}, "use_rslora needs use_peft"),
    ):
        with pytest.raises(InputError, match=cause):
            tiny.scripted_trainer(folders["qwen"], tmp_path, **wrong)


@pytest.mark.slow
def test_the_best_step_is_saved_kept_and_loaded(folders, tmp_path, monkeypatch):
    tiny.write_questions(held_out := tmp_path / "held-out.jsonl", tiny.questions(1))
    monkeypatch.setattr("rtwi_train.training.grpo.validate", lambda _, args, step: {"rtwi": [0, 0.2, 0.9, 0.1][step]})
    options = {"eval_data": str(held_out), "eval_budget": 1, "eval_steps": 1, "max_turn_tokens": 40, "max_steps": 3}
    options |= {"save_strategy": "steps", "save_steps": 3, "save_total_limit": 1, "load_best_model_at_end": True}
    trainer = tiny.scripted_trainer(folders["qwen"], run := tmp_path / "run", **options)
    trainer.train()
    trainer.save_model()
    assert sorted(path.name for path in run.glob("checkpoint-*")) == ["checkpoint-2", "checkpoint-3"]
    final, best, last = (
        load_file(run / name / "adapter_model.safetensors") for name in ("", "checkpoint-2", "checkpoint-3")
    )
    assert all(final[name].equal(best[name]) for name in best) and not all(
        final[name].equal(last[name]) for name in best
    )
    state = json.loads((run / "checkpoint-2/trainer_state.json").read_text())
    assert state["best_model_checkpoint"] == str(run / "checkpoint-2")


def test_rtap_cuts_after_what_the_grader_accepts(folders, tmp_path):
    trainer = tiny.rtap_trainer(folders["qwen"], tmp_path, grader=lambda answer, question: float(answer == "B"))
    environment = trainer.sampler.environment
    [group] = tiny.begin(environment, tiny.questions(1), 2)
    for episode, letter in zip(group, "AB", strict=True):
        tiny.say(episode, environment.family, f"\\boxed{{{letter}}}<again>")
    assert [episode.trace.stop_reason for episode in group] == [None, "aborted"]


OWN_CODE = """
def graded(answer, question):
    return {"A": 0.25, "B": 0.75}.get(answer, 0)

def paid(completions, **kwargs):
    return [len(completion[0]["content"]) for completion in completions]
"""


@pytest.mark.slow
def test_a_full_run_with_own_code_notices_changes_on_resuming_and_evaluating(learner, tmp_path, monkeypatch, capsys):
    def refusal(*command):
        with pytest.raises(SystemExit):
            main(list(command))
        return capsys.readouterr().err

    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("own_rewards.py").write_text(OWN_CODE)
    data, own = ["--data", str(learner / "questions.jsonl")], ["--grader", "own_rewards:graded"]
    train = ["train", "--model_name_or_path", str(learner / "model"), *data, "--output_dir", "run", "--no_use_peft"]
    train += ["--reward_funcs", "own_rewards:paid", "--max_steps", "2", "--save_steps", "1", "--learning_rate", "0.003"]
    main([*train, *own, "--logging_steps", "1"])
    saved = list(read_traces(Path("run/traces/step-000000.jsonl")))
    credits = [{"A": 0.25, "B": 0.75}.get(trace.answer, 0) for trace in saved]
    logged = json.loads(Path("run/trainer_state.json").read_text())["log_history"][0]
    assert logged["rewards/correctness/mean"] == sum(credits) / 8 > 0

    evaluate = ["eval", "--checkpoints", "run", *data, "--out", "out", "--budget", "4", "--limit", "2"]
    assert "trained with the grader own_rewards:graded" in refusal(*evaluate)
    main([*evaluate, *own])
    summary, traces = json.loads(Path("out/summary.json").read_text()), list(read_traces(Path("out/traces.jsonl")))
    assert list(summary) == ["base", "run/checkpoint-1", "run/checkpoint-2"]
    for name, figures in summary.items():
        credits = [{"A": 0.25, "B": 0.75}.get(trace.answer, 0) for trace in traces if trace.model == name]
        assert figures["pass@1"] == sum(credits) / 8
    assert len({trace.entropy[0] for trace in traces if (trace.qid, trace.idx) == ("q0", 0)}) == 3  # three models
    assert "mean credit from the grader own_rewards:graded" in Path("out/report.html").read_text()

    resume = [*train, "--resume_from_checkpoint", "latest"]
    with pytest.raises(SystemExit):
        main([*resume, *own, "--dry_run"])
    assert "rewards: correctness 0.25, paid 9.0" in capsys.readouterr().out
    assert "grader was 'own_rewards:graded' and is now None" in refusal(*resume, "--dry_run")
    assert "grader was 'own_rewards:graded' and is now 'anls'" in refusal(*evaluate, "--grader", "anls")
    Path("own_rewards.py").write_text(OWN_CODE.replace("0.25", "0.125").replace("len(", "-len("))
    assert "the grader's code was" in refusal(*evaluate, *own)
    notes = refusal(*resume, *own, "--dry_run")
    assert "the code of paid has changed" in notes and "the code of the grader has changed" in notes
    assert "error" not in notes and "reward_funcs was" in refusal(
        *resume, *own, "--reward_funcs", "trl.rewards:accuracy_reward"
    )
