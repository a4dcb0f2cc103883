"""Keeping a vLLM server current with the adapter that is being trained. A colocated one is also run from here."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from uuid import uuid4

from torch import nn

from rtwi_train.backends import ranks
from rtwi_train.backends.base import Backend
from rtwi_train.backends.vllm.colocated import ColocatedServer
from rtwi_train.backends.vllm.command import find_vllm
from rtwi_train.backends.vllm.engine import VLLMEngine
from rtwi_train.backends.vllm.server import VLLMServer, check_family, server_for_rank
from rtwi_train.core.sampling import Sampling
from rtwi_train.models.families.base import Family
from rtwi_train.training.checkpoints import saving
from rtwi_train.training.config import RTWIConfig

Gather = Callable[[list[nn.Parameter]], AbstractContextManager[object]]

SLEEPLESS_MEMORY = 0.3  # trl's default share of the GPU, which leaves room for the update


class ServedAdapter:
    """Without a `server`, it starts one when that is first needed, and so knows what memory the trainer leaves."""

    def __init__(self, server: VLLMServer | None, backend: Backend, args: RTWIConfig) -> None:
        self._server, self._model, self._family, self._args = server, backend.model, backend.family, args
        self._folder = Path(args.output_dir, ".served").resolve()  # where the server reads it
        self._step, self._name = -1, ""  # of the adapter in that folder
        self._trained = {name: value for name, value in self._model.named_parameters() if value.requires_grad}
        if server:
            server.check_adapter("this adapter", self._model.active_peft_config, self._trained)

    def engine(self, sampling: Sampling, batch_size: int) -> VLLMEngine:
        assert self._server, "a colocated server samples only inside the trainer's `sampling`"
        return VLLMEngine(self._server, sampling, batch_size)

    def write(self, step: int, gathered: Gather) -> None:
        """All ranks call this together. It does nothing if this step's weights are written."""
        if step == self._step:
            return
        self._name, is_writer = ranks.gather(f"rtwi-step-{step}-{uuid4().hex[:8]}")[0], self._args.should_save
        if is_writer:
            shutil.rmtree(self._folder, ignore_errors=True)
        with saving(self._folder, is_writer) as drafts, gathered(list(self._trained.values())):
            if is_writer:
                options = {"selected_adapters": ["default"], "save_embedding_layers": False}
                self._model.save_pretrained(drafts / self._name, state_dict=self._trained, **options)
        self._step = step

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Inside, the server is awake and has the adapter that was written last."""
        sleeps = self._args.vllm_enable_sleep_mode
        if self._server is None:
            self._server = self._start()
            self._server.check_adapter("this adapter", self._model.active_peft_config, self._trained)
        elif isinstance(self._server, ColocatedServer) and sleeps:
            self._server.wake()
        self._server.use_adapter((self._name, str(self._folder / self._name)))
        yield
        if isinstance(self._server, ColocatedServer) and sleeps:
            self._server.sleep()

    def close(self) -> None:
        """Ends a colocated server, and leaves nothing of the run on another."""
        if self._name and self._args.should_save:  # else the folder may be another process's
            shutil.rmtree(self._folder, ignore_errors=True)
        self._step, self._name = -1, ""
        if isinstance(self._server, ColocatedServer):
            self._server.stop()
            self._server = None
        elif self._server:
            self._server.use_adapter(None)

    def _start(self) -> ColocatedServer:
        args, options, rank = self._args, [], self._model.active_peft_config.r
        if args.vllm_enable_sleep_mode and args.device.type == "cuda":  # on a CPU, sleep only pauses it
            options += ["--enable-sleep-mode"]
        if share := args.vllm_gpu_memory_utilization or (not args.vllm_enable_sleep_mode and SLEEPLESS_MEMORY):
            options += ["--gpu-memory-utilization", str(share)]
        if args.vllm_max_model_length:
            options += ["--max-model-len", str(args.vllm_max_model_length)]
        options += (args.vllm_server_options or "").split()
        return ColocatedServer(self._family, args.device, rank, options, args.vllm_server_timeout)


def connect(args: RTWIConfig, family: Family) -> VLLMServer | None:
    """This rank's server in server mode. For a colocated one, this only checks that it can be started."""
    if args.use_vllm and args.vllm_mode == "server":
        url = server_for_rank(args.vllm_server_base_url, ranks.rank())
        return VLLMServer(url, family.config.name_or_path, family, args.vllm_server_timeout)
    if args.use_vllm:
        check_family(family)
        find_vllm()
    return None
