"""Runs that are killed, run out of disk, meet bad data or diverge."""

import gc
import json
import os
import resource
import signal
import sys
import time
from dataclasses import replace
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
from transformers import TrainerCallback

import tiny
from launching import ROOT, finish, start
from rtwi_train import ColdStartConfig, ColdStartTrainer, InputError, Trace
from rtwi_train.cli import main
from rtwi_train.core.errors import Terminated
from rtwi_train.core.files import occupying
from rtwi_train.models.segment import Picture
from tiny import sampling_trainer

pytestmark = pytest.mark.slow

SAVING = {"save_strategy": "steps", "save_steps": 1, "optim": "adamw_torch", "learning_rate": 0.01}


class After(TrainerCallback):
    def __init__(self, step, action, event="on_step_end"):
        setattr(self, event, lambda args, state, *_, **__: action() and None if state.global_step == step else None)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def checkpoints(folder):
    return sorted(path.name for path in folder.glob("checkpoint-*"))


def with_corrupt_image(folder, count, corrupt):
    """The header is whole, so the fault shows only when the question comes up."""
    asked = tiny.questions(count)
    for n in corrupt:
        asked[n].image.save(path := folder / f"{n}.png")
        path.write_bytes(path.read_bytes()[:2000])
        asked[n] = replace(asked[n], image=path)
    return asked


def test_twenty_killed_runs_end_with_the_weights_of_an_unbroken_one(folders, tmp_path):
    output = finish(start(sys.executable, ROOT / "tests/support/kill_trials.py", folders["qwen"], tmp_path, "20"))
    trials = [json.loads(line[line.index('{"killed"') :]) for line in output.splitlines() if '{"killed"' in line]
    assert [trial["same"] for trial in trials] == [True] * 20
    assert sum(trial["killed"] for trial in trials) >= 10 and sum(trial["in a save"] for trial in trials) >= 3, trials


@pytest.mark.parametrize("moment", ["in sampling", "between passes", "in a reused batch"])
def test_sigterm_saves_first(folders, tmp_path, moment):
    options = {**SAVING, "save_strategy": "no", "max_steps": 4, "max_tokens_per_pass": 1}
    options["num_iterations"] = 2 if moment == "in a reused batch" else 1
    unbroken, stopped, resumed = (sampling_trainer(folders["qwen"], tmp_path / out, **options) for out in "abb")
    unbroken.train()

    def terminate(module, *_):
        if stopped.state.global_step == 1 and module.training == (moment != "in sampling"):
            os.kill(os.getpid(), signal.SIGTERM)

    stopped.model.get_input_embeddings().register_forward_hook(terminate)
    with pytest.raises(Terminated):
        stopped.train()
    assert checkpoints(tmp_path / "b") == [f"checkpoint-{options['num_iterations']}"]
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    resumed.train("latest")
    tiny.assert_close(tiny.trainable(resumed.model), tiny.trainable(unbroken.model), 0)


@pytest.mark.parametrize("seconds_between", [0, 3])
def test_ctrl_c_saves_though_a_launcher_repeats_it_and_a_later_one_does_not_wait(folders, tmp_path, seconds_between):
    trainer, earlier = sampling_trainer(folders["qwen"], tmp_path, max_steps=2), signal.getsignal(signal.SIGINT)

    def press_twice():
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGTERM)  # as accelerate does with one process
        with mock.patch("time.monotonic", return_value=time.monotonic() + seconds_between):
            signal.raise_signal(signal.SIGINT)

    trainer.add_callback(After(1, press_twice))
    with pytest.raises(KeyboardInterrupt if seconds_between else Terminated) as stop:
        trainer.train()
    assert signal.getsignal(signal.SIGINT) == earlier
    if not seconds_between:
        assert (stop.value.code, checkpoints(tmp_path)) == (130, ["checkpoint-1"])
        assert trainer.train("latest").global_step == 2


def test_a_cold_start_saves_before_it_stops(folders, tmp_path):
    def trainer(out, asked):
        options = {"per_device_train_batch_size": 1, "use_cpu": True, "seed": 0, **tiny.SETTINGS}
        return ColdStartTrainer(folders["qwen"], ColdStartConfig(output_dir=str(tmp_path / out), **options), asked)

    stopped = trainer("a", tiny.questions(8))
    stopped.add_callback(After(2, lambda: os.kill(os.getpid(), signal.SIGTERM)))
    with pytest.raises(Terminated):
        stopped.train()
    assert checkpoints(tmp_path / "a") == ["checkpoint-2"]
    last = int(list(stopped.get_train_dataloader())[-1]["episodes"][0].result().trace.qid[1:])
    stopped = trainer("b", with_corrupt_image(tmp_path, 8, [last]))
    with pytest.raises(InputError, match=f"question 'q{last}': cannot read the image .*{last}.png"):
        stopped.train()
    assert checkpoints(tmp_path / "b") == [f"checkpoint-{stopped.state.global_step}"]


def test_a_full_disk_damages_nothing(folders, tmp_path):
    """A limit on file sizes makes real writes fail half way."""
    trainer, before = sampling_trainer(folders["qwen"], tmp_path, max_steps=2, save_total_limit=1, **SAVING), {}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill_disk():
        trainer.save_model()
        before.update(contents(tmp_path))
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))

    trainer.add_callback(After(1, fill_disk, "on_save"))
    try:
        for action in (trainer.train, trainer.save_model):
            with pytest.raises(InputError, match=r"cannot save in .*MB are free.*too large"):
                action()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(tmp_path) == before and checkpoints(tmp_path) == ["checkpoint-1"]


