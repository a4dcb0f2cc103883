import math
import multiprocessing
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

import gpu_check
from gpu_check import Check, Row
from launching import ROOT, finish, start

SCRIPT = ROOT / "scripts/gpu_check.sh"


def table(output):
    """The rows below the header, by name."""
    rows = [Row(*line[2:-2].split(" | ")) for line in output.splitlines() if line.startswith("| ")]
    return {row.name: row for row in rows[2:]}


@pytest.mark.slow
def test_without_a_gpu_it_refuses():
    assert "torch sees no CUDA GPU" in finish(start(SCRIPT), succeeds=False)


@pytest.mark.slow
def test_the_tiny_form_measures_every_row():
    rows = table(finish(start(SCRIPT, "--tiny")))
    assert [name.split()[0] for name in rows] == ["Accuracy"] * 3 + ["Memory"] + ["Speed"] * 2 + ["vLLM"] * 2
    assert all(row.result == "skipped" and "vLLM" in row.measured for row in list(rows.values())[-2:])
    errors = [float(row.measured) for name, row in rows.items() if "log-prob" in name or "gradient" in name]
    assert len(errors) == 4 and all(0 < error < 1e-4 for error in errors)


def test_the_time_limits_leave_room_within_ten_minutes():
    assert sum(check.seconds for check in gpu_check.CHECKS) <= 570


@pytest.mark.parametrize(("error", "result"), [(0.02, "ok"), (0.04, "FAILED"), (math.nan, "FAILED")])
def test_an_error_far_beyond_a_plain_passes_rounding_fails(monkeypatch, error, result):
    errors = dict.fromkeys(["logprobs", "sampler_gap", "gradient"], error)
    errors |= {"plain_logprobs": 0.01, "plain_gradient": 0.01}
    monkeypatch.setattr(gpu_check, "in_fresh_process", lambda *_: errors)
    assert [row.result for row in gpu_check.accuracy(None, None)] == [result] * 3


@pytest.mark.parametrize(("speedup", "tokens", "result"), [(2.1, 710, "ok"), (1.9, 690, "below target")])
def test_a_step_and_decoding_are_held_to_their_targets_against_vllm(monkeypatch, speedup, tokens, result):
    line = {"speedup": speedup, "update_speedup": 1, "difference": 0.5, "agree": False, "dtype": "bfloat16"}
    line |= {side: {"seconds": {"total": 1}} for side in ("ours", "stock")}
    monkeypatch.setattr(gpu_check, "why_not_colocated", lambda: None)
    monkeypatch.setattr(gpu_check, "measure", lambda *_: line | {"tokens_a_second": {"ours": tokens, "vllm": 1000}})
    assert [row.result for row in gpu_check.against_vllm(None, None)] == [result, "FAILED", result]


def run_out_of_memory():
    raise torch.OutOfMemoryError("CUDA out of memory.\nTried | to allocate")


def in_worker(function, *arguments):
    def rows(*_):
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            pool.submit(function, *arguments).result()
        return [Row("a row", "1", "1", "ok")]

    return rows


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_check_that_fails_crashes_or_hangs_costs_only_its_own_rows(monkeypatch, capsys):
    checks = [
        Check("Hang", in_worker(time.sleep, 60), "", 0.3),
        Check("First", in_worker(int), "", 20),
        Check("Full", in_worker(run_out_of_memory), "", 20),
        Check("Crash", in_worker(os._exit, 1), "", 20),
        Check("Last", in_worker(time.sleep, 0.3), "", 0.1),  # it gets the time that the others left
    ]
    monkeypatch.setattr(gpu_check, "CHECKS", checks)
    monkeypatch.setattr(gpu_check, "prepare_processes", lambda ranks: None)
    monkeypatch.setattr(gpu_check, "workload", lambda *_: None)
    monkeypatch.setattr(sys, "argv", ["gpu_check.py", "--tiny"])
    started = time.monotonic()
    with pytest.raises(SystemExit) as end:
        gpu_check.main()
    hang, first, full, crash, last = table(capsys.readouterr().out).values()
    assert end.value.code == 1 and time.monotonic() - started < 50
    assert [row.result for row in (first, full, crash, hang, last)] == ["ok", "FAILED", "FAILED", "FAILED", "ok"]
    assert "out of memory" in full.measured and "stopped after 0.3 s" in hang.measured
