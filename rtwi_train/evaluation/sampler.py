"""A base model with exchangeable adapters, ready to sample traces."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from rtwi_train.errors import InputError
from rtwi_train.evaluation.live import LivePlan
from rtwi_train.models.loading import base_model_of, has_fast_bfloat16, load_adapter, load_model, load_processor
from rtwi_train.models.policy import Policy
from rtwi_train.plugins import Function
from rtwi_train.question import Question
from rtwi_train.rollout.episode import Environment
from rtwi_train.rollout.loop import roll_out
from rtwi_train.rollout.sampling import Sampling
from rtwi_train.rollout.tools import Toolbox
from rtwi_train.settings import Settings, load_settings, overridden
from rtwi_train.trace import Trace
from rtwi_train.voting import VoteOptions

# The RTWI paper's, from its Table 7.
THINKING_SAMPLING, INSTRUCT_SAMPLING = Sampling(temperature=0.6, top_k=20, top_p=0.95), Sampling()
PAPER_MAX_TOKENS = 51_200
PAPER_BUDGET = 32


@dataclass(frozen=True)
class SamplerOptions:
    batch_size: int = 64
    wave: int = 8  # traces of one question that a live run samples ahead
    dtype: str | None = None
    tools: Sequence[str | Function] = ()
    overrides: Mapping[str, Any] = field(default_factory=dict)  # of settings and sampling options, by name


class Sampler:
    """The weights are loaded when they are first needed."""

    def __init__(self, model: str | None, adapters: Sequence[str], options: SamplerOptions) -> None:
        bases = {base_model_of(adapter) for adapter in adapters}
        if model is None and len(bases) != 1:
            raise InputError("name the model, or give adapters of one base model")
        self.model_name: str = model or bases.pop()
        self.dtype = options.dtype or ("bfloat16" if has_fast_bfloat16() else "float32")
        self._options, self._toolbox = options, Toolbox(options.tools)
        self._policy: Policy | None = None
        self._adapter: str | None = None
        overridden(INSTRUCT_SAMPLING, options.overrides)  # checks them

    def settings(self, adapter: str | None) -> Settings:
        untrained = Settings(max_turn_tokens=PAPER_MAX_TOKENS, max_completion_length=PAPER_MAX_TOKENS)
        saved = load_settings(adapter, self.model_name, tool_names=self._toolbox.names, default=untrained)
        return overridden(saved, self._options.overrides)

    def use(self, adapter: str | None) -> Policy:
        """Put an adapter on the base model, in place of the last one."""
        if self._policy is None:
            model = load_model(self.model_name, self.dtype, device_map="cuda" if torch.cuda.is_available() else "cpu")
            self._policy = Policy(model.requires_grad_(False).eval(), load_processor(model))
        if adapter != self._adapter:
            model = self._policy.model.unload() if self._adapter else self._policy.model
            self._policy.model = load_adapter(model, adapter).eval() if adapter else model
            self._adapter = adapter
        return self._policy

    def sample(
        self,
        questions: Sequence[Question],
        adapter: str | None,
        settings: Settings,
        vote: VoteOptions,
        control: str | None = None,
    ) -> Iterator[list[Trace]]:
        policy, options, budget = self.use(adapter), self._options, vote.budget or PAPER_BUDGET
        environment = Environment(policy.family, settings, self._toolbox, control)
        sampling = overridden(THINKING_SAMPLING if policy.family.thinking else INSTRUCT_SAMPLING, options.overrides)
        wave, plan = (options.wave, partial(LivePlan, vote, budget)) if vote.mode == "online" else (budget, None)
        for group in roll_out(policy, environment, questions, wave, sampling, options.batch_size, plan):
            yield [episode.trace for episode in group]
