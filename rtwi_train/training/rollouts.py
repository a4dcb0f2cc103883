"""Where a training run's traces are sampled: on the model itself, or on a vLLM server that has its adapter."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from uuid import uuid4

from peft import PeftModel
from trl.distributed import DistributedBackend
from trl.models import unwrap_model_for_generation

from rtwi_train.backends import ranks
from rtwi_train.backends.base import Engine
from rtwi_train.backends.sampling import Sampling
from rtwi_train.backends.shared_prefix.engine import LocalEngine
from rtwi_train.backends.vllm.engine import VLLMEngine
from rtwi_train.backends.vllm.server import VLLMServer, server_for_rank
from rtwi_train.core.errors import InputError
from rtwi_train.models.families.base import Family
from rtwi_train.models.policy import is_sharded
from rtwi_train.training.checkpoints import saving

SERVED = ".served"  # in the run's folder: the adapter that the server reads


@contextmanager
def whole_model(trainer: Any) -> Iterator[None]:
    """All ranks enter this together. Inside, ZeRO-3's weights are gathered, and running them needs no other rank."""
    stack = ExitStack()
    if is_sharded(trainer.model):
        # Hidden from trl, which would turn checkpointing off, and on again without its options.
        checkpointed = [each for each in trainer.model.modules() if vars(each).get("gradient_checkpointing")]
        for module in checkpointed:
            module.gradient_checkpointing = False
        stack.enter_context(unwrap_model_for_generation(trainer.model_wrapped, trainer.accelerator))
        for module in checkpointed:
            module.gradient_checkpointing = True
    try:
        yield
    finally:
        stack.close()  # trl puts ZeRO-3's hooks back only if it sees no exception


class LocalRollouts:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def engine(self, sampling: Sampling) -> Engine:
        return LocalEngine(self._trainer.policy, sampling, self._trainer.args.rollout_batch_size)

    @contextmanager
    def current(self) -> Iterator[None]:
        """Inside, each rank samples from the current weights as much as it likes."""
        with whole_model(self._trainer):
            self._trainer.model.eval()
            try:
                yield
            finally:
                self._trainer.model.train()

    def close(self) -> None:
        pass


class ServerRollouts:
    def __init__(self, trainer: Any, server: VLLMServer) -> None:
        self._trainer, self._server, self._step = trainer, server, -1
        if not isinstance(model := trainer.policy.model, PeftModel):
            raise InputError("use_vllm needs use_peft: the server is kept current through a LoRA adapter")
        self._trained = {name: value for name, value in model.named_parameters() if value.requires_grad}
        server.check_adapter("this adapter", model.active_peft_config, self._trained)

    def engine(self, sampling: Sampling) -> Engine:
        return VLLMEngine(self._server, self._trainer.policy.family, sampling, self._trainer.args.rollout_batch_size)

    @contextmanager
    def current(self) -> Iterator[None]:
        if self._step != self._trainer.state.global_step:
            self._send_adapter()
            self._step = self._trainer.state.global_step
        yield

    def close(self) -> None:
        """Leaves nothing of the run on the server."""
        if self._server.adapter and self._trainer.args.should_save:  # else the folder may be another process's
            shutil.rmtree(self._folder, ignore_errors=True)
        self._step = -1
        self._server.use_adapter(None)

    @property
    def _folder(self) -> Path:
        return Path(self._trainer.args.output_dir, SERVED).resolve()

    def _send_adapter(self) -> None:
        trainer, is_writer = self._trainer, self._trainer.args.should_save
        name = ranks.gather(f"rtwi-step-{trainer.state.global_step}-{uuid4().hex[:8]}")[0]
        if is_writer:
            shutil.rmtree(self._folder, ignore_errors=True)
        gathered = DistributedBackend(trainer.accelerator).gather_params(list(self._trained.values()))
        with saving(self._folder, is_writer) as drafts, gathered:
            if is_writer:
                own = {"selected_adapters": ["default"], "state_dict": self._trained, "save_embedding_layers": False}
                trainer.policy.model.save_pretrained(drafts / name, **own)
        with ranks.together(), trainer.termination.at_once():
            self._server.use_adapter((name, str(self._folder / name)))


def connect(args: Any, family: Family) -> VLLMServer | None:
    if not args.use_vllm:
        return None
    url = server_for_rank(args.vllm_server_base_url, ranks.rank())
    return VLLMServer(url, family.config.name_or_path, family, args.vllm_server_timeout)
