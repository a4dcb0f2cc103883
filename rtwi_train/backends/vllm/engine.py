"""The engine that samples on a vLLM server: a stream for each turn, with token ids in and out."""

import base64
import json
from collections.abc import Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from functools import partial
from io import BytesIO
from threading import Event
from typing import Any
from uuid import uuid4
from weakref import WeakKeyDictionary

import torch

from rtwi_train.backends.base import Request
from rtwi_train.backends.sampling import derived_seed, measure_top
from rtwi_train.backends.vllm.server import LOGPROBS, Refused, VLLMServer
from rtwi_train.core.sampling import Sampling
from rtwi_train.models.segment import Picture


@dataclass
class _Upload:
    """The first turn that needs an image sends it. The others wait, refer to it by name, and hit the prefix cache."""

    sent: Event  # the `started` of the turn that sends it
    name: str = field(default_factory=lambda: uuid4().hex)


@dataclass
class _Turn:
    request: Request
    seed: int
    uploads: list[tuple[Picture, _Upload]]
    started: Event  # set at its first token: the server has then read its images


class VLLMEngine:
    """An `Engine` with a thread for each running turn."""

    cache_tokens: int | None = None

    def __init__(self, server: VLLMServer, sampling: Sampling, batch_size: int) -> None:
        self._server, self._batch_size, family = server, batch_size, server.family
        self._parameters = {
            **vars(sampling),
            "logprobs": LOGPROBS,
            "logit_bias": dict.fromkeys(family.banned_ids, -100.0),  # the lowest that vLLM takes
            "stop_token_ids": sorted(family.stop_ids),
            "ignore_eos": True,  # only our stop tokens end a turn
            "detokenize": False,
        }
        self._pool, self._closed = ThreadPoolExecutor(batch_size), Event()
        self._running: dict[Future[None], _Turn] = {}
        self._uploads: WeakKeyDictionary[Picture, _Upload] = WeakKeyDictionary()
        # A trace's seed must not depend on the order in which other traces finish their turns.
        self._seed = int(torch.randint(2**31, ()))

    @property
    def room(self) -> int:
        return self._batch_size - len(self._running)

    def submit(self, request: Request) -> None:
        transcript, started = request.transcript, Event()
        pictures = transcript.prompt.pictures + transcript.suffix.pictures
        uploads = [(picture, self._uploads.setdefault(picture, _Upload(started))) for picture in pictures]
        seed = derived_seed(self._seed, transcript.trace.qid, transcript.trace.idx, len(transcript.suffix))
        turn = _Turn(request, seed, uploads, started)
        self._running[self._pool.submit(self._run, turn)] = turn

    def collect(self) -> list[Request]:
        ended = []
        for future in wait(self._running, timeout=0.05, return_when=FIRST_COMPLETED).done:
            future.result()
            ended.append(self._running.pop(future).request)
        if self._closed.is_set():  # by another thread, which has cut these turns short
            raise CancelledError
        return ended

    def close(self) -> None:
        self._closed.set()
        self._pool.shutdown(wait=False)

    def _run(self, turn: _Turn) -> None:
        try:
            for _, upload in turn.uploads:
                if upload.sent is not turn.started:
                    upload.sent.wait()
            if not self._closed.is_set():
                self._server.retry(partial(self._sample, turn), self._closed, progress=turn.request.sample.ids)
        finally:
            turn.started.set()  # after a failure too, or other turns would wait for ever

    def _sample(self, turn: _Turn) -> None:
        try:
            self._stream(turn, resend_images=False)
        except Refused:  # the server's cache may have dropped an image
            self._stream(turn, resend_images=True)

    def _stream(self, turn: _Turn, resend_images: bool) -> None:
        """Add tokens to the turn's sample, after any that arrived before a lost connection."""
        request, sample, image_id = turn.request, turn.request.sample, self._server.family.config.image_token_id
        ids = request.transcript.whole.ids + sample.ids
        remaining = {"max_tokens": request.max_tokens - len(sample.ids), "seed": turn.seed + len(sample.ids)}
        body = {
            "model": self._server.model_name,
            # One placeholder for each image: the server expands it.
            "token_ids": [token for at, token in enumerate(ids) if token != image_id or ids[at - 1] != image_id],
            "content_parts": [
                {"type": "image_url", "uuid": upload.name}
                | ({"url": _data_url(picture)} if resend_images or not upload.sent.is_set() else {})
                for picture, upload in turn.uploads
            ],
            "sampling_params": self._parameters | remaining,
            "stream": True,
            "return_token_ids": True,
        }
        with self._server.stream("/inference/v1/generate", body) as response:  # leaving it stops the server's work
            for number, event in enumerate(_events(response.iter_bytes())):
                if "error" in event:
                    raise ConnectionError(event["error"])
                if number == 0 and event.get("prompt_token_ids") != ids:
                    question = request.transcript.trace.qid
                    raise self._server.unfit(f"read other tokens than question {question!r} has, so it resizes images")
                for token in _tokens(event):
                    turn.started.set()
                    measures = measure_top(token["logprob"], [top["logprob"] for top in token["top_logprobs"]])
                    request.add(token["token_id"], measures, measures[1])
                    if request.is_over or self._closed.is_set():
                        return
        raise ConnectionError("its stream ended in the middle of a turn")


def _events(chunks: Iterable[bytes]) -> Iterator[dict[str, Any]]:
    """Server-sent events. httpx's `iter_lines` would also yield a last line that a lost connection cut short."""
    unfinished = b""
    for chunk in chunks:
        *lines, unfinished = (unfinished + chunk).split(b"\n")
        yield from (json.loads(line.removeprefix(b"data: ")) for line in lines if line.startswith(b"data: {"))


def _tokens(event: dict[str, Any]) -> list[dict[str, Any]]:
    return [token for choice in event["choices"] for token in (choice["logprobs"] or {}).get("content") or []]


def _data_url(picture: Picture) -> str:
    content = BytesIO()
    picture.image.save(content, "PNG", compress_level=0)
    return "data:image/png;base64," + base64.b64encode(content.getbuffer()).decode()
