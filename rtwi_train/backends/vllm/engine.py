"""The engine that samples on a vLLM server: a stream for each turn, with token ids in and out."""

import base64
import json
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from io import BytesIO
from threading import Event
from typing import Any
from uuid import uuid4
from weakref import WeakKeyDictionary

import torch

from rtwi_train.backends.sampling import Sample, Sampling, Watch, derived_seed, measure_top
from rtwi_train.backends.vllm.server import LOGPROBS, Refused, VLLMServer
from rtwi_train.core.errors import InputError
from rtwi_train.models.families.base import Family
from rtwi_train.models.segment import Picture
from rtwi_train.rollout.episode import Episode

BAN = -100.0  # the lowest bias that vLLM takes


@dataclass
class _Upload:
    """The first turn that needs a picture sends it. The others wait, then name it, and hit the prefix cache."""

    sender: Episode | None
    name: str = field(default_factory=lambda: uuid4().hex)
    done: Event = field(default_factory=Event)


@dataclass
class _Turn:
    episode: Episode
    watch: Watch | None
    max_tokens: int
    seed: int
    uploads: list[tuple[Picture, _Upload]]
    sample: Sample = field(default_factory=Sample)


class VLLMEngine:
    def __init__(self, server: VLLMServer, family: Family, sampling: Sampling, batch_size: int) -> None:
        self._server, self._family, self.batch_size = server, family, batch_size
        self._parameters = {
            **vars(sampling),
            "logprobs": LOGPROBS,
            "logit_bias": dict.fromkeys(family.banned_ids, BAN),
            "stop_token_ids": sorted(family.stop_ids),
            "ignore_eos": True,  # the server's own idea of an end; ours are in the stop tokens
            "detokenize": False,
        }
        self._pool, self._closed = ThreadPoolExecutor(batch_size), Event()
        self._running: dict[Future[None], _Turn] = {}
        self._uploads: WeakKeyDictionary[Picture, _Upload] = WeakKeyDictionary()
        # A trace's seed must not depend on the order in which other traces finish their turns.
        self._seed = int(torch.randint(2**31, ()))

    @property
    def room(self) -> int:
        return self.batch_size - len(self._running)

    def submit(self, episode: Episode, watch: Watch | None) -> None:
        pictures = episode.prompt.pictures + episode.suffix.pictures
        uploads = [(picture, self._uploads.setdefault(picture, _Upload(episode))) for picture in pictures]
        seed = derived_seed(self._seed, episode.trace.qid, episode.trace.idx, len(episode.suffix))
        turn = _Turn(episode, watch, episode.max_turn_tokens, seed, uploads)
        self._running[self._pool.submit(self._run, turn)] = turn

    def collect(self) -> list[tuple[Episode, Sample]]:
        ended = []
        for future in wait(self._running, return_when=FIRST_COMPLETED).done:
            future.result()
            turn = self._running.pop(future)
            ended.append((turn.episode, turn.sample))
        return ended

    def close(self) -> None:
        self._closed.set()
        self._pool.shutdown(wait=False)

    def _run(self, turn: _Turn) -> None:
        try:
            for _, upload in turn.uploads:
                if upload.sender is not turn.episode:
                    upload.done.wait()
            self._server.patiently(partial(self._sample, turn), self._closed, progress=turn.sample.ids)
        finally:
            _release(turn)

    def _sample(self, turn: _Turn) -> None:
        """After a lost connection, this goes on from the tokens that had arrived."""
        try:
            self._stream(turn, all_pictures=False)
        except Refused:  # the server's cache may have dropped a picture
            self._stream(turn, all_pictures=True)

    def _stream(self, turn: _Turn, all_pictures: bool) -> None:
        sample = turn.sample
        with closing(self._tokens(turn, all_pictures)) as tokens:  # closing the stream stops the server's work
            for token in tokens:
                _release(turn)
                measures = measure_top(token["logprob"], [each["logprob"] for each in token["top_logprobs"]])
                sample.add(token["token_id"], measures, measures[1], turn.watch)
                if sample.is_over(self._family.stop_ids, turn.max_tokens) or self._closed.is_set():
                    return
        raise ConnectionError("its stream ended in the middle of a turn")

    def _tokens(self, turn: _Turn, all_pictures: bool) -> Generator[dict[str, Any], None, None]:
        episode, done, image_id = turn.episode, turn.sample.ids, self._family.config.image_token_id
        ids = episode.prompt.ids + episode.suffix.ids + done
        limits = {"max_tokens": turn.max_tokens - len(done), "seed": turn.seed + len(done)}
        body = {
            "model": self._server.model_name,
            # The server expands each image's one placeholder.
            "token_ids": [token for at, token in enumerate(ids) if token != image_id or ids[at - 1] != image_id],
            "content_parts": [
                {"type": "image_url", "uuid": upload.name}
                | ({"url": _data_url(picture)} if all_pictures or upload.sender is episode else {})
                for picture, upload in turn.uploads
            ],
            "sampling_params": self._parameters | limits,
            "stream": True,
            "return_token_ids": True,
        }
        with self._server.open("/inference/v1/generate", body) as response:
            for number, chunk in enumerate(_events(response)):
                if "error" in chunk:
                    raise ConnectionError(str(chunk["error"])[:400])
                if number == 0 and chunk.get("prompt_token_ids") != ids:
                    raise InputError(
                        f"question {episode.trace.qid!r}: the vLLM server at {self._server.url} read other tokens than "
                        f"the {len(ids):,} that were meant, so it resizes images. Start it as docs/vllm.md says."
                    )
                for choice in chunk["choices"]:
                    yield from (choice["logprobs"] or {}).get("content") or []


def _release(turn: _Turn) -> None:
    for _, upload in turn.uploads:
        if upload.sender is turn.episode:
            upload.sender = None
            upload.done.set()


def _events(lines: Iterable[bytes]) -> Iterator[dict[str, Any]]:
    return (json.loads(line[5:]) for line in lines if line.startswith(b"data: {") and line.endswith(b"\n"))


def _data_url(picture: Picture) -> str:
    content = BytesIO()
    picture.image.save(content, "PNG", compress_level=0)
    return "data:image/png;base64," + base64.b64encode(content.getbuffer()).decode()
