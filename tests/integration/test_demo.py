import json
import os
import subprocess
import sys

import pytest


@pytest.mark.slow
def test_the_demo_learns_to_use_its_crops(tmp_path):
    offline = {**os.environ, "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-m", "rtwi_train", "demo", "--out", "demo"]
    subprocess.run(command, cwd=tmp_path, env=offline, check=True)
    accuracy = {name: row["pass@1"] for name, row in json.loads((tmp_path / "demo/summary.json").read_text()).items()}
    assert accuracy["after"] >= max(0.8, accuracy["before"] + 0.2)
    assert accuracy["crops withheld"] < 0.15
