"""What the engines of both local back ends share: turning logits into the requests' next tokens."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from rtwi_train.backends.base import Backend, Request
from rtwi_train.backends.sampling import DECIMALS, draw, measure
from rtwi_train.core.errors import InputError
from rtwi_train.core.sampling import Sampling


class TokenChooser:
    def __init__(self, backend: Backend, sampling: Sampling) -> None:
        self._sampling = sampling
        self._banned = torch.tensor(backend.family.banned_ids, dtype=torch.long, device=backend.device)

    def __call__(self, logits: Tensor, requests: Sequence[Request]) -> Tensor:
        """Draw a token from each row of `logits`, measure it, and add it to that row's request."""
        tokens = draw(logits, self._sampling, self._banned)
        if any(request.script for request in requests):
            tokens = tokens.new_tensor([request.script[len(request.sample.ids)] for request in requests])
        measured = measure(logits, tokens, self._sampling.temperature).cpu().double().round(decimals=DECIMALS)
        for request, token, (*measures, tempered) in zip(requests, tokens.tolist(), measured.tolist(), strict=True):
            if math.isnan(tempered):
                raise InputError(f"question {request.transcript.trace.qid!r}: the model's output is not finite")
            request.add(token, measures, tempered)
        return tokens
