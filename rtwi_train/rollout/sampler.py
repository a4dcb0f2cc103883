"""A base model with exchangeable adapters, ready to sample traces here or on a vLLM server."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from peft import PeftConfig, load_peft_weights

from rtwi_train.backends import ranks
from rtwi_train.backends.base import Engine
from rtwi_train.backends.sampling import derived_seed
from rtwi_train.backends.shared_prefix.engine import LocalEngine
from rtwi_train.backends.vllm.engine import VLLMEngine
from rtwi_train.backends.vllm.server import VLLMServer, server_for_rank
from rtwi_train.core.errors import InputError
from rtwi_train.core.files import absolute
from rtwi_train.core.question import Question
from rtwi_train.core.sampling import SamplerOptions, Sampling
from rtwi_train.core.settings import Settings, load_settings, overridden
from rtwi_train.core.trace import Trace
from rtwi_train.data.fingerprints import weights_digest
from rtwi_train.evaluation.live import LivePlan
from rtwi_train.models.families.base import Family
from rtwi_train.models.loading import base_model_of, has_fast_bfloat16, load_adapter, load_family, load_model
from rtwi_train.models.policy import Policy
from rtwi_train.rollout.episode import Environment
from rtwi_train.rollout.loop import roll_out
from rtwi_train.rollout.posing import Skip
from rtwi_train.rollout.tools import Toolbox
from rtwi_train.rtwi.voting import VoteOptions

PAPER_MAX_TOKENS = 51_200
PAPER_BUDGET = 32


def paper_sampling(family: Family) -> Sampling:
    """From Table 7 of the RTWI paper."""
    return Sampling(temperature=0.6, top_k=20, top_p=0.95) if family.thinking else Sampling()


class Sampler:
    """The weights are loaded when they are first needed, and with a server never."""

    def __init__(self, model: str | None, adapters: Sequence[str], options: SamplerOptions) -> None:
        bases = {base_model_of(adapter) for adapter in adapters}
        if model is None and len(bases) != 1:
            raise InputError("name the model, or give adapters of one base model")
        self.model_name: str = model or bases.pop()
        self._options, self._family = options, load_family(self.model_name)
        self._toolbox = Toolbox(options.tools, self._family.boxes_in_pixels)
        self._sampling = overridden(paper_sampling(self._family), options.overrides)
        self._policy: Policy | None = None
        self._adapter: str | None = None
        self.server = self._connect(options.vllm_url, adapters) if options.vllm_url else None
        own_dtype = options.dtype or ("bfloat16" if has_fast_bfloat16() else "float32")
        self.dtype = self.server.dtype if self.server else own_dtype

    def settings(self, adapter: str | None) -> Settings:
        limits = dict.fromkeys(("max_turn_tokens", "max_completion_length"), PAPER_MAX_TOKENS)
        untrained = overridden(Settings(self._family.system_prompt), limits)
        saved = load_settings(adapter, self.model_name, tool_names=self._toolbox.names, default=untrained)
        return overridden(saved, self._options.overrides)

    def use(self, adapter: str | None) -> None:
        """Put an adapter on the base model, in place of the last one."""
        if self._policy is None and not self.server:
            device = f"cuda:{torch.cuda.current_device()}" if torch.cuda.is_available() else "cpu"
            model = load_model(self.model_name, self.dtype, device_map=device)
            self._policy = Policy(model.requires_grad_(False).eval(), self._family)
        if adapter == self._adapter:
            return
        if self.server:
            name = f"rtwi-{adapter and derived_seed(absolute(adapter), weights_digest(adapter))}"  # alike on all ranks
            self.server.use_adapter((name, absolute(adapter)) if adapter else None)
        elif self._policy:
            model = self._policy.model.unload() if self._adapter else self._policy.model
            self._policy.model = load_adapter(model, adapter).eval() if adapter else model
        self._adapter = adapter

    def engine(self) -> Engine:
        if self.server:
            return VLLMEngine(self.server, self._family, self._sampling, self._options.batch_size)
        assert self._policy is not None
        return LocalEngine(self._policy, self._sampling, self._options.batch_size)

    def sample(
        self,
        questions: Sequence[Question],
        adapter: str | None,
        settings: Settings,
        vote: VoteOptions,
        control: str | None = None,
        skip: Skip | None = None,
    ) -> Iterator[list[Trace]]:
        self._family.check_questions(questions)
        self.use(adapter)
        environment, budget = Environment(self._family, settings, self._toolbox, control), vote.budget or PAPER_BUDGET
        wave, plan = (self._options.wave, partial(LivePlan, vote, budget)) if vote.mode == "online" else (budget, None)
        for group in roll_out(self.engine(), environment, questions, wave, plan, skip):
            yield [episode.trace for episode in group]

    def _connect(self, urls: str, adapters: Sequence[str]) -> VLLMServer:
        if self._options.dtype:
            raise InputError("a vLLM server chooses its own dtype; leave dtype out")
        server = VLLMServer(server_for_rank(urls, ranks.rank()), self.model_name, self._family)
        for adapter in adapters:
            server.check_adapter(adapter, PeftConfig.from_pretrained(adapter), load_peft_weights(adapter, "cpu"))
        return server
