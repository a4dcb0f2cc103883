"""Drawing tokens, and measuring the raw distribution that they came from."""

import hashlib
import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from rtwi_train.core.sampling import Sampling
from rtwi_train.rtwi.reliability import ENTROPY_TOKENS

MEASURES = ("entropy", "logprob", "top20_logprob", "vocab_logprob")  # per-token fields of a trace
TOP_TOKENS = 20
DECIMALS = 7  # float32 holds no more, and trace files are half the size


@dataclass
class Sample:
    """One turn's tokens, with a row of `MEASURES` for each, or of the first three. A scripted turn has none."""

    ids: list[int] = field(default_factory=list)
    measures: list[list[float]] = field(default_factory=list)
    aborted: bool = False
    tempered: list[float] = field(default_factory=list)  # log-probabilities at the sampling temperature


def derived_seed(*parts: object) -> int:
    """A seed that depends on these values alone."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:4])


def draw(logits: Tensor, sampling: Sampling, banned: Tensor, points: Tensor) -> Tensor:
    """A token for each row of `logits`, [rows, vocabulary], other than the `banned` ids.

    `points` has a random number from 0 to 1 for each row.
    """
    scores = (logits.float() / sampling.temperature).index_fill_(-1, banned, -torch.inf)
    if not sampling.top_k and sampling.top_p == 1:
        return _pick(scores.softmax(-1), points)[:, 0]
    scores, candidates = scores.topk(min(sampling.top_k or scores.size(-1), scores.size(-1)))
    weights = scores.softmax(-1)
    weights.masked_fill_(weights.cumsum(-1) - weights >= sampling.top_p, 0)
    return candidates.gather(-1, _pick(weights, points))[:, 0]


def measure(logits: Tensor, tokens: Tensor, temperature: float) -> Tensor:
    """[rows, 5]: the `MEASURES`, which precede the ban, temperature and truncation; then the tempered logprob."""
    logprobs = logits.float().log_softmax(-1)
    tempered = logprobs if temperature == 1 else (logprobs / temperature).log_softmax(-1)
    drawn, drawn_tempered = (values.gather(-1, tokens[:, None])[:, 0] for values in (logprobs, tempered))
    top = logprobs.topk(TOP_TOKENS).values
    entropy = torch.special.entr(top[:, :ENTROPY_TOKENS].softmax(-1)).sum(-1)
    return torch.stack([entropy, drawn, top.mean(-1), logprobs.mean(-1), drawn_tempered], dim=-1)


def measure_top(logprob: float, candidates: Iterable[float]) -> list[float]:
    """One token's first three `MEASURES`, from the log-probabilities of the likeliest tokens."""
    top = sorted(candidates, reverse=True)[:TOP_TOKENS]
    gaps = [value - top[0] for value in top[:ENTROPY_TOKENS]]
    total = sum(map(math.exp, gaps))
    entropy = math.log(total) - sum(gap * math.exp(gap) for gap in gaps) / total
    return [round(value, DECIMALS) for value in (entropy, logprob, sum(top) / len(top))]


def _pick(weights: Tensor, points: Tensor) -> Tensor:
    """The index at which each row's running sum passes its point: [rows, 1]."""
    bounds = weights.cumsum(-1, dtype=torch.float32 if weights.is_mps else torch.float64)  # MPS has no float64
    picked = torch.searchsorted(bounds, points[:, None] * bounds[:, -1:], right=True).clamp_(max=weights.size(-1) - 1)
    # Rounding in the sums must never let a banned token through.
    return picked.where(weights.gather(-1, picked) > 0, weights.argmax(-1, keepdim=True))
