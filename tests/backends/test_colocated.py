"""Servers that we start. The `vllm` command is a relay to the stand-in, which refuses work while it sleeps."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest
import torch
from transformers import TrainerCallback

import tiny
import vllm_relay
from rtwi_train import InputError, Reasoner, RTWIConfig, RTWITrainer
from rtwi_train.backends.vllm import watchdog
from rtwi_train.backends.vllm.colocated import ColocatedServer
from rtwi_train.cli import main
from rtwi_train.core.trace_files import read_traces
from rtwi_train.models.loading import load_family
from vllm_stand_in import StandIn

pytestmark = pytest.mark.slow


@pytest.fixture
def stand_in(learner, tmp_path, monkeypatch):
    monkeypatch.setattr("rtwi_train.backends.vllm.server.RETRY_SECONDS", 0.02)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with StandIn(str(learner / "model")) as server:
        monkeypatch.setenv("VLLM_PYTHON", vllm_relay.install(tmp_path / "bin", server))
        server.starts = lambda: vllm_relay.starts(tmp_path / "bin")
        yield server
        server.shutdown()


def colocated(learner, tmp_path, **options):
    options = {**tiny.STEP, "use_vllm": True, "vllm_mode": "colocate", **options}
    options |= {"num_generations": 2, "per_device_train_batch_size": 2, "max_turn_tokens": 3}
    args = RTWIConfig(str(tmp_path / "run"), data=str(learner / "questions.jsonl"), **options)
    return RTWITrainer(str(learner / "model"), args, reward_terms=[tiny.variety])


def have_ended(pids):
    def is_running(pid):
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + 15
    while any(map(is_running, pids)) and time.monotonic() < deadline:
        time.sleep(0.02)
    return not any(map(is_running, pids))


def test_the_server_sleeps_through_each_update_follows_it_and_ends_with_the_run(stand_in, learner, tmp_path):
    class Watch(TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            asleep.append(stand_in.asleep)

    options = {"vllm_gpu_memory_utilization": 0.5, "vllm_max_model_length": 999, "vllm_server_options": "--seed 3"}
    trainer, asleep = colocated(learner, tmp_path, max_steps=2, lora_r=12, **options), []
    trainer.add_callback(Watch())
    trainer.train()
    assert asleep == [True, True]
    assert max(entry.get("sampler_gap/max", 0) for entry in trainer.state.log_history) < 1e-4
    [start] = stand_in.starts()
    expected = {"--gpu-memory-utilization": "0.5", "--max-model-len": "999", "--seed": "3", "--max-lora-rank": "16"}
    assert expected.items() <= start["options"].items() and "--no-enable-chunked-prefill" in start["options"]
    assert stand_in.keys == {"Bearer " + start["variables"]["VLLM_API_KEY"]}
    assert have_ended(start["pids"]) and not list(tmp_path.glob("*.log"))


def test_a_server_that_may_not_sleep_leaves_memory_for_the_update(stand_in, learner, tmp_path):
    colocated(learner, tmp_path, vllm_enable_sleep_mode=False).train()
    assert stand_in.starts()[0]["options"]["--gpu-memory-utilization"] == "0.3"
    assert stand_in.requests and "/sleep?level=1" not in stand_in.paths


def test_a_rank_s_server_gets_its_gpu_and_none_of_its_launcher_s_variables(stand_in, monkeypatch):
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_PORT", "TORCHELASTIC_USE_AGENT_STORE"):
        monkeypatch.setenv(name, "launcher's")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    monkeypatch.setattr("torch.cuda.mem_get_info", lambda device: (60, 80))
    monkeypatch.setattr("torch.cuda.empty_cache", lambda: stand_in.paths.append("emptied"))
    server = ColocatedServer(load_family(stand_in.folder), torch.device("cuda:1"), 8, ["--host", "127.0.0.2"])
    server.wake()
    server.stop()
    [start] = stand_in.starts()
    assert start["variables"]["CUDA_VISIBLE_DEVICES"] == "6" and "launcher's" not in start["variables"].values()
    assert (start["options"]["--gpu-memory-utilization"], start["options"]["--host"]) == ("0.65", "127.0.0.1")
    assert "--no-enable-chunked-prefill" not in start["options"] and stand_in.paths[-2:] == ["emptied", "/wake_up"]


def test_a_server_that_cannot_start_is_reported_with_its_log_and_without_its_key(stand_in, learner, tmp_path):
    with pytest.raises(InputError, match=r"(?s)has died.*is \*\*\*\nunrecognized arguments: --unknown.*status 1"):
        colocated(learner, tmp_path, vllm_server_options="--unknown").train()
    assert have_ended(stand_in.starts()[0]["pids"]) and len(list(tmp_path.glob("*.log"))) == 1


def test_a_server_that_dies_in_a_turn_stops_the_run_which_resumes_on_a_new_one(stand_in, learner, tmp_path):
    def kill_once(request, count):
        if "step-1" in request["model"] and len(starts := stand_in.starts()) == 1:
            with suppress(ProcessLookupError):
                os.kill(starts[0]["pids"][0], signal.SIGKILL)

    stand_in.on_token, trainer = kill_once, colocated(learner, tmp_path, max_steps=2)
    with pytest.raises(InputError, match=r"(?s)has died.*status -9"):
        trainer.train()
    assert trainer.train("latest").global_step == 2
    first, second = stand_in.starts()
    assert first["variables"]["VLLM_API_KEY"] != second["variables"]["VLLM_API_KEY"]
    assert have_ended(first["pids"] + second["pids"])


def test_a_missing_vllm_is_reported_before_the_weights_load(learner, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_PYTHON", str(tmp_path / "python"))
    monkeypatch.delattr("rtwi_train.training.preparing.Setup.load")
    with pytest.raises(FileNotFoundError, match="has no `vllm` command"):
        colocated(learner, tmp_path)


def test_eval_and_ask_start_a_server_and_end_it(stand_in, learner, tmp_path):
    command = ["eval", "--model", stand_in.folder, "--data", str(learner / "questions.jsonl"), "--limit", "1"]
    main([*command, "--budget", "2", "--use-vllm", "--dtype", "bfloat16", "--out", str(tmp_path / "out")])
    assert len(list(read_traces(tmp_path / "out/traces.jsonl"))) == 2
    assert stand_in.starts()[0]["options"]["--dtype"] == "bfloat16" and have_ended(stand_in.starts()[0]["pids"])
    stand_in.requests.clear()
    Reasoner(stand_in.folder, use_vllm=True, mode="offline", budget=2).ask(tiny.noise(64, 64), "What is it?")
    assert stand_in.requests and have_ended(stand_in.starts()[1]["pids"])


def test_nothing_is_left_after_the_parent_is_killed():
    server = "sleep 300 & echo $PPID $$ $!; wait"
    script = (
        "import os, subprocess, sys\n"
        "subprocess.run([sys.executable, sys.argv[1], str(os.getpid()), *sys.argv[2:]], start_new_session=True)"
    )
    command = [sys.executable, "-c", script, watchdog.__file__, "sh", "-c", server]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as parent:
        pids = list(map(int, parent.stdout.readline().split()))
        assert len(pids) == 3 and all(map(psutil.pid_exists, pids))
        parent.kill()
    assert have_ended(pids)
