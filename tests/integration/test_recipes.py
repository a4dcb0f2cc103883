"""The committed configs, dry runs, QLoRA and merging."""

import json
import subprocess
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForImageTextToText

import tiny
from launching import ROOT
from rtwi_train import ColdStartConfig, ColdStartTrainer, RTWIConfig, RTWITrainer
from rtwi_train.cli import main
from rtwi_train.core.config_files import read_config
from rtwi_train.data import load_questions
from rtwi_train.data.benchmarks import BENCHMARKS
from rtwi_train.data.withholding import withhold_answers
from rtwi_train.training.parsing import parse_config

TRAINING = sorted(
    path for path in ROOT.glob("configs/*/*.yaml") if path.parent.name not in ("accelerate", "base", "eval")
)
SMALL = ["max_pixels", "16384", "crop_max_pixels", "4096", "max_turn_tokens", "3"]


def stand_in_for(path, folders):
    name = f"{path.parent.name} {path.stem}"
    if "qwen3.5" in name:
        return folders["qwen35"]
    kinds = {"smolvlm": "smol", "qwen2.5": "qwen25", "deepeyes-7b": "qwen25", "thinking": "thinking", "qwen3": "qwen"}
    return folders[next(kind for word, kind in kinds.items() if word in name)]


def flags(*pairs):
    return [f"--{word}" if at % 2 == 0 else word for at, word in enumerate(pairs)]


def values_of(path):
    return {name: entry.value for name, entry in read_config(path).items()}


def label(path):
    return f"{path.parent.name}/{path.stem}"


@pytest.mark.parametrize("path", TRAINING, ids=label)
def test_every_training_config_names_data_that_can_be_read_and_no_judge(path, tmp_path, monkeypatch):
    """The SmolVLM configs read the user's own `photos` folder, which is made here."""
    monkeypatch.chdir(tmp_path)
    Path("photos").mkdir()
    tiny.write_questions(Path("photos/questions.jsonl"), tiny.questions(2))
    written = values_of(path)
    for source in filter(None, [written["data"], written.get("eval_data")]):
        assert source in BENCHMARKS or load_questions(source, unlabelled=written.get("unlabelled", False))
    assert not {"judge_url", "judge_model"} & written.keys()


