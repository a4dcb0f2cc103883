"""What the engines of both local back ends share: turning logits into the requests' next tokens."""

import math
from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from rtwi_train.backends.base import Backend, Request
from rtwi_train.backends.sampling import DECIMALS, draw, measure
from rtwi_train.core.errors import InputError
from rtwi_train.core.sampling import Sampling

FREE = -1  # in place of a scripted token


class TokenChooser:
    """Every turn has a stream of random numbers of its own, so what it draws does not depend on its batch."""

    def __init__(self, backend: Backend, sampling: Sampling) -> None:
        self._sampling, self._seed = sampling, int(torch.randint(2**31, ()))
        self._banned = torch.tensor(backend.family.banned_ids, dtype=torch.long, device=backend.device)
        self._streams: WeakKeyDictionary[Request, np.random.Generator] = WeakKeyDictionary()

    def plan(self, requests: Sequence[Request], steps: int) -> tuple[np.ndarray, np.ndarray]:
        """For the next steps, each [steps, requests]: random numbers from 0 to 1, and scripted tokens."""
        points, scripted = np.empty((steps, len(requests)), np.float32), np.full((steps, len(requests)), FREE)
        for column, request in enumerate(requests):
            if request not in self._streams:
                self._streams[request] = np.random.default_rng(request.seed(self._seed))
            points[:, column] = self._streams[request].random(steps, np.float32)
            script = request.script[len(request.sample.ids) : len(request.sample.ids) + steps]
            scripted[: len(script), column] = script
        return points, scripted

    def choose(self, logits: Tensor, points: Tensor, scripted: Tensor) -> tuple[Tensor, Tensor]:
        """From logits [rows, vocabulary], tokens [rows] and their measures [rows, 5]. It stays on the device."""
        tokens = scripted.where(scripted != FREE, draw(logits, self._sampling, self._banned, points))
        return tokens, measure(logits, tokens, self._sampling.temperature)

    def record(self, requests: Sequence[Request], tokens: Tensor, measures: Tensor) -> None:
        """Add the results of some steps, [steps, rows] and [steps, rows, 5], to each request until it is over."""
        table = torch.cat([tokens[..., None], measures], -1).cpu()  # one transfer; float32 holds any token id exactly
        rows = table.double().round(decimals=DECIMALS).transpose(0, 1).tolist()
        for request, steps in zip(requests, rows, strict=False):
            for token, *values, tempered in steps:
                if math.isnan(tempered):
                    raise InputError(f"question {request.transcript.trace.qid!r}: the model's output is not finite")
                request.add(int(token), values, tempered)
                if request.is_over:
                    break
