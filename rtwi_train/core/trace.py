"""A trace is one attempt at a question, as plain data."""

from dataclasses import dataclass, field
from itertools import repeat
from operator import attrgetter
from typing import Any, Generic, Never, TypeVar

from rtwi_train.core.question import Question

Value = TypeVar("Value")

RIGHT_FROM = 0.5  # the credit from which an answer counts as right, where only right or wrong will do
CUT_OFF = ("turn_limit", "token_limit", "aborted")  # the other stop reasons are "answer" and "no_answer"


@dataclass
class Turn:
    """What the model wrote in one turn, and what its calls gave back."""

    text: str
    token_lengths: list[int] = field(default_factory=list)  # characters of the text, for each token
    call_spans: list[list[int]] = field(default_factory=list)  # [start, end) in the text, for each call
    boxes: list[list[int]] = field(default_factory=list)  # of the crops, in pixels of the image that each is from
    errors: list[str] = field(default_factory=list)
    other_images: int = 0  # that came back and are no crop of the question's images
    box_images: list[int] = field(default_factory=list)  # which of those each box is on. Empty: all on the first
    results: list[str | None] = field(default_factory=list)  # with the user's tools: texts, and None for an image

    @property
    def crops(self) -> list[tuple[int, ...]]:
        """Each as the number of the question's image that it is from, then its box."""
        return [(image, *box) for image, box in zip(self.box_images or repeat(0), self.boxes, strict=False)]


@dataclass
class Provenance:
    """Which model sampled a trace, and in what kind of run."""

    model: str | None = None  # its name in an evaluation's results
    control: str | None = None
    thinking: bool = False
    vocab_size: int | None = None
    group_size: int | None = None  # how many traces an evaluation wrote for the question
    live: dict[str, Any] | None = None  # the vote options of a live online run
    discarded_tokens: int = 0  # sampled ahead of this trace in a live run, and not needed


@dataclass
class Scoring:
    """What was made of a trace after it was sampled. The fields from `confidences` on belong to training."""

    verdict: str | None = None  # the judge's: "right", "wrong" or "failed". None: graded by rule
    grader: str | None = None  # its name, if one took the place of the rules and the judge
    credit: float | None = None  # the grader's, from 0 to 1
    unmarked_credit: float | None = None  # the grader's for what a finished trace without a marked answer states
    confidences: list[float] = field(default_factory=list)  # of each cycle, under R-TAP
    scores: dict[str, float] | None = None  # the stages' reliability and the leap, which some terms are made from
    rewards: dict[str, float] | None = None  # each term, before its weight
    weights: dict[str, float] | None = None  # of the terms that pay the turns without a call
    reward: float | None = None
    advantage: float | None = None
    zoom_weights: dict[str, float] | None = None  # these three are for the turns with a call. None: as for the others
    zoom_reward: float | None = None
    zoom_advantage: float | None = None


class _From(Generic[Value]):
    """A read-only attribute that lives in a part of the trace."""

    def __init__(self, path: str) -> None:
        self._path, self._get = path, attrgetter(path)

    def __get__(self, trace: object, owner: type | None = None) -> Value:
        return self._get(trace)

    def __set__(self, trace: object, value: Never) -> None:
        raise AttributeError(f"set the trace's {self._path}")


@dataclass
class Trace:
    """Its own fields are what was sampled. The per-token lists cover sampled tokens only."""

    asked: Question  # without its images and written turns, and with an empty answer if that is not known
    idx: int  # its place in the order in which the question's traces were sampled
    pred_answer: str | None = None
    stop_reason: str | None = None
    turns: list[Turn] = field(default_factory=list)
    turn_boundaries: list[list[int]] = field(default_factory=list)  # inclusive [first, last] token of each turn
    token_ids: list[int] = field(default_factory=list)
    entropy: list[float] = field(default_factory=list)
    logprob: list[float] = field(default_factory=list)
    top20_logprob: list[float] = field(default_factory=list)  # mean over the 20 likeliest tokens
    vocab_logprob: list[float] = field(default_factory=list)  # mean over the whole vocabulary
    provenance: Provenance = field(default_factory=Provenance)
    scoring: Scoring = field(default_factory=Scoring)
    reset_text: str = ""  # what the user's tool class added to the prompt

    # Every field of a trace file can be read by its name.
    qid = _From[str | int]("asked.id")  # the RTWI authors' files have numbers
    question = _From[str]("asked.question")
    options = _From[list[str]]("asked.options")
    category = _From[str | None]("asked.category")
    cluster = _From[str | None]("asked.cluster")
    gold_boxes = _From[list[list[float]]]("asked.boxes")
    model = _From[str | None]("provenance.model")
    control = _From[str | None]("provenance.control")
    thinking = _From[bool]("provenance.thinking")
    vocab_size = _From[int | None]("provenance.vocab_size")
    group_size = _From[int | None]("provenance.group_size")
    live = _From[dict[str, Any] | None]("provenance.live")
    discarded_tokens = _From[int]("provenance.discarded_tokens")
    verdict = _From[str | None]("scoring.verdict")
    grader = _From[str | None]("scoring.grader")
    credit = _From[float | None]("scoring.credit")
    unmarked_credit = _From[float | None]("scoring.unmarked_credit")
    confidences = _From[list[float]]("scoring.confidences")
    scores = _From[dict[str, float] | None]("scoring.scores")
    rewards = _From[dict[str, float] | None]("scoring.rewards")
    weights = _From[dict[str, float] | None]("scoring.weights")
    reward = _From[float | None]("scoring.reward")
    advantage = _From[float | None]("scoring.advantage")
    zoom_weights = _From[dict[str, float] | None]("scoring.zoom_weights")
    zoom_reward = _From[float | None]("scoring.zoom_reward")
    zoom_advantage = _From[float | None]("scoring.zoom_advantage")

    @property
    def ground_truth(self) -> str | None:
        return self.asked.answer or None

    @property
    def finished(self) -> bool:
        return self.stop_reason not in CUT_OFF

    @property
    def answer(self) -> str | None:
        """The answer that counts: a trace that was cut off has none."""
        return self.pred_answer if self.finished else None

    @property
    def zoomed(self) -> bool:
        """Whether any tool gave it an image."""
        return any(turn.boxes or turn.other_images for turn in self.turns)

    @property
    def turn_advantages(self) -> list[float]:
        """One for each turn; 0 where the trace was not rewarded."""
        answer = self.advantage or 0.0
        zoom = answer if self.zoom_advantage is None else self.zoom_advantage
        return [zoom if turn.call_spans else answer for turn in self.turns]

    @property
    def cycles(self) -> int:
        """Of thinking and answering. Each ends with a turn that makes no call."""
        return 1 + sum(not turn.call_spans for turn in self.turns[:-1])