@pytest.mark.slow
@pytest.mark.parametrize("path", TRAINING, ids=label)
def test_every_training_config_runs_a_step_with_a_tiny_model_of_its_family(path, project, folders, judge_server):
    written, model = values_of(path), stand_in_for(path, folders)
    labelled = 0 if written.get("unlabelled") else 1
    tiny.write_questions(Path("questions.jsonl"), withhold_answers(tiny.questions(8), labelled))
    own = ["model_name_or_path", model, "data", "questions.jsonl", "max_steps", "1", "warmup_steps", "0", *SMALL]
    if "adapter" in written:
        tiny.scripted_trainer(model, "start").save_model()
        own += ["adapter", "start"]
    if "eval_data" in written:
        own += ["eval_data", "questions.jsonl", "eval_limit", "1", "eval_steps", "1", "judge_url", judge_server.url]
        own += ["judge_model", "any"]
    if path.stem == "sft":
        trainer = ColdStartTrainer(
            args=parse_config(
                ColdStartConfig, [str(path), *flags(*own, "lr_scheduler_type", "linear", "lr_scheduler_kwargs", "{}")]
            )
        )
    else:
        # Traces as short as these all hit a limit, so none would be left if they were masked.
        args = parse_config(RTWIConfig, [str(path), *flags(*own, "mask_over_turn", "false")])
        trainer = RTWITrainer(args=args, reward_terms=[tiny.variety])
    assert any(change.any() for change in tiny.update_of(trainer).values())
    assert Path(written["output_dir"], "checkpoint-1/adapter_model.safetensors").exists()


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/eval/*.yaml")), ids=label)
def test_every_evaluation_config_runs_with_a_tiny_model_of_its_family(path, project, folders, judge_server):
    written = values_of(path)
    assert set(written["data"]) <= set(BENCHMARKS)
    own = flags("model", stand_in_for(path, folders), "limit", "1", "judge-url", judge_server.url, "judge-model", "any")
    main(
        [
            "eval",
            str(path),
            *own,
            *(word.replace("_", "-") for word in flags(*SMALL)),
            "--data",
            "questions.jsonl",
            "signs:size=640",
        ]
    )
    for name in ("questions", "signs"):
        summary = json.loads(Path(written["out"], name, "summary.json").read_text())["base"]
        assert (summary["traces"], summary["online"]["mode"]) == (32, "online")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("budgets: 3", "unknown key 'budgets'; did you mean budget"),
        ("budget: 0", "e.yaml, line 1: budget must be greater than 0, not '0'"),
        ("", "key: value"),
    ],
)
def test_a_bad_evaluation_config_is_named(project, capsys, text, cause):
    Path("e.yaml").write_text(text)
    with pytest.raises(SystemExit):
        main(["eval", "e.yaml", "--data", "questions.jsonl", "--out", "out"])
    assert cause in capsys.readouterr().err


def test_the_slurm_example_gives_each_node_its_rank(tmp_path):
    stand_ins = {
        "scontrol": "echo node-a; echo node-b",
        "srun": 'shift; SLURM_NODEID=1 "$@"',
        "accelerate": 'echo "$@"',
    }
    for name, text in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{text}\n")
        (tmp_path / name).chmod(0o755)
    slurm = {"SLURM_JOB_NODELIST": "node-[a-b]", "SLURM_NNODES": "2", "SLURM_GPUS_ON_NODE": "4"}
    command = [ROOT / "configs/accelerate/slurm.sh", "a.yaml", "--seed", "3"]
    assert subprocess.check_output(command, env={"PATH": f"{tmp_path}:/usr/bin:/bin", **slurm}, text=True) == (
        "launch --machine_rank 1 --config_file configs/accelerate/multi-node.yaml --main_process_ip node-a "
        "--num_machines 2 --num_processes 8 recipes/grpo.py --config a.yaml --seed 3 --resume_from_checkpoint auto\n"
    )


def dry_run(capsys, *arguments):
    with pytest.raises(SystemExit) as end:
        main(list(arguments))
    return end.value.code, "".join(capsys.readouterr())


def test_a_dry_run_checks_and_shows_a_run_without_its_weights(project, capsys):
    for part in tiny.qwen25():
        part.save_pretrained("model")
    Path("model/model.safetensors").unlink()
    Path("a.yaml").write_text(
        "model_name_or_path: model\ndata: questions.jsonl\noutput_dir: a\nnum_generations: 4\nmax_steps: 3"
    )
    code, shown = dry_run(capsys, "train", "a.yaml", "--dry_run", "2")
    assert not code and not Path("a").exists()
    assert (
        "2 processes x 1 micro-batches x 8 traces = 16 traces, of 4 questions\nSteps: 3, which is 3.00 epochs" in shown
    )
    assert "<|image_pad|> x 100 " in shown and "⟦<answer>A</answer><|im_end|>⟧" in shown
    assert (
        "Data: 4 demonstrations" in dry_run(capsys, "sft", "sft.yaml", "--model_name_or_path", "model", "--dry_run")[1]
    )
    for options, cause in (
        (["3"], "a batch takes 6 questions, and the data has 4"),
        (["--max_completion_length", "100"], "has room for 100"),
        (["--data", "missing.jsonl"], "missing.jsonl"),
    ):
        code, shown = dry_run(capsys, "train", "a.yaml", "--dry_run", *options)
        assert code == 2 and cause in shown


def test_a_text_model_has_a_dry_run(project, folders, capsys):
    options = flags("model_name_or_path", folders["text"], "columns", "image=none")
    code, shown = dry_run(capsys, "sft", "sft.yaml", *options, "--dry_run")
    assert not code and "⟦\\boxed{A}<|im_end|>⟧" in shown


@pytest.mark.slow
def test_qlora_has_the_gradients_of_a_plain_pass_over_its_four_bit_model(folders, tmp_path):
    trainer = tiny.scripted_trainer(folders["qwen"], tmp_path, load_in_4bit=True)
    quantised = {
        name.split(".")[3] for name, module in trainer.model.named_modules() if type(module).__name__ == "Linear4bit"
    }
    assert quantised == {"language_model"}
    ours = tiny.update_of(trainer)
    plain = tiny.scripted_trainer(folders["qwen"], tmp_path, load_in_4bit=True)
    plain.model.train()
    groups = plain.sample_groups(tiny.questions(2))
    for group in groups:
        plain.reward.assign([episode.trace for episode in group])
    episodes = groups[0] + groups[1]
    gain = sum(
        each.trace.advantage * tiny.plain_logps(plain.model, plain.processing_class, each).sum() for each in episodes
    )
    (0.1 * gain / sum(len(each.sampled) for each in episodes)).backward()
    tiny.assert_close(
        ours, {name: value.grad for name, value in plain.model.named_parameters() if value.requires_grad}, 1e-3
    )


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_qlora_samples_under_mixed_precision_and_keeps_its_adapter_in_float32(folders, tmp_path, dtype):
    trainer = tiny.sampling_trainer(folders["qwen"], tmp_path, load_in_4bit=True, bf16=True, dtype=dtype)
    assert {change.dtype for change in tiny.update_of(trainer).values()} == {torch.float32}
    assert trainer.state.log_history[0]["sampler_gap/mean"] < 0.05


def test_a_merged_model_is_the_adapter_on_its_base(any_folder, tmp_path, capsys):
    trainer = tiny.scripted_trainer(any_folder, tmp_path / "adapter", train_vision=True)
    trainer.save_model()
    command = ["merge", str(tmp_path / "adapter"), "--out", str(tmp_path / "merged")]
    main(command)
    assert (tmp_path / "merged/rtwi_settings.json").read_text() == (tmp_path / "adapter/rtwi_settings.json").read_text()
    base, merged = (AutoModelForImageTextToText.from_pretrained(name) for name in (any_folder, tmp_path / "merged"))
    episode, processor = (
        trainer.sample_groups(tiny.questions(1))[0][2],
        tiny.load(str(tmp_path / "merged"))[0].family.processor,
    )
    without, ours = (tiny.plain_logps(model, processor, episode) for model in (base, merged))
    torch.testing.assert_close(
        ours, tiny.plain_logps(PeftModel.from_pretrained(base, tmp_path / "adapter"), processor, episode)
    )
    assert (ours - without).abs().max() > 0.01
    assert dry_run(capsys, *command)[0] == 2
