"""How tokens are drawn, and how the model that draws them is run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, get_args

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from rtwi_train.core.errors import InputError
from rtwi_train.core.options import check, option, refuse_unused
from rtwi_train.core.plugins import Function
from rtwi_train.core.settings import DTYPES, Settings

PAPER_BUDGET = 32  # traces a question

BackendName = Literal["auto", "shared_prefix", "plain"]
BACKEND_HELP = "How the model is run. auto takes the fastest that fits the model."
CACHE_HELP = (
    "Memory for the keys, values and image features of traces being sampled. "
    "Default: most of what is free on the device."
)
COMPILE_HELP = "Compile the decoding step. Default: on a GPU."
SERVER_OPTIONS_HELP = "More options for the `vllm serve` that is started, with spaces between them."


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
    use_vllm: bool = option(False, "Start a vLLM server on this process's device, and sample on it.")
    vllm_server_options: str | None = option(None, SERVER_OPTIONS_HELP)
    default_settings: dict[str, Any] | None = option(None, "In a config: settings for a model that has none saved.")
    overrides: Mapping[str, Any] = field(default_factory=dict)  # of settings and sampling options, by name

    def __post_init__(self) -> None:
        check(self)
        try:
            Settings(**self.default_settings or {})
        except (InputError, TypeError) as error:
            raise InputError(f"default_settings: {error}") from None
        if self.use_vllm and self.vllm_url:
            raise InputError("use_vllm starts a server, and vllm_url names one that runs; give only one of them")
        if self.use_vllm or self.vllm_url:
            refuse_unused(self, ["backend", "cache_gb", "compile_decoding"], "a model that runs here, not on vLLM")
        if not self.use_vllm:
            refuse_unused(self, ["vllm_server_options"], "use_vllm")
