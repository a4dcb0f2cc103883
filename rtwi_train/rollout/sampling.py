"""Drawing tokens, and measuring the raw distribution that they came from."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from rtwi_train.errors import InputError
from rtwi_train.reliability import ENTROPY_TOKENS

MEASURES = ("entropy", "logprob", "top20_logprob", "vocab_logprob")  # per-token fields of a trace


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0

    def __post_init__(self) -> None:
        if not (self.temperature > 0 and self.top_k >= 0 and 0 < self.top_p <= 1):
            raise InputError("sampling needs temperature > 0, top_k >= 0 and 0 < top_p <= 1; top_k 1 is greedy")


@dataclass
class Sample:
    """One turn's tokens, with a row of `MEASURES` for each. A scripted turn has no measures."""

    ids: list[int] = field(default_factory=list)
    measures: list[list[float]] = field(default_factory=list)
    aborted: bool = False


def draw(logits: Tensor, sampling: Sampling, banned: Tensor) -> tuple[Tensor, Tensor]:
    """A token for each row of logits, and its `MEASURES`, taken before the ban, temperature and truncation."""
    logprobs = logits.float().log_softmax(-1)
    scores = (logprobs / sampling.temperature).index_fill_(-1, banned, -torch.inf)
    if sampling.top_k or sampling.top_p < 1:
        scores, candidates = scores.topk(min(sampling.top_k or scores.size(-1), scores.size(-1)))
        weights = scores.softmax(-1)
        weights.masked_fill_(weights.cumsum(-1) - weights >= sampling.top_p, 0)
        tokens = candidates.gather(-1, torch.multinomial(weights, 1))
    else:
        tokens = torch.multinomial(scores.softmax(-1), 1)
    top = logprobs.topk(20).values
    entropy = torch.special.entr(top[:, :ENTROPY_TOKENS].softmax(-1)).sum(-1)
    measures = (entropy, logprobs.gather(-1, tokens)[:, 0], top.mean(-1), logprobs.mean(-1))
    return tokens[:, 0], torch.stack(measures, dim=-1)
