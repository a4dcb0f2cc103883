"""Answering one question at a time with the RTWI vote."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from string import ascii_uppercase

from PIL.Image import Image

from rtwi_train.core.errors import InputError
from rtwi_train.core.options import refuse_unused
from rtwi_train.core.question import ImageSource, Question, lettered
from rtwi_train.core.sampling import PAPER_BUDGET, SamplerOptions, Sampling
from rtwi_train.core.settings import Settings, overridden
from rtwi_train.core.trace import Trace
from rtwi_train.data.images import question_image
from rtwi_train.evaluation.model import EvaluatedModel
from rtwi_train.grading import same_candidate
from rtwi_train.metrics.measures import Group
from rtwi_train.rtwi.voting import VoteOptions, vote


@dataclass(frozen=True)
class Answer:
    answer: str | None  # an option's letter, or the model's text; None if no trace answered
    option: str | None  # the text of that option
    share: float  # of the traces that ran to their end, those that gave this answer
    boxes: list[list[int]]  # where the traces that voted for it looked, most visited first
    crops: list[Image]  # those boxes, at full resolution
    tokens: int
    tokens_saved: int  # against the full budget, as estimated from the warm-up
    tokens_discarded: int  # sampled ahead and not needed; not part of `tokens`
    traces: list[Trace]
    box_images: list[int] = field(default_factory=list)  # which of the images each box is on


class Reasoner:
    """Keywords are the options of `rtwi ask`: `budget`, `mode`, `max_pixels`, `temperature`, `tools` and so on."""

    def __init__(self, model: str | Path | None = None, adapter: str | Path | None = None, **options: object) -> None:
        known = {item.name for kind in (VoteOptions, SamplerOptions, Settings, Sampling) for item in fields(kind)}
        known -= {"overrides", "cisc_temperature", "deepconf_keep", "deepconf_window"}
        if unknown := sorted(options.keys() - known):
            raise InputError(f"unknown option {unknown[0]}; the options are {', '.join(sorted(known))}")
        self._vote = overridden(VoteOptions("online", PAPER_BUDGET), options)
        self._adapter = str(adapter) if adapter else None
        sampler_options = overridden(SamplerOptions(overrides=options), options)
        if self._vote.mode == "offline":
            refuse_unused(sampler_options, ["wave"], "mode online")
        self._model = EvaluatedModel(str(model) if model else None, [str(adapter)] if adapter else [], sampler_options)
        self._environment = self._model.environment(self._adapter)

    def ask(
        self, image: "ImageSource | Sequence[ImageSource] | None", question: str, options: Sequence[str] = ()
    ) -> Answer:
        """Sample traces and vote. `image` may be a list; a text-only model takes None."""
        if not question.strip() or isinstance(options, str) or len(options) > len(ascii_uppercase):
            raise InputError(f"give a question, and options as a list of at most {len(ascii_uppercase)} texts")
        options = [str(option) for option in options]
        asked = Question("asked", image, question, "", options)
        sources = [question_image(asked, index) for index in range(len(asked.images))]
        asked = replace(asked, image=sources or None)
        self._model.family.check_questions([asked])
        self._model.use(self._adapter)
        [traces] = self._model.sample([asked], self._environment, self._vote)
        group = Group(traces)
        result = vote("rtwi", group.ballots, self._vote)
        candidate = result.winner.candidate if result.winner else None
        option = lettered(options).get(candidate or "")
        voters = [ballot for ballot in result.kept or group.ballots if candidate and ballot.candidate]
        backers = [ballot.trace for ballot in voters if same_candidate(ballot.candidate, candidate)]
        visits = Counter(crop for trace in backers for turn in trace.turns for crop in turn.crops)
        crops = [crop for crop, _ in visits.most_common()]
        return Answer(
            answer=candidate if option else result.answer,
            option=option,
            share=result.share,
            boxes=[box for _, *box in crops],
            crops=[sources[index].crop((left, top, right, bottom)) for index, left, top, right, bottom in crops],
            tokens=result.tokens,
            tokens_saved=max(group.full_tokens(self._vote) - result.tokens, 0),
            tokens_discarded=sum(trace.discarded_tokens for trace in traces),
            traces=traces,
            box_images=[index for index, *_ in crops],
        )