def test_a_corrupt_image_is_a_counted_skip_until_all_are(folders, tmp_path, capsys):
    trainer = sampling_trainer(folders["qwen"], tmp_path / "a", with_corrupt_image(tmp_path, 2, [1]))
    assert any(change.any() for change in tiny.update_of(trainer).values())
    assert trainer.state.log_history[0]["skipped_questions"] == 0.5
    assert "Skipping question 'q1': cannot read the image" in capsys.readouterr().err
    trainer = sampling_trainer(folders["qwen"], tmp_path / "b", with_corrupt_image(tmp_path, 2, [0, 1]), max_steps=9)
    with pytest.raises(InputError, match="no question of the last 5 batches could be asked"):
        trainer.train()


def test_a_reward_that_raises_is_named_and_progress_is_saved(folders, tmp_path):
    def brittle(group):
        return [1 / (group[0].qid != "q3")] * len(group)

    with pytest.raises(RuntimeError, match="reward term brittle failed on question 'q3': ZeroDivisionError"):
        sampling_trainer(folders["qwen"], tmp_path, terms=[brittle], max_steps=3).train()
    assert checkpoints(tmp_path) == ["checkpoint-1"]


def test_a_tool_that_raises_is_logged_once_and_counted(folders, caplog):
    def brittle() -> str:
        """Fails."""
        raise KeyError("oops")

    _, environment = tiny.load(folders["qwen"], [brittle])
    for episode in tiny.begin(environment, tiny.questions(1), 2)[0]:
        assert tiny.say(episode, environment.family, tiny.call(environment.family, "brittle"))
        assert episode.trace.turns[0].errors == ["'oops'"]
    assert caplog.text.count("The tool brittle raised an error") == 1


@pytest.mark.parametrize(
    ("where", "cause"), [("loss", "loss of step 2"), ("gradient", "weights after step 2"), ("sampling", "output")]
)
def test_what_is_not_finite_is_neither_applied_nor_saved(folders, tmp_path, where, cause):
    trainer = sampling_trainer(folders["qwen"], tmp_path, max_steps=3, **SAVING)

    def spoil(module, _, output):
        if trainer.state.global_step == 1 and module.training == (where != "sampling"):
            if where != "gradient":
                return output * torch.nan
            output.register_hook(lambda gradient: gradient * torch.nan)

    trainer.model.get_decoder().norm.register_forward_hook(spoil)
    with pytest.raises(InputError, match=f"{cause} .*not finite"):
        trainer.train()
    assert checkpoints(tmp_path) == ["checkpoint-1"]


def test_no_run_writes_over_another_or_over_its_own_later_checkpoints(folders, tmp_path):
    with occupying(tmp_path, "run"), pytest.raises(InputError, match="another run is writing"):
        sampling_trainer(folders["qwen"], tmp_path).train()
    sampling_trainer(folders["qwen"], tmp_path, max_steps=2, **SAVING).train("auto")
    before = contents(tmp_path / "checkpoint-2")
    with pytest.raises(InputError, match="would write over checkpoint-2"):
        sampling_trainer(folders["qwen"], tmp_path, max_steps=2, **SAVING).train(str(tmp_path / "checkpoint-1"))
    assert sampling_trainer(folders["qwen"], tmp_path, max_steps=2, **SAVING).train("auto").global_step == 2
    assert contents(tmp_path / "checkpoint-2") == before and len(checkpoints(tmp_path)) == 2


def test_tool_use_that_stays_at_zero_is_reported(folders, tmp_path):
    with pytest.warns(UserWarning, match="no trace of the last 5 batches got a crop"):
        sampling_trainer(folders["qwen"], tmp_path, max_steps=5, max_turn_tokens=1).train()


def test_memory_stays_flat_over_500_steps(learner, tmp_path):
    seen = []

    def note():
        gc.collect()
        kept = sum(type(each) in (torch.Tensor, Picture, Trace) for each in gc.get_objects())
        seen.append((kept, psutil.Process().memory_info().rss / 1e6))

    options = {"max_steps": 500, "logging_steps": 50, "per_device_train_batch_size": 4, "max_turn_tokens": 24}
    trainer = sampling_trainer(str(learner / "model"), tmp_path, learning_rate=1e-4, max_pixels=64 * 64, **options)
    for step in (100, 500):
        trainer.add_callback(After(step, note))
    trainer.train()
    assert trainer.state.log_history[-2]["tools/rate"] > 0.2
    print("Objects and megabytes at steps 100 and 500:", seen)
    assert seen[1][0] < seen[0][0] + 30 and seen[1][1] < seen[0][1] + 20


def test_code_that_comes_with_a_model_never_runs(project, capsys):
    for part in tiny.qwen():
        part.save_pretrained("model")
    Path("model/own.py").write_text("open('ran', 'w')\n")
    for path in (Path("model/config.json"), Path("model/processor_config.json"), Path("model/tokenizer_config.json")):
        classes = dict.fromkeys(["AutoConfig", "AutoModelForImageTextToText", "AutoProcessor"], "own.Own")
        path.write_text(json.dumps(json.loads(path.read_text()) | {"auto_map": classes}))
    sampling_trainer("model", "a", use_peft=False, beta=0.1).train()  # trl loads the reference model
    Path("model/config.json").write_text(json.dumps({"model_type": "own", "auto_map": classes}))
    with pytest.raises(SystemExit):
        main(["ask", "q0.png", "What?", "--model", "model"])
    assert "cannot load the model" in capsys.readouterr().err and not Path("ran").exists()
