"""Sampling the next batch during the update."""

import os
import signal
import threading

import pytest
from transformers import TrainerCallback

import tiny
from rtwi_train import InputError, RTWIConfig, RTWITrainer
from rtwi_train.core.errors import Terminated
from vllm_stand_in import StandIn

pytestmark = pytest.mark.slow


@pytest.fixture
def server(folders, monkeypatch):
    monkeypatch.setattr("rtwi_train.backends.vllm.server.RETRY_SECONDS", 0.02)
    with StandIn(folders["qwen"]) as server:
        yield server
        server.shutdown()


def ahead(server, out, **options):
    """Five questions, of which an epoch takes four in two batches. Each trace is one request."""
    options = {
        **{"use_vllm": True, "vllm_server_base_url": server.url, "sample_ahead": True, "shuffle_dataset": True},
        **{"num_generations": 2, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 5},
        **{"max_turn_tokens": 2, "learning_rate": 0.02, **options},
    }
    args = RTWIConfig(str(out), **tiny.SETTINGS | tiny.STEP | options)
    return RTWITrainer(server.folder, args, tiny.questions(5), reward_terms=[tiny.variety])


def sampled_with(server):
    """For each batch that the server sampled, how many updates its adapter had had."""
    steps = [int(request["model"].split("-")[2]) for request in server.requests]
    server.requests.clear()
    assert steps == [step for step in steps[::4] for _ in range(4)]
    return steps[::4]


def test_each_batch_is_sampled_during_the_update_before_it_across_epochs(server, tmp_path):
    class Meet(TrainerCallback):
        """The server and the update each wait for the other, so they must run at once."""

        def on_pre_optimizer_step(self, args, state, *_, **__):
            if state.global_step == 1:
                both.wait()

    def meet(request, count):
        if len(server.requests) > 8 and request is server.requests[8] and count == 0:
            both.wait()

    trainer, both, server.on_token = ahead(server, tmp_path), threading.Barrier(2, timeout=20), meet
    trainer.add_callback(Meet())
    trainer.train()
    assert sampled_with(server) == [0, 0, 1, 2, 3]
    assert list(server.models) == [server.folder]
    first, *later = (entry for entry in trainer.state.log_history if "loss" in entry)
    assert first["sampler_gap/max"] < 1e-4 < max(entry["sampler_gap/max"] for entry in later)


def test_evaluation_does_not_change_the_course_of_training(server, tmp_path):
    tiny.write_questions(tmp_path / "held-out.jsonl", tiny.questions(1))
    evaluating = {"eval_data": str(tmp_path / "held-out.jsonl"), "eval_budget": 1, "eval_steps": 1}
    updates = [tiny.update_of(ahead(server, tmp_path / "run", max_steps=3, **more)) for more in ({}, evaluating)]
    tiny.assert_close(*updates, 0)


def test_a_signal_abandons_the_batch_ahead_and_a_resumed_run_goes_on_ahead(server, tmp_path):
    def stall(request, count):
        if len(server.requests) > 8 and request is server.requests[8] and count == 0:
            updated.wait(20)
            os.kill(os.getpid(), signal.SIGTERM)
            waited.append(stopped.wait(20))

    class Updated(TrainerCallback):
        def on_step_begin(self, args, state, *_, **__):
            if state.global_step == 2:
                updated.set()

    trainer, updated, stopped, waited = ahead(server, tmp_path), threading.Event(), threading.Event(), []
    server.on_token = stall
    trainer.add_callback(Updated())
    with pytest.raises(Terminated):
        trainer.train()
    assert not waited and (tmp_path / "checkpoint-2").exists()
    stopped.set()
    with StandIn(server.folder) as other:
        ahead(other, tmp_path).train("latest")
        other.shutdown()
    assert sampled_with(other) == [2, 2, 3]


def test_a_failure_of_the_batch_ahead_keeps_the_update_that_ran_beside_it(server, tmp_path):
    def fail(request, count):
        if "step-1" in request["model"]:
            raise ConnectionError

    server.on_token = fail
    with pytest.raises(InputError, match="did not answer"):
        ahead(server, tmp_path, vllm_server_timeout=0.1).train()
    assert (tmp_path / "checkpoint-2").exists()
