"""On a resume, every option takes effect or is refused, before anything is written."""

import json
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch
from peft import LoraConfig
from PIL import Image
from safetensors.torch import load_file, save_file

import tiny
from rtwi_train import ColdStartConfig, ColdStartTrainer, InputError, RTWIConfig, RTWITrainer
from rtwi_train.cli import main
from rtwi_train.core.trace_files import write_traces
from rtwi_train.data.fingerprints import model_digest
from rtwi_train.training.dry_run import describe_run
from rtwi_train.training.ownership import MANIFEST
from rtwi_train.training.resuming import RECORD, record_of

pytestmark = pytest.mark.slow

OPTIONS = {**tiny.SETTINGS, **tiny.STEP, "max_turn_tokens": 5, "max_steps": 2, "optim": "adamw_torch"}
OPTIONS |= {"learning_rate": 0.01, "save_strategy": "steps", "save_steps": 1, "reward_terms": ["tiny:variety"]}


def rotate() -> str:
    """Rotates nothing."""
    return "done"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def finished(folders, tmp_path_factory):
    """The options of a finished run of two steps."""
    root = tmp_path_factory.mktemp("finished")
    tiny.write_questions(root / "questions.jsonl", tiny.questions(4))
    options = OPTIONS | {"model_name_or_path": folders["qwen"], "data": str(root / "questions.jsonl")}
    options |= {"output_dir": str(root / "run"), "hub_token": "hf_secret"}
    trainer = RTWITrainer(args=RTWIConfig(**options))
    trainer.train()
    trainer.save_model()
    return options


@pytest.fixture
def run(finished, tmp_path):
    """Makes configs that resume a copy of that run."""
    shutil.copytree(finished["output_dir"], tmp_path / "run")
    options = finished | {"output_dir": str(tmp_path / "run"), "resume_from_checkpoint": "latest"}
    return lambda kind=RTWIConfig, **changes: kind(**options | changes)


def assert_refused(args, cause):
    before = contents(Path(args.output_dir))
    with pytest.raises(InputError, match=cause):
        describe_run(args, 1)
    with pytest.raises(InputError, match=cause):
        RTWITrainer(args=args).train()
    assert contents(Path(args.output_dir)) == before


def make_first_release(folder):
    for path in [*folder.rglob(RECORD), *folder.rglob(MANIFEST)]:
        path.unlink()
    for path in folder.rglob("rtwi_settings.json"):
        stored = json.loads(path.read_text())
        path.write_text(json.dumps({name: value for name, value in stored.items() if "template" not in name}))


KNOWN_FROM_ANY_CHECKPOINT = [
    ({"lora_alpha": 256}, "lora_alpha was 32 and is now 256"),
    ({"lora_r": 4}, "lora_r was 16 and is now 4"),
    ({"use_peft": False}, "use_peft was True and is now False"),
    ({"max_turns": 2}, "max_turns was 4 and is now 2"),
    ({"question_template": "Q: {question}"}, "question_template was '{question}' and is now 'Q: {question}'"),
    ({"reward_terms": None}, r"rewards was \['variety'\] and is now \[\]"),
    ({"tools": [f"{__name__}:rotate"]}, "tools was .* and is now .*'rotate'"),
    ({"per_device_train_batch_size": 4}, "per_device_train_batch_size was 8 and is now 4"),
    ({"max_steps": 1}, "steps was 2 and is now 1"),
]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        *KNOWN_FROM_ANY_CHECKPOINT,
        ({"reward_weights": [2.0]}, r"reward_weights was None and is now \[2.0\]"),
        ({"optim": "sgd", "seed": 7}, "optim was 'adamw_torch' and is now 'sgd'; seed was 42 and is now 7"),
        ({"learning_rate": 0.5}, "no step left.*learning_rate was 0.01 and is now 0.5"),
    ],
    ids=str,
)
def test_what_cannot_take_effect_is_refused(run, changes, cause):
    assert_refused(run(**changes), cause)


def test_a_checkpoint_without_a_record_is_checked_by_its_files_and_resumes(run, tmp_path):
    make_first_release(tmp_path / "run")
    for changes, cause in KNOWN_FROM_ANY_CHECKPOINT:
        with pytest.raises(InputError, match=cause):
            describe_run(run(**changes), 1)
    (tmp_path / "run/checkpoint-1/notes.txt").write_text("mine")
    trainer = RTWITrainer(args=run(max_steps=3, save_total_limit=1))
    trainer.train()
    trainer.save_model()
    assert sorted(path.name for path in (tmp_path / "run").glob("checkpoint-*")) == ["checkpoint-1", "checkpoint-3"]


