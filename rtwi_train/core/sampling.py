"""How tokens are drawn, and how the model that draws them is run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, get_args

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from rtwi_train.core.options import check, option, refuse_unused
from rtwi_train.core.plugins import Function
from rtwi_train.core.settings import DTYPES

PAPER_BUDGET = 32  # traces a question

BackendName = Literal["auto", "shared_prefix", "plain"]
BACKEND_HELP = "How the model is run. auto takes the fastest that fits the model."
CACHE_HELP = (
    "Memory for the keys, values and image features of traces being sampled. "
    "Default: most of what is free on the device."
)
COMPILE_HELP = "Compile the decoding step. Default: on a GPU."


@dataclass(frozen=True)
class Sampling:
    temperature: PositiveFloat = option(1.0, "Divides the logits.")
    top_k: NonNegativeInt = option(0, "Draw from this many likeliest tokens. 0 is all, and 1 is greedy.")
    top_p: Annotated[float, Field(gt=0, le=1)] = option(1.0, "Draw from the likeliest tokens that sum to this.")

    def __post_init__(self) -> None:
        check(self)


@dataclass(frozen=True)
class SamplerOptions:
    batch_size: PositiveInt = option(64, "Traces sampled at a time.")
    wave: PositiveInt = option(8, "Traces of one question that an online run samples ahead.")
    dtype: str | None = option(None, "The weights' type; by default bfloat16 on a GPU.", choices=DTYPES)
    tools: Sequence[str | Function] = option((), "Your own tools, as module:function.")
    vllm_url: str | None = option(None, "Sample on this vLLM server. Ranks share out a list with commas.")
    backend: BackendName = option("auto", BACKEND_HELP, choices=get_args(BackendName))
    cache_gb: PositiveFloat | None = option(None, CACHE_HELP)
    compile_decoding: bool | None = option(None, COMPILE_HELP)
    overrides: Mapping[str, Any] = field(default_factory=dict)  # of settings and sampling options, by name

    def __post_init__(self) -> None:
        check(self)
        if self.vllm_url:
            refuse_unused(self, ["backend", "cache_gb", "compile_decoding"], "a model that runs here, not on vllm_url")
