"""Talking to a vLLM server: checking that it fits, giving it an adapter, and outlasting a lost connection."""

import os
import re
import ssl
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import contextmanager, suppress
from threading import Event, Lock
from typing import Any, TypeVar

import httpx
from peft import LoraConfig

from rtwi_train.backends.sampling import TOP_TOKENS
from rtwi_train.core.addresses import check_address
from rtwi_train.core.errors import InputError
from rtwi_train.core.files import absolute
from rtwi_train.models.families.base import Family
from rtwi_train.models.families.qwen import Qwen

Result = TypeVar("Result")

KEY_VARIABLE = "VLLM_API_KEY"
LOGPROBS = TOP_TOKENS + 1  # the sampled token takes one place, even when it is not among the likeliest
STREAM_TIMEOUT = 900  # seconds without a token; a request may queue behind long ones
RETRY_SECONDS = 1.0
_SUPPORTED_LORA = re.compile(
    r".*\.language_model\.layers\.\d+\.\w+\.(?:shared_expert\.)?(\w+)\.lora_[AB]\.(default\.)?weight"
)


class Refused(InputError):
    """The server answered with an HTTP error."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class VLLMServer:
    """One server, checked when this is made. `timeout` is how many seconds it may stay out of reach."""

    def __init__(self, url: str, model: str, family: Family, timeout: float = 240.0, key: str | None = None) -> None:
        check_address(url, "the vLLM server", KEY_VARIABLE)
        check_family(family)
        self.url, self._model, self._timeout = url.rstrip("/").removesuffix("/v1"), absolute(model), timeout
        self._key = key or os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):  # httpx's own error would quote the key
            raise InputError(f"{KEY_VARIABLE} must be one line of ASCII")
        self._client = httpx.Client(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            trust_env=False,  # a cluster's web proxy cannot reach its nodes
            verify=ssl.create_default_context(),  # the system's certificates, and SSL_CERT_FILE
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),  # one for each running turn
        )
        self.family, self._adapter_lock = family, Lock()
        self.adapter: tuple[str, str] | None = None  # its name on the server, and its folder
        self._config = self.retry(self._checked_config)
        self.dtype: str = self._config["model_config"]["dtype"].removeprefix("torch.")
        self.context_length: int = self._config["model_config"]["max_model_len"]
        family.context_length = min(family.context_length, self.context_length)  # it limits the conversation too

    @property
    def model_name(self) -> str:
        """The name that requests must ask for."""
        return self.adapter[0] if self.adapter else self._config["model_config"]["served_model_name"]

    def check_adapter(self, label: str, config: LoraConfig, tensor_names: Iterable[str]) -> None:
        """Refuse an adapter that vLLM cannot apply whole: it would leave parts out without an error."""
        lora = self._config["lora_config"]
        if not lora:
            raise self.unfit("was started without --enable-lora")
        if self._config["parallel_config"]["data_parallel_size"] > 1:
            raise self.unfit("has data-parallel replicas, and only one would get the adapter; start separate servers")
        layers = set()
        for name in tensor_names:
            supported = _SUPPORTED_LORA.fullmatch(name)
            if not supported or (lora.get("target_modules") and supported[1] not in lora["target_modules"]):
                raise InputError(
                    f"the vLLM server would ignore part of {label}, such as {name}. It takes plain LoRA on the "
                    "language model's layers. Sample without vLLM, or serve the result of `rtwi merge`"
                )
            layers.add(supported[1])
        if "in_proj_z" in layers and "in_proj_qkv" not in layers:
            raise InputError(f"vLLM cannot load {label}, which has LoRA on in_proj_z but not on in_proj_qkv")
        for option in ("rank_pattern", "alpha_pattern", "alora_invocation_tokens", "layer_replication"):
            if getattr(config, option, None):
                raise InputError(f"the vLLM server would ignore the {option} of {label}")
        if config.r > lora["max_lora_rank"]:
            raise self.unfit(f"takes adapters up to rank {lora['max_lora_rank']}, and {label} has rank {config.r}")

    def use_adapter(self, adapter: tuple[str, str] | None) -> None:
        """Load (name, folder) in place of the last adapter. New weights need a new name: the prefix cache uses it."""
        previous, self.adapter = self.adapter, adapter
        self.retry(self._load_adapter)
        if previous and previous != adapter:
            with suppress(Refused, httpx.TransportError):  # another rank was first, or the server is gone
                self._request("/v1/unload_lora_adapter", {"lora_name": previous[0]})

    @contextmanager
    def stream(self, path: str, body: object = None, timeout: float = STREAM_TIMEOUT) -> Iterator[httpx.Response]:
        """A GET, or with a body a POST. Redirects are not followed, so the key goes to this server alone."""
        method = "GET" if body is None else "POST"
        with self._client.stream(method, self.url + path, json=body, timeout=timeout) as response:
            if not response.is_success:
                status = response.status_code
                reason = (
                    f"set {KEY_VARIABLE}" if status == 401 else self.quote(response.read().decode(errors="replace"))
                )
                raise Refused(f"the vLLM server at {self.url} refused {path} (HTTP {status}): {reason}", status)
            yield response

    def retry(self, action: Callable[[], Result], cancelled: Event | None = None, progress: Sized = ()) -> Result:
        """Repeat `action` while the server is out of reach. The timeout starts again whenever `progress` has grown."""
        lost_at = None
        while True:
            progress_before = len(progress)
            try:
                if lost_at is not None:  # it may have restarted, with other options and without the adapter
                    self._checked_config()
                    self._load_adapter()
                return action()
            except (Refused, httpx.TransportError, ConnectionError) as error:
                # A first 404 may mean that a restart lost the adapter.
                if isinstance(error, Refused) and error.status < 500 and (error.status != 404 or lost_at is not None):
                    raise
                reason = self.quote(str(error)) or type(error).__name__
            self._check_alive()
            if lost_at is None or len(progress) > progress_before:
                lost_at = time.monotonic()
                if not cancelled:  # not once for every running turn
                    print(f"Waiting up to {self._timeout:g} s for the vLLM server at {self.url}", file=sys.stderr)
            elif time.monotonic() - lost_at > self._timeout:
                raise InputError(f"the vLLM server at {self.url} did not answer for {self._timeout:g} s: {reason}")
            if (cancelled or Event()).wait(RETRY_SECONDS):
                raise InputError("the request was cancelled")

    def quote(self, reply: str) -> str:
        """The server's words, shortened and without the key."""
        return (reply.replace(self._key, "***") if self._key else reply)[:400]

    def unfit(self, problem: str) -> InputError:
        """The error for a server that was started with the wrong options."""
        return InputError(f"the vLLM server at {self.url} {problem}. Start it as docs/vllm.md says.")

    def _check_alive(self) -> None:
        """Raises if the server will not come back, which is known only of one that we started."""

    def _request(self, path: str, body: object = None) -> httpx.Response:
        with self.stream(path, body, max(self._timeout, 30)) as response:  # loading an adapter takes a while
            response.read()
        return response

    def _checked_config(self) -> dict[str, Any]:
        try:
            config = self._request("/server_info?config_format=json").json()["vllm_config"]
            model = config["model_config"]
        except (ValueError, LookupError, TypeError) as error:
            if isinstance(error, Refused) and error.status != 404:
                raise
            raise self.unfit("does not show its configuration, for which it needs VLLM_SERVER_DEV_MODE=1") from None
        if self._model not in map(absolute, (model["model"], model["served_model_name"])):
            raise self.unfit(f"serves {model['model']}, not {self._model}")
        if model["logprobs_mode"] != "raw_logprobs":
            raise self.unfit(f"gives {model['logprobs_mode']}, and RTWI's entropies need raw_logprobs")
        if 0 <= model["max_logprobs"] < LOGPROBS:
            raise self.unfit(f"gives {model['max_logprobs']} log-probabilities a token, not {LOGPROBS}")
        return config

    def _load_adapter(self) -> None:
        with self._adapter_lock:
            if self.adapter and not self._has_adapter():
                name, folder = self.adapter
                try:
                    self._request("/v1/load_lora_adapter", {"lora_name": name, "lora_path": folder})
                except Refused as error:
                    if not self._has_adapter():  # another rank may have been first
                        raise InputError(f"{error}. It must be able to read {folder}; see docs/vllm.md") from None

    def _has_adapter(self) -> bool:
        return any(card["id"] == self.model_name for card in self._request("/v1/models").json()["data"])


def check_family(family: Family) -> None:
    """Refuse a model whose images vLLM would not read as we do."""
    if not isinstance(family, Qwen):
        raise InputError(f"only Qwen3.5, Qwen3-VL and Qwen2.5-VL can be sampled with vLLM, not a {family.name} model")


def server_for_rank(urls: str, rank: int) -> str:
    """Ranks share out the servers of a comma-separated list."""
    listed = urls.split(",")
    return listed[rank % len(listed)].strip()
