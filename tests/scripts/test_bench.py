"""The benchmark's arithmetic and clock, and that its baseline, stock trl with its own tool loop, gives our update."""

import json
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from bench import meter
from bench_step import agreement, speedups
from launching import ROOT, finish, start


def test_speedups_of_a_worked_example():
    stock = {"rollout_vision": 10, "rollout": 8, "update_vision": 10, "update": 20, "total": 48}
    ours = {"rollout_vision": 1, "rollout": 2, "update_vision": 0, "update": 5, "total": 8}
    # Our update reuses the rollout's image features, and is charged their second: 30 s against 6.
    assert speedups(ours, stock, has_rollout=True) == {"speedup": 6, "update_speedup": 5}
    trained_tower = ours | {"update_vision": 10, "total": 16, "rollout": 0}
    assert speedups(trained_tower, stock, has_rollout=True) == {"speedup": 3, "update_speedup": 2}


def test_a_gradient_of_the_wrong_scale_or_not_finite_does_not_agree():
    gradient = np.array([3.0, 4.0])
    assert agreement(1.0001 * gradient, gradient, "float32")["agree"]
    assert agreement(1.5 * gradient, gradient, "bfloat16") == {"difference": 0.5, "agree": False}
    assert not agreement(np.nan * gradient, gradient, "bfloat16")["agree"]


def test_the_meter_gives_each_second_to_its_phase_and_leaves_out_the_warm_up(monkeypatch):
    clock = [0]
    monkeypatch.setattr(meter, "now", lambda: clock[0])

    def spend(seconds):
        clock[0] += seconds

    class ImageProcessor:
        def __call__(self):
            spend(1)

    images, tower = ImageProcessor(), SimpleNamespace(forward=lambda: spend(2))
    family = SimpleNamespace(processor=SimpleNamespace(image_processor=images))
    monkeypatch.setattr(meter, "vision_modules", lambda model: {"visual": tower})
    timer = meter.Meter(SimpleNamespace(family=family, iterations=1, repeats=2), None)
    sample = timer.as_rollout(lambda: (images(), tower.forward(), spend(10)))
    for step, update_seconds in enumerate([1000, 20, 40], 1):
        sample()
        tower.forward()
        spend(update_seconds)
        timer.on_step_end(None, SimpleNamespace(global_step=step), None)
    assert timer.seconds() == {"rollout_vision": 3, "rollout": 10, "update_vision": 2, "update": 30, "total": 45}


@pytest.mark.slow
def test_the_benchmark_compares_equal_updates():
    small = ["--sides", "96", "--crop", "64", "--group-size", "2", "--turn-tokens", "30", "--uneven", "--jsonl"]
    output = finish(start(sys.executable, ROOT / "scripts/bench_step.py", *small))
    [line] = [json.loads(line) for line in output.splitlines() if line.startswith('{"side"')]
    assert line["side"] == 96 and line["difference"] < 1e-4
    assert all(line[side]["peak_mb"] > 0 < line[side]["seconds"]["rollout_vision"] for side in ("ours", "stock"))
    # Only the baseline encodes its images again for the update.
    assert line["ours"]["seconds"]["update_vision"] == 0 < line["stock"]["seconds"]["update_vision"]
