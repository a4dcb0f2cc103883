"""Keeping a vLLM server current with the adapter that is being trained."""

import shutil
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from uuid import uuid4

from peft import PeftModel
from torch import nn

from rtwi_train.backends import ranks
from rtwi_train.backends.vllm.server import VLLMServer, server_for_rank
from rtwi_train.models.families.base import Family
from rtwi_train.training.checkpoints import saving
from rtwi_train.training.config import RTWIConfig
from rtwi_train.training.termination import Termination

Gather = Callable[[list[nn.Parameter]], AbstractContextManager[object]]


class ServedAdapter:
    def __init__(self, server: VLLMServer, model: PeftModel, args: RTWIConfig) -> None:
        self._server, self._model, self._step, self._is_writer = server, model, -1, args.should_save
        self._folder = Path(args.output_dir, ".served").resolve()  # where the server reads it
        self._trained = {name: value for name, value in model.named_parameters() if value.requires_grad}
        server.check_adapter("this adapter", model.active_peft_config, self._trained)

    def send(self, step: int, gathered: Gather, termination: Termination) -> None:
        """All ranks call this together. It does nothing if the server has this step's weights."""
        if step == self._step:
            return
        name = ranks.gather(f"rtwi-step-{step}-{uuid4().hex[:8]}")[0]
        if self._is_writer:
            shutil.rmtree(self._folder, ignore_errors=True)
        with saving(self._folder, self._is_writer) as drafts, gathered(list(self._trained.values())):
            if self._is_writer:
                options = {"selected_adapters": ["default"], "save_embedding_layers": False}
                self._model.save_pretrained(drafts / name, state_dict=self._trained, **options)
        with ranks.together(), termination.at_once():
            self._server.use_adapter((name, str(self._folder / name)))
        self._step = step

    def close(self) -> None:
        """Leaves nothing of the run on the server."""
        if self._server.adapter and self._is_writer:  # else the folder may be another process's
            shutil.rmtree(self._folder, ignore_errors=True)
        self._step = -1
        self._server.use_adapter(None)


def connect(args: RTWIConfig, family: Family) -> VLLMServer | None:
    """This rank's server, if the run uses any."""
    if not args.use_vllm:
        return None
    url = server_for_rank(args.vllm_server_base_url, ranks.rank())
    return VLLMServer(url, family.config.name_or_path, family, args.vllm_server_timeout)
