"""A pretend GPU, for a CUDA build of torch on a machine without one.

Its tensors say that they are on cuda:0, so that our code and the libraries take their GPU branches and CUDA's autocast
rules apply. They hold CPU data, and refuse to mix with CPU tensors as real ones do. It shows nothing about CUDA's own
kernels, memory or speed.

    tensors.py   the tensors, and counts of their operations and host transfers
    patches.py   `install()`, which makes torch report the device
    cases.py     what tests/integration/test_pretend_gpu.py runs on it

Installing it cannot be undone, so it runs in a process of its own: see `run`.
"""

import os
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent


def run(folder, *arguments):
    """Run Python with these arguments in `folder`, offline. It must call `patches.install()` before other imports."""
    library = folder / "no_streams.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, HERE / "no_streams.c"], check=True)
    environment = os.environ | {
        "LD_PRELOAD": str(library),
        "PYTHONPATH": os.pathsep.join(sys.path),
        "CUDA_VISIBLE_DEVICES": "",
        "DS_ACCELERATOR": "cpu",
        "HF_HUB_OFFLINE": "1",
        "HF_HOME": str(folder / "hub"),  # empty, so that no Hub kernel is cached
        "HF_DEACTIVATE_ASYNC_LOAD": "1",  # the pretend device exists on one thread only
        "USE_HUB_KERNELS": "YES",  # transformers' default, whatever this shell says
    }
    command = [sys.executable, *arguments]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-6000:]
    return done.stdout
