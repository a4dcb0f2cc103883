import json
import os
import subprocess
import sys

import pytest

from rtwi_train.core.trace_files import read_traces


@pytest.mark.slow
def test_the_demo_learns_to_use_its_crops_without_answers(tmp_path):
    offline = {**os.environ, "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-m", "rtwi_train", "demo", "--out", "demo"]
    subprocess.run(command, cwd=tmp_path, env=offline, check=True)
    accuracy = {name: row["pass@1"] for name, row in json.loads((tmp_path / "demo/summary.json").read_text()).items()}
    assert accuracy["after"] >= max(0.8, accuracy["before"] + 0.2)
    assert accuracy["crops withheld"] < 0.35  # chance is 0.25
    assert all(trace.ground_truth is None for trace in read_traces(tmp_path / "demo/adapter/traces/step-000000.jsonl"))