def test_an_option_that_is_added_later_is_refused(run):
    @dataclass
    class Later(RTWIConfig):
        novelty: int = 0

    assert "Resumes from" in describe_run(run(Later, lora_r=16), 1)
    assert_refused(run(Later, novelty=3), "novelty was 0 and is now 3")


def test_a_reward_object_is_recorded_by_its_name_alone(finished):
    @dataclass
    class Remote:
        key: str

        def __call__(self, group):
            return tiny.variety(group)

    records = []
    for key in ("secret-1", "secret-2"):
        trainer = RTWITrainer(args=RTWIConfig(**finished | {"reward_terms": [Remote(key)]}))
        records.append(json.dumps(record_of(trainer.args, trainer.environment, trainer.task, None)))
    assert records[0] == records[1] and ":Remote" in records[0]


def test_the_model_may_move_but_not_change(run, finished, tmp_path):
    model = shutil.copytree(finished["model_name_or_path"], tmp_path / "model")
    assert "Resumes from" in describe_run(run(model_name_or_path=str(model)), 1)
    weights = {name: value + 1 for name, value in load_file(model / "model.safetensors").items()}
    save_file(weights, model / "model.safetensors")
    assert_refused(run(model_name_or_path=str(model)), "model_name_or_path was '.*qwen' and is now '.*model'")


def test_a_hub_model_goes_by_the_commit_in_the_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    (snapshot := tmp_path / "models--org--name/snapshots" / ("a" * 40)).mkdir(parents=True)
    (reference := tmp_path / "models--org--name/refs/main").parent.mkdir()
    reference.write_text("a" * 40)
    assert model_digest("org/name") == model_digest(str(snapshot)) == "a" * 40
    reference.write_text("b" * 40)
    assert (model_digest("org/name"), model_digest("org/unknown"), model_digest("/gone/model")) == (
        "b" * 40,
        None,
        None,
    )


def test_the_data_may_move_but_not_change(run, tmp_path):
    first, *rest = tiny.questions(4)
    args = run(data=str(path := tmp_path / "moved.jsonl"))
    tiny.write_questions(path, [first, *rest])
    assert "Resumes from" in describe_run(args, 1)
    tiny.write_questions(path, [replace(first, answer="other"), *rest])
    assert_refused(args, "data was '4 rows with the digest")
    tiny.write_questions(path, [replace(first, image=Image.new("RGB", first.image.size)), *rest])
    assert_refused(args, "the image of question 'q0' was")


def test_other_ranks_and_another_peft_config_are_refused(run):
    with pytest.raises(InputError, match=r"\): the number of processes was 1 and is now 2$"):
        describe_run(run(), 2)
    config = LoraConfig(r=16, lora_alpha=32, target_modules=["q_proj"], use_rslora=True)
    with pytest.raises(InputError, match=r"use_rslora was False and is now True.*target_modules was .*q_proj"):
        RTWITrainer(args=run(), peft_config=config).train()


def test_an_adapter_keeps_its_shape(finished, tmp_path):
    options = finished | {"adapter": finished["output_dir"], "output_dir": str(tmp_path)}
    assert_refused(RTWIConfig(**options, lora_r=64), "lora_r was 16 and is now 64")
    assert "All checks passed" in describe_run(RTWIConfig(**options, lora_r=16), 1)
    with pytest.raises(InputError, match="nothing to train in a vision tower"):
        RTWITrainer(args=RTWIConfig(**options, train_vision=True))


def test_a_finished_run_stays_as_it_is_and_holds_no_key(run, tmp_path):
    before = contents(tmp_path / "run")
    trainer = RTWITrainer(args=run())
    trainer.train()
    trainer.save_model()
    after = contents(tmp_path / "run")
    assert after.keys() == before.keys()
    assert all(after[path] == before[path] for path in before if path.suffix == ".safetensors")
    assert not any(b"hf_secret" in content for content in after.values())


def test_a_setting_that_is_newer_than_the_checkpoint_was_at_its_default(run, tmp_path):
    args, path = run(tool_timeout=5), tmp_path / "run/checkpoint-2" / RECORD
    record = json.loads(path.read_text())
    del record["options"]["zoom"]
    path.write_text(json.dumps(record))
    assert "Resumes from" in describe_run(args, 1)
    with pytest.raises(InputError, match="zoom was True and is now False"):
        describe_run(run(zoom=False), 1)


