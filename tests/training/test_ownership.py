"""Training and merging replace and delete only what they wrote."""

import os
from pathlib import Path
from unittest import mock

import pytest
from transformers import AutoModelForImageTextToText

import tiny
from rtwi_train import InputError
from rtwi_train.cli import main
from rtwi_train.training.dry_run import describe_run
from tiny import sampling_trainer

pytestmark = pytest.mark.slow

SAVING = {"save_strategy": "steps", "save_steps": 1, "save_total_limit": 1}


def write(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("mine")
    return names


def are_intact(folder, names):
    return all((folder / name).read_text() == "mine" for name in names)


@pytest.mark.parametrize(
    "name",
    [
        *("config.json", "tokenizer.json", "trainer_state.json", "traces", "traces/data.json"),
        *("eval/step-000002.jsonl", "checkpoint-5/notes.txt", "confidence/optimizer.pt"),
    ],
)
def test_a_file_in_the_way_stops_a_run_before_its_first_step(folders, tmp_path, name):
    write(out := tmp_path / "out", name)
    tiny.write_questions(data := tmp_path / "questions.jsonl", tiny.questions(2))
    trainer = sampling_trainer(folders["qwen"], out, use_peft=False, model_name_or_path=folders["qwen"], data=str(data))
    for start in (lambda: describe_run(trainer.args, 1), lambda: trainer.train("auto")):
        with pytest.raises(InputError, match=name.partition("/")[0]):
            start()
    assert trainer.state.global_step == 0 and are_intact(out, [name])


@pytest.mark.rtap
def test_a_run_lives_among_the_users_files(folders, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mine = write(tmp_path, "README.md", "config.json", "traces/a.jsonl", "eval/run.py", "confidence/plot.py")
    mine += write(tmp_path, "checkpoint-0-best/trainer_state.json", "checkpoint-0-best/rtwi_settings.json")

    def train(steps):
        trainer = tiny.rtap_trainer(folders["qwen"], ".", max_steps=steps, **SAVING)
        trainer.train("auto")
        trainer.save_model()
        trainer.create_model_card()

    train(1)
    mine += write(tmp_path, "checkpoint-1/README.md")
    train(3)
    assert are_intact(tmp_path, mine) and Path("confidence/weights.safetensors").exists()
    assert sorted(path.name for path in tmp_path.glob("checkpoint-?")) == ["checkpoint-1", "checkpoint-3"]
    for name, cause in (("rtwi_settings.json", "were edited: rtwi_settings.json"), ("checkpoint-4/a", "checkpoint-4")):
        write(tmp_path, name)
        with pytest.raises(InputError, match=cause):
            train(4)
        assert are_intact(tmp_path, [name])


def test_a_save_that_meets_a_users_file_is_kept_beside_it(folders, tmp_path):
    trainer = tiny.scripted_trainer(folders["qwen"], tmp_path / "run", use_peft=False)
    write(other := tmp_path / "other", "config.json")
    with pytest.raises(InputError, match=r"config\.json.*the save is in .*saved-"):
        trainer.save_model(str(other))
    [config, saved] = sorted(other.iterdir())
    assert config.read_text() == "mine"
    assert AutoModelForImageTextToText.from_pretrained(saved).lm_head.weight.equal(trainer.model.lm_head.weight)


def test_pushes_to_the_hub_keep_an_edited_model_card(folders, tmp_path):
    with mock.patch("transformers.trainer.hf_api") as hub:
        hub().create_repo().repo_id = "someone/model"
        trainer = sampling_trainer(folders["qwen"], tmp_path, push_to_hub=True, max_steps=2, **SAVING)
        trainer.train()
        trainer.save_model()
        assert "trl" in (tmp_path / "README.md").read_text() and hub().upload_folder.call_count == 3
        write(tmp_path, "README.md")
        trainer.save_model()
    assert are_intact(tmp_path, ["README.md"])


def test_merging_fills_an_empty_folder_and_no_other(folders, tmp_path, monkeypatch):
    tiny.scripted_trainer(folders["qwen"], tmp_path / "adapter").save_model()
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    write(Path(), "config.json")
    with pytest.raises(SystemExit):
        main(["merge", "../adapter", "--out", "."])
    assert are_intact(Path(), ["config.json"])
    os.remove("config.json")
    main(["merge", "../adapter", "--out", "."])
    assert AutoModelForImageTextToText.from_pretrained(".").config.model_type == "qwen3_vl"
