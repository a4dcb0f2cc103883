"""How tokens are drawn, and how the model that draws them is run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from rtwi_train.core.errors import InputError
from rtwi_train.core.plugins import Function

BackendName = Literal["auto", "shared_prefix", "plain"]
BACKEND_HELP = "How the model is run. auto takes the fastest that fits the model."


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0

    def __post_init__(self) -> None:
        if not (self.temperature > 0 and self.top_k >= 0 and 0 < self.top_p <= 1):
            raise InputError("sampling needs temperature > 0, top_k >= 0 and 0 < top_p <= 1; top_k 1 is greedy")


@dataclass(frozen=True)
class SamplerOptions:
    batch_size: int = 64
    wave: int = 8  # traces of one question that a live run samples ahead
    dtype: str | None = None
    tools: Sequence[str | Function] = ()
    vllm_url: str | None = None
    backend: BackendName = "auto"
    overrides: Mapping[str, Any] = field(default_factory=dict)  # of settings and sampling options, by name
