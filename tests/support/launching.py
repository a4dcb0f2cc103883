"""Starting scripts through `accelerate launch`, with the committed configs, on CPU ranks."""

import os
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",  # DeepSpeed builds an op with ninja
}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def launcher(mode, port=None):
    command = [
        sys.executable,
        "-m",
        "accelerate.commands.launch",
        "--config_file",
        ROOT / f"configs/accelerate/{mode}.yaml",
    ]
    meeting = ["--main_process_ip", "127.0.0.1", "--main_process_port", str(port or free_port())]
    return command if mode == "one-gpu" else [*command, "--num_processes", "2", *meeting]


def start(*command):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command, env=os.environ | ENVIRONMENT, **pipes)


def finish(process, succeeds=True):
    """Its output. A hang is a failure."""
    try:
        output, _ = process.communicate(timeout=600)
    except subprocess.TimeoutExpired as error:
        raise AssertionError(f"It hangs:\n{(error.output or b'')[-6000:].decode(errors='replace')}") from None
    finally:
        stop(process)
    assert (process.returncode == 0) == succeeds, output[-6000:]
    return output


def stop(process):
    """With all that it started."""
    with suppress(psutil.NoSuchProcess):
        if process.poll() is None:
            for each in [*psutil.Process(process.pid).children(recursive=True), process]:
                each.kill()


def launch(mode, *arguments):
    return finish(start(*launcher(mode), *arguments))
