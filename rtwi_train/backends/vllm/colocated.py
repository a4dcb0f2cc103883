"""A vLLM server that this process starts on its own device, and that ends with it."""

import os
import re
import secrets
import subprocess
import sys
import weakref
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from tempfile import NamedTemporaryFile

import torch

from rtwi_train.backends.shared_prefix.recurrence import recurrent_layers
from rtwi_train.backends.vllm import watchdog
from rtwi_train.backends.vllm.command import MAX_MODEL_LENGTH, free_port, serve_command
from rtwi_train.backends.vllm.server import KEY_VARIABLE, VLLMServer, check_family
from rtwi_train.core.errors import InputError
from rtwi_train.models.families.base import Family

START_SECONDS = 1800  # it may have to download the model and compile it
SPARE_MEMORY = 0.1  # the share of the GPU that the server leaves free by default
LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # the limits that vLLM takes
LOG_LINES = 30
# With these, vLLM would try to join the trainer's ranks.
_LAUNCHERS_VARIABLE = re.compile(r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|TORCHELASTIC_.*")


class ColocatedServer(VLLMServer):
    """`options` go to `vllm serve`, and replace those that are fitted to the model and the device."""

    def __init__(
        self, family: Family, device: torch.device, lora_rank: int, options: Sequence[str], timeout: float = 240.0
    ) -> None:
        check_family(family)
        model, key, port = family.config.name_or_path, secrets.token_hex(16), free_port()
        fitted = ["--max-model-len", str(min(MAX_MODEL_LENGTH, family.context_length))]
        fitted += ["--max-lora-rank", str(next((limit for limit in LORA_RANKS if limit >= lora_rank), lora_rank))]
        if recurrent_layers(family.config):  # vLLM does not start unless the states of so many sequences fit
            fitted += ["--max-num-seqs", "128"]
        variables = {name: value for name, value in os.environ.items() if not _LAUNCHERS_VARIABLE.fullmatch(name)}
        variables |= {KEY_VARIABLE: key, "VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1"}
        if device.type == "cuda":
            torch.cuda.empty_cache()
            free, total = torch.cuda.mem_get_info(device)
            fitted += ["--gpu-memory-utilization", f"{max(free / total - SPARE_MEMORY, 0.01):.2f}"]
            visible, index = os.environ.get("CUDA_VISIBLE_DEVICES"), device.index or 0
            variables["CUDA_VISIBLE_DEVICES"] = visible.split(",")[index].strip() if visible else str(index)
        else:
            fitted += ["--dtype", "float32"]
            variables["VLLM_TARGET_DEVICE"] = "cpu"
        address = ["--host", "127.0.0.1", "--port", str(port)]
        command, variables = serve_command(model, [*fitted, *options, *address], variables)
        with NamedTemporaryFile(prefix="rtwi-vllm-", suffix=".log", delete=False) as log:
            self._log = Path(log.name)
            self._process = subprocess.Popen(
                [sys.executable, "-I", watchdog.__file__, str(os.getpid()), *command],
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # which also keeps Ctrl-C from it
            )
        self.stop = weakref.finalize(self, _stop, self._process, self._log)  # also called when Python exits
        print(f"Starting vLLM; its log is {self._log}", file=sys.stderr)
        try:
            super().__init__(f"http://127.0.0.1:{port}", model, family, max(timeout, START_SECONDS), key)
        except BaseException:
            self.stop()
            raise
        self._timeout = timeout

    def sleep(self) -> None:
        """Give up the GPU's memory. Level 1 moves weights and adapters to the host, and empties the caches."""
        self.retry(partial(self._request, "/sleep?level=1", {}))

    def wake(self) -> None:
        """Take the memory back. Loading an adapter needs it too."""
        torch.cuda.empty_cache()
        self.retry(partial(self._request, "/wake_up", {}))

    def _check_alive(self) -> None:
        if self._process.poll() is not None:
            end = map(self.quote, self._log.read_text(errors="replace").splitlines()[-LOG_LINES:])
            raise InputError("\n".join([f"the vLLM server has died. Its log, {self._log}, ends:", *end]))


def _stop(process: subprocess.Popen[bytes], log: Path) -> None:
    """The log of a server that died is kept."""
    if process.poll() is None:
        process.terminate()
        process.wait()
        log.unlink(missing_ok=True)
