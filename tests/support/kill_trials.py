"""Run by test_faults.py. Kills runs at random moments, resumes them, and prints how each trial ended.

Runs are forked from this process, which spares each the seconds of importing.
"""

import json
import multiprocessing
import os
import random
import signal
import sys
import time
from pathlib import Path

import deepspeed  # noqa: F401 - accelerate imports it in every run
import psutil
from safetensors.numpy import load_file

import tiny
from rtwi_train.training.checkpoints import DRAFTS

OPTIONS = {"max_steps": 6, "save_strategy": "steps", "save_steps": 1, "save_total_limit": 1, "shuffle_dataset": True}
OPTIONS |= {"optim": "adamw_torch", "learning_rate": 0.01, "lr_scheduler_type": "linear", "num_iterations": 2}


def train(folder, out):
    os.dup2(2, 1)
    trainer = tiny.sampling_trainer(folder, out, **OPTIONS)
    trainer.train("auto")
    trainer.save_model()


def begin(folder, out):
    process = multiprocessing.get_context("fork").Process(target=train, args=(folder, out))
    process.start()
    return process


def finish(folder, out):
    process = begin(folder, out)
    process.join()
    assert process.exitcode == 0
    return {name: value.tobytes() for name, value in load_file(out / "adapter_model.safetensors").items()}


def cpu_seconds(process, whose=""):
    times = process.cpu_times()
    return getattr(times, whose + "user") + getattr(times, whose + "system")


def main(folder, root, trials):
    before = cpu_seconds(psutil.Process(), "children_")
    rng, unbroken = random.Random(0), finish(folder, root / "unbroken")
    whole = cpu_seconds(psutil.Process(), "children_") - before  # wall time would depend on the load
    for trial in range(trials):
        out, due = root / str(trial), rng.uniform(0, 0.9) * whole
        process = begin(folder, out)
        while process.is_alive() and cpu_seconds(psutil.Process(process.pid)) < due:
            time.sleep(0.005)
        while trial % 2 and process.is_alive() and not (out / DRAFTS).exists():  # every other kill waits for a save
            time.sleep(0.001)
        time.sleep(rng.uniform(0, 0.02))
        process.kill()
        process.join()
        state = {"killed": process.exitcode == -signal.SIGKILL, "in a save": (out / DRAFTS).exists()}
        print(json.dumps({**state, "same": finish(folder, out) == unbroken}), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
