"""Talking to a vLLM server: checking that it fits, giving it an adapter, and outlasting a lost connection."""

import json
import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Sized
from http.client import HTTPException, HTTPResponse
from threading import Event, Lock
from typing import Any, TypeVar
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

from rtwi_train.backends.sampling import TOP_TOKENS
from rtwi_train.core.addresses import check_address
from rtwi_train.core.errors import InputError
from rtwi_train.core.files import absolute
from rtwi_train.models.families.base import Family
from rtwi_train.models.families.qwen import Qwen

Result = TypeVar("Result")

KEY_VARIABLE = "VLLM_API_KEY"
LOGPROBS = TOP_TOKENS + 1  # the sampled token takes one place, even when it is not among the likeliest
DEFAULT_TIMEOUT = 240.0
SILENCE_SECONDS = 900  # a request may queue behind long ones
LEAST_SILENCE_SECONDS = 30
RETRY_SECONDS = 1.0
_START = "Start it as docs/vllm.md says."
_APPLIED = re.compile(r".*\.language_model\.layers\.\d+\.\w+\.(\w+)\.lora_[AB]\.(default\.)?weight")


class Refused(InputError):
    """The server answered that it will not do this."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class VLLMServer:
    """One server, checked when this is made. `timeout` is how long it may stay out of reach."""

    def __init__(self, url: str, model: str, family: Family, timeout: float = DEFAULT_TIMEOUT) -> None:
        check_address(url, "the vLLM server", KEY_VARIABLE)
        if not isinstance(family, Qwen):
            raise InputError(f"only Qwen3-VL and Qwen2.5-VL can be sampled with vLLM, not a {family.name} model")
        self.url, self._model, self._timeout = url.rstrip("/").removesuffix("/v1"), absolute(model), timeout
        self._opener, self._lock = build_opener(ProxyHandler({})), Lock()  # a cluster's web proxy cannot reach it
        self.adapter: tuple[str, str] | None = None  # its name on the server, and its folder
        self._config = self.patiently(self._checked_config, restore=False)
        self.dtype: str = self._config["model_config"]["dtype"].removeprefix("torch.")
        self.context_length: int = self._config["model_config"]["max_model_len"]
        family.context_length = min(family.context_length, self.context_length)  # a limit of the conversation too

    @property
    def model_name(self) -> str:
        return self.adapter[0] if self.adapter else self._config["model_config"]["served_model_name"]

    def check_adapter(self, label: str, config: Any, tensor_names: Iterable[str]) -> None:
        """vLLM leaves out, without an error, the parts of an adapter that it cannot apply."""
        lora = self._config["lora_config"]
        if not lora:
            raise self._unfit("was started without --enable-lora")
        if self._config["parallel_config"]["data_parallel_size"] > 1:
            raise self._unfit("has data-parallel replicas, and only one would get the adapter; start separate servers")
        for name in tensor_names:
            applied = _APPLIED.fullmatch(name)
            if not applied or applied[1] not in (lora.get("target_modules") or [applied[1]]):
                raise InputError(
                    f"the vLLM server would ignore part of {label}, such as {name}. It takes plain LoRA on the "
                    "language model's layers. Sample without vLLM, or serve the result of `rtwi merge`"
                )
        for option in ("rank_pattern", "alpha_pattern", "alora_invocation_tokens", "layer_replication"):
            if getattr(config, option, None):
                raise InputError(f"the vLLM server would ignore the {option} of {label}")
        if config.r > lora["max_lora_rank"]:
            raise self._unfit(f"takes adapters up to rank {lora['max_lora_rank']}, and {label} has rank {config.r}")

    def use_adapter(self, adapter: tuple[str, str] | None) -> None:
        """Other weights need another name, which also keeps them apart in the server's prefix cache."""
        earlier, self.adapter = self.adapter, adapter
        self.patiently(self._load_adapter)
        if earlier and earlier != adapter:
            try:
                self._call("/v1/unload_lora_adapter", {"lora_name": earlier[0]})
            except (Refused, OSError, HTTPException):  # another rank was first, or the server is gone
                return

    def open(self, path: str, body: Any = None, silence: float = SILENCE_SECONDS) -> HTTPResponse:
        data = None if body is None else json.dumps(body).encode()
        request = Request(self.url + path, data, {"Content-Type": "application/json"})
        key = os.environ.get(KEY_VARIABLE, "").strip()
        if key:
            request.add_unredirected_header("Authorization", f"Bearer {key}")
        try:
            return self._opener.open(request, timeout=silence)
        except HTTPError as error:
            with error:
                reply = error.read(10_000).decode(errors="replace")
            reason = f"set {KEY_VARIABLE}" if error.code == 401 else (reply.replace(key, "***") if key else reply)[:400]
            message = f"the vLLM server at {self.url} refused {path} (HTTP {error.code}): {reason}"
            raise Refused(message, error.code) from None

    def patiently(
        self, action: Callable[[], Result], stop: Event | None = None, restore: bool = True, progress: Sized = ()
    ) -> Result:
        """Try again while the server is out of reach. One that was restarted is checked, and gets the adapter again.

        The wait starts afresh whenever `progress` has grown.
        """
        stop, lost_at = stop or Event(), None
        while True:
            before = len(progress)
            try:
                if lost_at is not None and restore:
                    self._checked_config()
                    self._load_adapter()
                return action()
            except (Refused, OSError, HTTPException) as error:
                if isinstance(error, Refused) and error.status < 500 and (error.status != 404 or lost_at is not None):
                    raise
                reason = str(getattr(error, "reason", error)) or type(error).__name__
            if lost_at is None or len(progress) > before:
                lost_at = time.monotonic()
                if not restore:
                    print(f"Waiting up to {self._timeout:g} s for the vLLM server at {self.url}", file=sys.stderr)
            elif time.monotonic() - lost_at > self._timeout:
                raise InputError(f"the vLLM server at {self.url} did not answer for {self._timeout:g} s: {reason}")
            if stop.wait(RETRY_SECONDS):
                raise InputError("the request was abandoned")

    def _call(self, path: str, body: Any = None) -> bytes:
        with self.open(path, body, max(self._timeout, LEAST_SILENCE_SECONDS)) as response:
            return response.read()

    def _checked_config(self) -> dict[str, Any]:
        try:
            config = json.loads(self._call("/server_info?config_format=json"))["vllm_config"]
            model = config["model_config"]
        except (ValueError, LookupError, TypeError) as error:
            if isinstance(error, Refused) and error.status != 404:
                raise
            raise self._unfit("does not show its configuration, for which it needs VLLM_SERVER_DEV_MODE=1") from None
        if self._model not in map(absolute, (model["model"], model["served_model_name"])):
            raise self._unfit(f"serves {model['model']}, not {self._model}")
        if model["logprobs_mode"] != "raw_logprobs":
            raise self._unfit(f"gives {model['logprobs_mode']}, and RTWI's entropies need raw_logprobs")
        if 0 <= model["max_logprobs"] < LOGPROBS:
            raise self._unfit(f"gives {model['max_logprobs']} log-probabilities a token, not {LOGPROBS}")
        return config

    def _load_adapter(self) -> None:
        with self._lock:
            if self.adapter and not self._has_adapter():
                try:
                    self._call("/v1/load_lora_adapter", {"lora_name": self.adapter[0], "lora_path": self.adapter[1]})
                except Refused as error:
                    if not self._has_adapter():  # another rank may have been first
                        raise InputError(f"{error}. It must be able to read {self.adapter[1]}. {_START}") from None

    def _has_adapter(self) -> bool:
        return any(card["id"] == self.model_name for card in json.loads(self._call("/v1/models"))["data"])

    def _unfit(self, problem: str) -> InputError:
        return InputError(f"the vLLM server at {self.url} {problem}. {_START}")


def server_for_rank(urls: str, rank: int) -> str:
    """Ranks share out the servers of a comma-separated list."""
    listed = urls.split(",")
    return listed[rank % len(listed)].strip()
