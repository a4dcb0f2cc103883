"""Two real ranks on the CPU, started with the committed accelerate configs."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForImageTextToText

import on_ranks
import tiny
import vllm_relay
from launching import ROOT, finish, free_port, launch, launcher, start, stop
from on_ranks import UPDATES, weights
from rtwi_train.cli import main
from rtwi_train.core.trace_files import read_groups
from vllm_stand_in import StandIn

pytestmark = [pytest.mark.slow, pytest.mark.distributed]
ENGINES = {
    "ddp": [2, "DistributedDataParallel", 0, False],
    "zero2": [2, "DeepSpeedEngine", 2, False],
    "zero3": [2, "DeepSpeedEngine", 3, True],
}


@pytest.fixture(scope="module")
def root(tmp_path_factory, folders, learner):
    """Models, adapters to start from, and what one process makes of each scenario."""
    root = tmp_path_factory.mktemp("ranks")
    shutil.copytree(learner, root, dirs_exist_ok=True)
    for family, vision in {(family, options.get("train_vision", False)) for family, options in UPDATES.values()}:
        shutil.copytree(folders[family], root / family, dirs_exist_ok=True)
        tiny.scripted_trainer(root / family, root / f"{family}-{vision}", train_vision=vision).save_model()
    for name in UPDATES:
        trainer = on_ranks.update_trainer(root, name, root / "alone" / name, 1)
        trainer.save_model(str(root / "before" / name))
        trainer.train()
        trainer.save_model()
    return root


@pytest.fixture(scope="module", params=ENGINES)
def run(request, root):
    """The mode's folder, and what each rank saw."""
    mode, out = request.param, root / request.param
    with StandIn(str(root / "model")) as first, StandIn(str(root / "model")) as second:
        servers = first, second  # the first also serves both ranks in server mode
        for rank, server in enumerate(servers):
            vllm_relay.install(out / f"bin-{rank}", server)
        launch(mode, ROOT / "tests/support/on_ranks.py", mode, root, out, first.url)
        for server in servers:
            server.shutdown()
    seen = [json.loads((out / f"rank-{rank}.json").read_text()) for rank in range(2)]
    for of_rank, server in zip(seen, servers, strict=True):
        of_rank["colocated"] = [path for path in server.paths if path.startswith(("/sleep", "/wake_up"))]
    assert seen[0]["engine"] == ENGINES[mode]
    return out, seen


def checkpoints(folder):
    return sorted(path.name for path in folder.iterdir() if path.is_dir() and path.name not in ("traces", "eval"))


@pytest.mark.parametrize("name", UPDATES)
def test_two_ranks_save_the_update_of_one_process(run, root, name):
    before, alone, ours = (weights(folder / name) for folder in (root / "before", root / "alone", run[0]))
    assert {key: value.shape for key, value in ours.items()} == {key: value.shape for key, value in before.items()}
    # The weights hold a small update to fewer digits than a gradient has.
    tiny.assert_close(*({key: each[key] - before[key] for key in before} for each in (ours, alone)), 1e-3)


def test_two_ranks_log_the_validation_loss_of_one_process(run, root):
    states = (json.loads((folder / "cold start/trainer_state.json").read_text()) for folder in (root / "alone", run[0]))
    [alone], [ours] = ([row["eval_loss"] for row in state["log_history"] if "eval_loss" in row] for state in states)
    assert ours == pytest.approx(alone, rel=1e-4)


@pytest.mark.rtap
def test_two_ranks_train_the_generator_of_one_process(run, root):
    before, alone, ours = (weights(folder / "r-tap/confidence") for folder in (root / "before", root / "alone", run[0]))
    # Adam turns the rounding of a tiny gradient into a whole step, so the tensors are compared as one.
    changes = ({"all": torch.cat([(each[key] - before[key]).flatten() for key in before])} for each in (ours, alone))
    tiny.assert_close(*changes, 1e-2)


def test_two_ranks_go_back_to_the_healthy_checkpoint_after_a_collapse(run):
    folder = run[0] / "collapsed"
    assert checkpoints(folder) == ["checkpoint-1", "checkpoint-2", "checkpoint-3"]
    tiny.assert_close(weights(folder), weights(folder / "checkpoint-1"), 0)
    assert any((value != weights(folder / "checkpoint-3")[key]).any() for key, value in weights(folder).items())


def test_a_server_gets_the_whole_adapter_from_any_mode(run):
    gaps = [entry["sampler_gap/max"] for entry in run[1][0]["served"] if "loss" in entry]
    assert len(gaps) == 2 and max(gaps) < 1e-4


def test_a_rank_without_work_takes_half_of_the_other_s(run):
    passes = [seen["scored in work on one rank"] for seen in run[1]]
    first, second = ([qid for qids in of_rank for qid in qids if qid != "idle"] for of_rank in passes)
    assert len(first) == len(second) == 8 and {*first, *second} == {"q0", "q2"}


