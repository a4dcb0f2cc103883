"""The benchmark's arithmetic and clock, and that its baseline, stock trl with its own tool loop, gives our update."""

import json
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from bench import meter
from bench.stock_vllm import _from_server
from bench_step import agreement, option_parser, speedups, workload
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


def test_a_long_tail_is_log_normal_and_the_same_in_every_batch(folder, tmp_path):
    options = f"--model {folder} --long-tail --questions 8 --turns 1 --turn-tokens 400 --repeats 2"
    work = workload(option_parser().parse_args(options.split()), 64, tmp_path)
    first, second = (
        [len(work.script(number, idx)[0]) for number in range(start, start + 8) for idx in range(8)]
        for start in (8, 16)
    )
    assert first == second and work.sampled_tokens == sum(first) and max(first) > 10 * 400
    assert np.median(first) == pytest.approx(400, rel=0.01) and np.log(first).std() == pytest.approx(1, rel=0.05)


@pytest.mark.parametrize("lengths", [[3, 3, 3, 3], [4, 1, 2, 3]])
def test_a_server_draws_each_turns_length_and_gets_the_pixels_once(lengths):
    pixels = []

    def generate(prompts, features, n, max_tokens):
        pixels.extend(images["kwargs_data"] for images in features if images["kwargs_data"])
        return {"prompt_ids": prompts, "completion_ids": [prompt * max_tokens for prompt in prompts for _ in range(n)]}

    output = _from_server(generate, lengths, [[7], [8]], [{"kwargs_data": "a"}, {"kwargs_data": "b"}], 2, max_tokens=99)
    assert output["completion_ids"] == [[token] * length for token, length in zip([7, 7, 8, 8], lengths, strict=True)]
    assert output["prompt_ids"] == [[7], [8]] and pixels == ["a", "b"]


@pytest.mark.slow
def test_the_benchmark_compares_equal_updates():
    small = ["--sides", "96", "--crop", "64", "--group-size", "2", "--turn-tokens", "30", "--uneven", "--jsonl"]
    output = finish(start(sys.executable, ROOT / "scripts/bench_step.py", *small))
    [line] = [json.loads(line) for line in output.splitlines() if line.startswith('{"side"')]
    assert line["side"] == 96 and line["difference"] < 1e-4
    assert all(line[side]["peak_mb"] > 0 < line[side]["seconds"]["rollout_vision"] for side in ("ours", "stock"))
    # Only the baseline encodes its images again for the update.
    assert line["ours"]["seconds"]["update_vision"] == 0 < line["stock"]["seconds"]["update_vision"]
