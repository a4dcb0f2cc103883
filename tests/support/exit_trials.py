"""Pairs of ranks that exit right after a collective, while gloo's threads are starved. Prints their exit codes."""

import atexit
import ctypes
import os
import sys
import tempfile
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from rtwi_train.backends import ranks


def connect(rank, store):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    ranks.gather(0)


def finishing(rank, store):
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {cores[rank % len(cores)]})
    atexit._run_exitfuncs()  # the libraries' own would let those threads in, most of the time
    atexit.register(ctypes.PyDLL(None).usleep, 20_000)  # with the GIL, for which those threads now start to wait
    connect(rank, store)
    for thread in Path("/proc/self/task").iterdir():
        if "runloop" in (thread / "comm").read_text():
            os.sched_setscheduler(int(thread.name), os.SCHED_IDLE, os.sched_param(0))
    sys.setswitchinterval(0.05)
    with ranks.together():
        pass


def failing(rank, store):
    """Rank 0 waits for a collective that rank 1, which has failed, never joins."""
    connect(rank, store)
    with ranks.together(timedelta(seconds=0.2)):
        if rank:
            raise ValueError
        dist.barrier()


if __name__ == "__main__":
    codes = []
    for _ in range(int(sys.argv[2])):
        store, children = Path(tempfile.mkdtemp(), "store"), []
        for rank in (0, 1):
            if not (child := os.fork()):
                globals()[sys.argv[1]](rank, store)
                sys.exit()
            children.append(child)
        codes += [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]
    print(codes)