def test_a_checkpoint_without_an_optimizer_or_of_a_later_version_is_refused(run, tmp_path):
    (tmp_path / "run/checkpoint-2/optimizer.pt").unlink()
    assert_refused(run(max_steps=3), "has no optimizer")
    (tmp_path / "run/checkpoint-2" / RECORD).write_text('{"version": 2}')
    assert_refused(run(), "upgrade rtwi-train")


def test_a_new_learning_rate_and_weight_decay_make_the_next_update(run, tmp_path):
    """AdamW's update is -rate x (direction + decay x weight), and the direction depends on neither."""
    start = load_file(tmp_path / "run/adapter_model.safetensors")

    def update(out, **changes):
        resume = {"resume_from_checkpoint": str(tmp_path / "run/checkpoint-2"), "output_dir": str(tmp_path / out)}
        RTWITrainer(args=run(max_steps=3, **resume, **changes)).train()
        end = load_file(tmp_path / out / "checkpoint-3/adapter_model.safetensors")
        return {name: end[name] - start[name] for name in start}

    expected = {name: change / 5 - 0.002 * 0.5 * start[name] for name, change in update("same").items()}
    tiny.assert_close(update("new", learning_rate=0.002, weight_decay=0.5), expected, 1e-3)


def test_a_new_schedule_and_new_intervals_take_effect(run, tmp_path):
    changes = {"max_steps": 6, "lr_scheduler_type": "linear", "save_steps": 4, "logging_steps": 3, "adam_beta1": 0.5}
    trainer = RTWITrainer(args=run(**changes))
    trainer.train()
    rates = {entry["step"]: entry["learning_rate"] for entry in trainer.state.log_history[2:] if "loss" in entry}
    assert rates == pytest.approx({3: 0.01 * 4 / 6, 6: 0.01 / 6})
    assert sorted(path.name[-1] for path in (tmp_path / "run").glob("checkpoint-*")) == list("1246")
    assert torch.load(tmp_path / "run/checkpoint-6/optimizer.pt")["param_groups"][0]["betas"][0] == 0.5


def test_a_cold_start_resumes_exactly_and_after_an_image_is_repaired(project, folders, capsys):
    command = ["sft", "sft.yaml", "--model_name_or_path", folders["qwen"], "--save_steps", "1", "--warmup_steps", "1"]
    command += ["--per_device_train_batch_size", "1", "--max_steps", "4"]
    main([*command, "--output_dir", "unbroken"])
    image = Path("q1.png").read_bytes()
    Path("q1.png").write_bytes(image[:2000])
    with pytest.raises(SystemExit):
        main(command)
    assert "go on with --resume_from_checkpoint latest" in capsys.readouterr().err
    Path("q1.png").write_bytes(image)
    main([*command, "--resume_from_checkpoint", "latest"])
    assert Path("sft/adapter_model.safetensors").read_bytes() == Path("unbroken/adapter_model.safetensors").read_bytes()
    with pytest.raises(SystemExit):
        main(["train", *command[1:4], "--resume_from_checkpoint", "latest", "--dry_run", "--num_generations", "2"])
    assert "method was 'cold start' and is now 'GRPO'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("image_zoom_in_tool", "crop", "calls 'crop', which is not among the tools"),
        ("bbox_2d", "region", "gives image_zoom_in_tool .*region"),
        ("tool_call>", "call>", "neither calls a known tool"),
    ],
)
def test_a_demonstration_that_calls_no_known_tool_is_refused_in_any_row(finished, tmp_path, old, new, cause):
    _, environment = tiny.load(finished["model_name_or_path"])
    traces = [group[2].trace for group in tiny.scripted_groups(environment, tiny.questions(3))]
    with (path := tmp_path / "demonstrations.jsonl").open("w") as file:
        write_traces(file, traces)
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    rows[-1]["turns"][0]["text"] = rows[-1]["turns"][0]["text"].replace(old, new)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    options = {name: finished[name] for name in ("model_name_or_path", "data", "use_cpu", *tiny.SETTINGS)}
    args = ColdStartConfig(output_dir=str(tmp_path / "out"), traces=str(path), **options)
    for start in (lambda: describe_run(args, 1), lambda: ColdStartTrainer(args=args)):
        with pytest.raises(InputError, match=f"question 'q2': turn 1 of its demonstration {cause}"):
            start()