def test_both_ranks_sample_ahead_across_an_epoch_s_end(run):
    assert [seen["ahead"] for seen in run[1]] == [list("000011")] * 2  # the step of each request's adapter


def test_each_rank_has_a_colocated_server_of_its_own(run):
    assert [seen["colocated"] for seen in run[1]] == [["/sleep?level=1", "/wake_up", "/sleep?level=1"]] * 2


def test_sampling_and_evaluation_with_uneven_turns(run, root):
    out, [seen, _] = run
    steps = [entry for entry in seen["log"] if "loss" in entry]
    assert len(steps) == 2 and all(entry["tools/rate"] > 0 and entry["sampler_gap/max"] < 1e-4 for entry in steps)
    assert [entry["eval_questions"] for entry in seen["log"] if "eval_rtwi" in entry] == [3, 3]
    assert sorted(group[0].qid for group in read_groups(out / "unbroken/eval/step-000002.jsonl")) == ["q0", "q1", "q2"]
    assert 1e-5 < seen["bf16"][0]["sampler_gap/mean"] < 0.05
    assert seen["dtypes"] == ["torch.bfloat16", "torch.float32"]  # rounded frequencies would move far positions
    for name in ("unbroken", "bf16"):
        model = PeftModel.from_pretrained(AutoModelForImageTextToText.from_pretrained(root / "model"), out / name)
        assert all(value.any() for key, value in model.named_parameters() if "lora_" in key)


def test_sigterm_on_one_rank_saves_and_the_resumed_run_ends_as_an_unbroken_one(run):
    out, seen = run
    assert [each["sigterm"] for each in seen] == ["Terminated: 143"] * 2
    assert checkpoints(out / "terminated") == ["checkpoint-1"]
    tiny.assert_close(weights(out / "terminated"), weights(out / "unbroken"), 0)


def test_a_new_learning_rate_scales_the_next_update_and_a_new_clipping_norm_changes_it(run):
    start, same, slower = (weights(run[0] / name) for name in ("terminated/checkpoint-1", "unbroken", "slower"))
    expected = {key: (same[key] - start[key]) / 4 for key in start}
    tiny.assert_close({key: slower[key] - start[key] for key in start}, expected, 1e-3)
    assert not any(value.equal(same[key]) for key, value in weights(run[0] / "clipped").items())


@pytest.mark.parametrize(
    ("fault", "cause", "saved"),
    [
        ("changed", "beta was 0.0 and is now 0.1", []),
        ("reward", "reward term fails_on_rank_1 failed on question", ["checkpoint-1"]),
        ("nan", "the loss of step 1 is not finite on rank 1", []),
        ("disk", "No space left on device", ["checkpoint-1"]),
    ],
)
def test_a_fault_on_one_rank_stops_both(run, fault, cause, saved):
    out, seen = run
    assert all(cause in each[fault] for each in seen), seen[0][fault]
    assert checkpoints(out / fault) == saved


def test_the_recipes_run_on_one_device_and_on_two_nodes(project, folders):
    launch("one-gpu", ROOT / "recipes/sft.py", "--config", "sft.yaml", "--model_name_or_path", folders["qwen"])
    recipe = [ROOT / "recipes/grpo.py", "--config", "grpo.yaml", "--use_cpu", "false", "--ddp_backend", "gloo"]
    command = launcher("multi-node", free_port())
    nodes = [start(*command, "--machine_rank", rank, *recipe) for rank in "01"]
    try:
        for node in nodes:
            finish(node)
    finally:
        stop(nodes[1])
    before, after = weights("sft"), weights("grpo")
    assert before.keys() == after.keys()
    assert not any(torch.equal(before[name], after[name]) for name in before)
    assert Path("grpo/checkpoint-2/rng_state_1.pth").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="sets the priority of threads")
@pytest.mark.parametrize(("ending", "codes"), [("finishing", [0] * 10), ("failing", [1, 1])])
def test_ranks_exit_without_aborting_or_hanging(ending, codes):
    output = finish(start(sys.executable, ROOT / "tests/support/exit_trials.py", ending, str(len(codes) // 2)))
    assert output.splitlines()[-1] == str(codes)


def test_ranks_share_out_an_evaluation(learner, tmp_path, capsys):
    command = ["eval", "--model", str(learner / "model"), "--data", str(learner / "questions.jsonl"), "--limit", "3"]
    command += ["--budget", "4", "--top-k", "1", "--controls", "crop-withheld", "--out"]
    output = launch("ddp", "-m", "rtwi_train", *command, tmp_path / "two")
    main([*command, str(tmp_path / "one")])
    assert output.count("Report:") == 1
    one, two = (
        sorted((trace.model, trace.qid, trace.idx, trace.token_ids) for group in read_groups(path) for trace in group)
        for path in (tmp_path / "one/traces.jsonl", tmp_path / "two/traces.jsonl")
    )
    assert one == two and len(two) == 2 * 3 * 4
    assert sorted(path.name for path in (tmp_path / "two").iterdir()) == sorted(
        path.name for path in (tmp_path / "one").iterdir()
    )
