"""The benchmark runs, and its baseline, stock trl with its own tool loop, gives our update."""

import json
import sys

import pytest

from launching import ROOT, finish, start


@pytest.mark.slow
def test_the_benchmark_compares_equal_updates():
    small = ["--sides", "96", "--crop", "64", "--group-size", "2", "--turn-tokens", "30", "--uneven", "--jsonl"]
    output = finish(start(sys.executable, ROOT / "scripts/bench_step.py", *small))
    [line] = [json.loads(line) for line in output.splitlines() if line.startswith('{"side"')]
    assert line["side"] == 96 and line["difference"] < 1e-4
    assert line["speedup"] == line["stock"]["seconds"]["total"] / line["ours"]["seconds"]["total"]
    assert all(line[side]["peak_mb"] > 0 < line[side]["seconds"]["rollout_vision"] for side in ("ours", "stock"))
