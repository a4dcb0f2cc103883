"""A base model with exchangeable adapters, here or on a vLLM server, for evaluation and inference."""

import gc
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import cast

import torch
from peft import PeftConfig, load_peft_weights

from rtwi_train.backends import ranks
from rtwi_train.backends.base import Backend, Engine
from rtwi_train.backends.choosing import choose_backend
from rtwi_train.backends.sampling import derived_seed
from rtwi_train.backends.vllm.colocated import ColocatedServer
from rtwi_train.backends.vllm.engine import VLLMEngine
from rtwi_train.backends.vllm.server import VLLMServer, server_for_rank
from rtwi_train.core.errors import InputError
from rtwi_train.core.files import absolute
from rtwi_train.core.question import Question
from rtwi_train.core.sampling import PAPER_BUDGET, SamplerOptions, Sampling
from rtwi_train.core.settings import overridden
from rtwi_train.core.trace import Trace
from rtwi_train.data.fingerprints import weights_digest
from rtwi_train.models.loading import base_model_of, has_fast_bfloat16, load_adapter, load_family, load_model
from rtwi_train.rollout.environment import Environment
from rtwi_train.rollout.plans import plan_for
from rtwi_train.rollout.prefetch import Skip
from rtwi_train.rollout.sampler import Sampler, paper_sampling
from rtwi_train.rtwi.voting import VoteOptions

PAPER_LIMITS = {"max_turn_tokens": 51_200, "max_completion_length": 51_200}  # for a model without saved settings


class EvaluatedModel:
    """The weights are loaded when they are first needed, and with a server never."""

    def __init__(self, model: str | None, adapters: Sequence[str], options: SamplerOptions, dry: bool = False) -> None:
        """A fully fine-tuned checkpoint of the model may stand among the `adapters`. `dry` calls no server."""
        self._whole = {name for name in adapters if _is_whole_model(name)}
        if self._whole and (options.vllm_url or options.use_vllm):
            raise InputError(f"{min(self._whole)} is no adapter, so a vLLM server cannot take it; give it as --model")
        bases = {base_model_of(adapter) for adapter in adapters if adapter not in self._whole}
        if model is None and len(bases) != 1:
            raise InputError("name the model, or give adapters of one base model")
        self.name: str = model or bases.pop()
        self._options, self.family = options, load_family(self.name)
        if others := [name for name in self._whole if load_family(name).name != self.family.name]:
            raise InputError(f"{min(others)} is not a {self.family.name} model, as {self.name} is")
        self._backend: Backend | None = None
        self._adapter: str | None = None
        settings = [self.environment(adapter).settings for adapter in adapters] or [self.environment(None).settings]
        is_served = options.vllm_url or options.use_vllm
        self.server = self._connect(adapters) if is_served and not dry else None
        if self.server:
            self.dtype = self.server.dtype
        elif not is_served:
            self.dtype = options.dtype or ("bfloat16" if has_fast_bfloat16() else "float32")
            self._new_backend = choose_backend(vars(options), self.family, *settings)

    def environment(self, adapter: str | None) -> Environment:
        """The conversation that the adapter was trained with, or else the model."""
        untrained = PAPER_LIMITS | (self._options.default_settings or {})
        return Environment.load(self.family, adapter, self._options.tools, self._options.overrides, untrained)

    def sampling(self, environment: Environment) -> Sampling:
        """It depends on whether the conversation has thinking."""
        return overridden(paper_sampling(environment.family), self._options.overrides)

    def use(self, adapter: str | None) -> None:
        """Put an adapter on the base model, in place of the last one."""
        if self.server and adapter != self._adapter:
            name = f"rtwi-{adapter and derived_seed(absolute(adapter), weights_digest(adapter))}"  # alike on all ranks
            self.server.use_adapter((name, absolute(adapter)) if adapter else None)
        elif not self.server and (self._backend is None or adapter != self._adapter):
            weights, lora = (adapter, None) if adapter and adapter in self._whole else (self.name, adapter)
            if self._backend is None or self._whole & {adapter, self._adapter}:
                self._backend = None
                gc.collect()  # so that the device need not hold two models
                model = load_model(weights, self.dtype, device_map=_device()).requires_grad_(False)
            else:
                model = self._backend.model.unload() if self._adapter else self._backend.model
            self._backend = self._new_backend((load_adapter(model, lora) if lora else model).eval())
        self._adapter = adapter

    def sample(
        self, questions: Sequence[Question], environment: Environment, vote: VoteOptions, skip: Skip | None = None
    ) -> Iterator[list[Trace]]:
        """With the adapter that is in `use`. Online, the vote decides while sampling how many traces to take."""
        wave, new_plan = self.wave_size(vote), partial(plan_for, vote)
        sampler, _ = self.start(environment)
        for group in sampler.sample(questions, wave, new_plan, skip):
            yield [episode.trace for episode in group]

    def start(self, environment: Environment) -> tuple[Sampler, Engine]:
        """A new engine for the adapter that is in `use`, and its sampler, whose traces end where its cache does."""
        new_engine = partial(VLLMEngine, self.server) if self.server else cast(Backend, self._backend).engine
        engine = new_engine(sampling := self.sampling(environment), batch_size := self._options.batch_size)
        if engine.cache_tokens == 0:
            raise InputError("the cache is too small for any question; raise cache_gb")
        environment = replace(environment, cache_tokens=engine.cache_tokens)
        return Sampler(environment, lambda *_: engine, sampling, batch_size), engine

    def wave_size(self, vote: VoteOptions) -> int:
        """How many of a question's traces are sampled together."""
        return self._options.wave if vote.mode == "online" else vote.budget or PAPER_BUDGET

    def _connect(self, adapters: Sequence[str]) -> VLLMServer:
        options, configs = self._options, {adapter: PeftConfig.from_pretrained(adapter) for adapter in adapters}
        if options.vllm_url and options.dtype:
            raise InputError("a vLLM server chooses its own dtype; leave dtype out")
        if options.vllm_url:
            server = VLLMServer(server_for_rank(options.vllm_url, ranks.rank()), self.name, self.family)
        else:
            rank = max((getattr(config, "r", 0) for config in configs.values()), default=0)
            flags = (["--dtype", options.dtype] if options.dtype else []) + (options.vllm_server_options or "").split()
            server = ColocatedServer(self.family, torch.device(_device()), rank, flags)
            weakref.finalize(self, server.stop)  # the next data set's server needs the GPU
        for adapter, config in configs.items():
            server.check_adapter(adapter, config, load_peft_weights(adapter, "cpu"))
        return server


def _is_whole_model(name: str) -> bool:
    return Path(name, "config.json").exists() and not Path(name, "adapter_config.json").exists()


def _device() -> str:
    return f"cuda:{torch.cuda.current_device()}" if torch.cuda.is_available() else "cpu"
