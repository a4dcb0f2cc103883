"""The seam between the algorithm and whatever runs the model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor, nn

from rtwi_train.backends.sampling import Sample, derived_seed
from rtwi_train.core.sampling import Sampling
from rtwi_train.core.trace import Trace
from rtwi_train.models.device import use_local_kernels
from rtwi_train.models.families.base import Family
from rtwi_train.models.parts import Model, without_peft
from rtwi_train.models.segment import Segment

LOOP_TOKENS = 1024

Watch = Callable[[Sequence[float]], int | None]  # given a turn's next entropies, a true result aborts it


@dataclass(eq=False)
class Continuation:
    """A prompt and what follows it. Those of one group hold the very same prompt."""

    prompt: Segment
    suffix: Segment

    @property
    def whole(self) -> Segment:
        return Segment.join([self.prompt, self.suffix])


@dataclass(eq=False)
class Transcript(Continuation):
    """The exact tokens of a trace. The suffix holds its turns and the observations between them."""

    trace: Trace
    sampled: list[int] = field(default_factory=list)  # where in the suffix each of `trace.token_ids` was drawn


@dataclass(eq=False)
class Request:
    """Asks an engine for a transcript's next turn, which it writes into `sample`."""

    transcript: Transcript
    max_tokens: int
    stop_ids: Container[int]
    watch: Watch | None = None
    script: Sequence[int] = ()  # tokens that replace a local engine's draws, so that tests and benchmarks can steer it
    sample: Sample = field(default_factory=Sample)
    is_over: bool = False

    def seed(self, of_batch: int) -> int:
        """It does not depend on the order in which other traces finish their turns."""
        return derived_seed(of_batch, self.transcript.trace.qid, self.transcript.trace.idx, len(self.transcript.suffix))

    def add(self, token: int, measures: list[float], tempered: float) -> None:
        sample = self.sample
        sample.ids.append(token)
        sample.measures.append(measures)
        sample.tempered.append(tempered)
        sample.aborted = bool(self.watch and self.watch(measures[:1]))
        at_limit = len(sample.ids) >= self.max_tokens or _only_repeats(sample.ids)
        self.is_over = sample.aborted or token in self.stop_ids or at_limit


def _only_repeats(ids: list[int]) -> bool:
    """Whether the last `LOOP_TOKENS` are one passage over and over. Such a turn would run on to its limit."""
    if len(ids) < LOOP_TOKENS or len(ids) % 64:
        return False
    last = ids[-LOOP_TOKENS:]
    periods = (period for period in range(1, LOOP_TOKENS // 4 + 1) if last[period] == last[0])
    return any(last[period:] == last[:-period] for period in periods)


class Engine(Protocol):
    """Prefills and decodes many turns at a time."""

    cache_tokens: int | None  # the longest trace, with its prompt, that fits. None: only the context limits it

    @property
    def room(self) -> int:
        """How many more traces can start now."""

    def submit(self, request: Request) -> None:
        """Start a turn. The engine may keep what it has read of a transcript until its trace has a `stop_reason`."""

    def collect(self) -> list[Request]:
        """Work for a short while, and return the turns that have ended, if any."""

    def close(self) -> None:
        """Abandon whatever is still running."""


class TokenScores(NamedTuple):
    """Of the sampled tokens, transcript after transcript. Each has shape [tokens]."""

    logps: Tensor
    entropies: Tensor | None  # if trl's fused head was told to compute them


AnyContinuation = TypeVar("AnyContinuation", bound=Continuation)


class Backend(ABC):
    """Runs a model in this process: its engine prefills and decodes, and `score` serves the update."""

    name: ClassVar[str]

    def __init__(self, model: Model, family: Family) -> None:
        self.model, self.family, self.bare = model, family, without_peft(model)
        self.autocast: Callable[[], AbstractContextManager[object]] = nullcontext  # a trainer sets its accelerator's
        self.prepare(model)

    @property
    def device(self) -> torch.device:
        return self.model.device

    def prepare(self, model: Model) -> None:
        """Make a model ready for `score`. The KL term's reference needs this too."""
        use_local_kernels(model)

    @abstractmethod
    def engine(self, sampling: Sampling, batch_size: int) -> Engine:
        """An engine for the weights as they are now."""

    @abstractmethod
    def split(self, rows: Sequence[AnyContinuation], max_tokens: int) -> list[list[AnyContinuation]]:
        """Consecutive parts that take at most `max_tokens` in one forward pass. A row that takes more goes alone."""

    @abstractmethod
    def score(self, transcripts: Sequence[Transcript], model: nn.Module) -> TokenScores:
        """One forward pass through `model`, which is ours, a distributed wrapper of it, or the reference.

        The model needs trl's fused head, which never holds the logits of all tokens at once.
        """

    @abstractmethod
    def last_hidden_states(self, rows: Sequence[Continuation]) -> Tensor:
        """The backbone's output at each row's last token: [rows, hidden size]."""

    def scoring(self, model: nn.Module) -> AbstractContextManager[object]:
        """The context for `score` and its backward pass."""
        return nullcontext()
