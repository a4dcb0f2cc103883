"""What the vote makes of one question's traces."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from PIL.Image import Image

from rtwi_train.core.question import Question, lettered
from rtwi_train.core.trace import Trace
from rtwi_train.data.images import question_image
from rtwi_train.metrics.cues import overlaps
from rtwi_train.metrics.measures import Group
from rtwi_train.rtwi.voting import VoteOptions, vote

PLAIN_FIELDS = ("answer", "option", "share", "boxes", "box_images", "tokens", "tokens_saved", "tokens_discarded")
SAME_PLACE_IOU = 0.5


@dataclass(frozen=True)
class Answer:
    answer: str | None  # an option's letter, or the model's text; None if no trace answered
    option: str | None  # the text of that option
    share: float  # of the traces that ran to their end, those that gave this answer
    boxes: list[list[int]]  # where the traces that voted for it looked, most visited first
    box_images: list[int]  # which of the images each box is on
    tokens: int
    tokens_saved: int  # against the full budget, as estimated from the warm-up
    tokens_discarded: int  # sampled ahead and not needed; not part of `tokens`
    traces: list[Trace] = field(repr=False)
    winner: Trace | None = field(repr=False)  # the first that voted for it
    question: Question = field(repr=False)

    @classmethod
    def of(cls, question: Question, traces: list[Trace], options: VoteOptions) -> "Answer":
        """By RTWI's vote."""
        group = Group(traces)
        result = vote("rtwi", group.ballots, options)
        candidate = result.winner.candidate if result.winner else None
        option = lettered(question.options).get(candidate or "")
        winning = {spelling for spelling, answer in result.answers.items() if answer == result.answers[candidate]}
        crops = _places([ballot.trace for ballot in result.log_weights if ballot.candidate in winning])
        return cls(
            answer=candidate if option else result.answer,
            option=option,
            share=result.share,
            boxes=[box for _, *box in crops],
            box_images=[index for index, *_ in crops],
            tokens=result.tokens,
            tokens_saved=max(group.full_tokens(options) - result.tokens, 0),
            tokens_discarded=sum(trace.discarded_tokens for trace in traces),
            traces=traces,
            winner=result.winner.trace if result.winner else None,
            question=question,
        )

    @cached_property
    def crops(self) -> list[Image]:
        """The boxes, at full resolution. They are cut when first asked for, since many would fill the memory."""
        images = {index: question_image(self.question, index) for index in set(self.box_images)}
        places = zip(self.box_images, self.boxes, strict=True)
        return [images[index].crop((left, top, right, bottom)) for index, (left, top, right, bottom) in places]

    def record(self) -> dict[str, object]:
        """As plain data, with a count in place of the traces."""
        return {name: getattr(self, name) for name in PLAIN_FIELDS} | {"traces": len(self.traces)}


def _places(traces: list[Trace]) -> list[list[int]]:
    """One crop for each place that the traces looked at, as its image's number and its box. Most traces first."""
    visits = np.array([(trace.idx, *crop) for trace in traces for turn in trace.turns for crop in turn.crops], int)
    visitors, images, boxes = np.split(visits.reshape(-1, 6), [1, 2], axis=1)
    ious = overlaps(boxes, boxes) * (images == images.T)  # [visits, visits]
    near = ious >= SAME_PLACE_IOU
    # Of the crops of one place, the one that is most like the others stands for it.
    ranking = [(len(np.unique(visitors[row])), iou[row].sum()) for row, iou in zip(near, ious, strict=True)]
    chosen: list[int] = []
    for visit in sorted(range(len(visits)), key=ranking.__getitem__, reverse=True):
        if not near[visit, chosen].any():
            chosen.append(visit)
    return [visits[visit, 1:].tolist() for visit in chosen]
