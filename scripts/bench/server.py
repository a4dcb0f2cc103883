"""A vLLM server for the baseline, on this machine alone."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec

import httpx
import torch

from rtwi_train.backends.vllm.command import free_port

MEMORY_SHARE = 0.3  # of a GPU, for vLLM; trl's default
_VARIABLES = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_SERVER_DEV_MODE": "1",
}
_ON_CPU = {"VLLM_TARGET_DEVICE": "cpu", "VLLM_CPU_KVCACHE_SPACE": "4", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}


def why_not_colocated() -> str | None:
    """None if trl can run vLLM in its own process."""
    if not find_spec("vllm"):
        return "vLLM is not installed in this environment"
    return None if torch.cuda.is_available() else "colocated vLLM needs a GPU"


@contextmanager
def serving(python: str, model: str, dtype: str, max_length: int) -> Iterator[str]:
    """Yields the server's URL once it answers. `python` is that of vLLM's environment."""
    port, on_gpu = free_port(), torch.cuda.is_available()
    command = [
        *(python, "-m", "vllm.entrypoints.openai.api_server", "--model", model, "--dtype", dtype),
        *("--host", "127.0.0.1", "--port", str(port), "--max-model-len", str(max_length)),
        *("--enable-scale-out", "--enable-prefix-caching"),
        *("--max-num-batched-tokens", str(max(max_length, 8192))),  # which also limits an image's tokens
        *("--limit-mm-per-prompt", '{"video": 0}', "--mm-processor-kwargs", '{"do_resize": false}'),
        *(("--gpu-memory-utilization", str(MEMORY_SHARE)) if on_gpu else ("--enforce-eager",)),
    ]
    variables = {**({} if on_gpu else _ON_CPU), **os.environ, **_VARIABLES, "PYTHONPATH": ""}
    print("Starting vLLM", file=sys.stderr)
    with tempfile.TemporaryFile() as log:
        server = subprocess.Popen(command, stdout=log, stderr=log, env=variables, start_new_session=True)
        try:
            while not _is_healthy(url := f"http://127.0.0.1:{port}"):
                if server.poll() is not None:
                    log.seek(0)
                    sys.exit(f"vLLM did not start:\n{log.read().decode(errors='replace')[-3000:]}")
                time.sleep(0.5)
            yield url
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
            server.wait()


def _is_healthy(url: str) -> bool:
    with suppress(httpx.TransportError):
        return httpx.get(f"{url}/health", trust_env=False).is_success
    return False
