"""A question's images and traces, packed so that the page unpacks only the one that is looked at."""

import base64
import gzip
import json
import math
from collections.abc import Mapping
from io import BytesIO
from itertools import groupby
from typing import Any

import numpy as np
from PIL import Image

from rtwi_train.core.errors import InputError
from rtwi_train.core.question import Question
from rtwi_train.data.images import question_image
from rtwi_train.metrics.measures import SCORES, Group
from rtwi_train.rtwi.rewards import MAX_ENTROPY
from rtwi_train.rtwi.voting import Ballot, Vote

IMAGE_SIDE, CROP_SIDE = 720, 224


class Details:
    """Blobs by name. Entries about one question share its pictures."""

    def __init__(self) -> None:
        self.blobs: dict[str, str] = {}
        self.size = 0
        self._pictures: dict[tuple[int, tuple[int, ...]], str] = {}
        self._sizes: dict[tuple[int, int], tuple[int, int]] = {}

    def add(self, group: Group, vote: Vote | None, questions: Mapping[str, Question]) -> str:
        """Pack one question, and return the name of its blob."""
        first = group.first
        crops = {crop for ballot in group.ballots for turn in ballot.trace.turns for crop in turn.crops}
        question = questions.get(str(first.qid))
        pictures = self._add_pictures(question, crops) if question and question.question == first.question else {}
        detail = {
            "question": first.question,
            "options": first.options,
            "goldBoxes": first.gold_boxes,
            "calibration": vote.details if vote else None,
            "traces": [_trace(group, ballot, vote) for ballot in group.ballots],
            **pictures,
        }
        return self._store(gzip.compress(json.dumps(detail).encode(), 4, mtime=0))

    def _add_pictures(self, question: Question, crops: set[tuple[int, ...]]) -> dict[str, Any]:
        """A picture goes by its image's number, which a crop follows with its box."""
        key, numbers = id(question), range(len(question.images))
        missing = sorted(name for name in {*crops, *zip(numbers)} if (key, name) not in self._pictures)
        for number, names in groupby(missing, lambda name: name[0]):
            try:
                image = question_image(question, number)
            except InputError:
                return {}
            self._sizes[key, number] = image.size
            for name in names:
                part = image.crop((name[1], name[2], name[3], name[4])) if name[1:] else image
                self._pictures[key, name] = self._store(_jpeg(part, CROP_SIDE if name[1:] else IMAGE_SIDE))
        return {
            "images": [{"blob": self._pictures[key, (n,)], "size": self._sizes[key, n]} for n in numbers],
            "crops": {",".join(map(str, crop)): self._pictures[key, crop] for crop in crops},
        }

    def _store(self, content: bytes) -> str:
        name = f"blob{len(self.blobs)}"
        self.blobs[name] = base64.b64encode(content).decode()
        self.size += len(self.blobs[name])
        return name


def _trace(group: Group, ballot: Ballot, vote: Vote | None) -> dict[str, Any]:
    trace = ballot.trace
    shades = (np.array(trace.entropy) * (9.99 / MAX_ENTROPY)).clip(0, 9).astype(np.uint8) + ord("0")
    turns = [{"shades": shades[first : last + 1].tobytes().decode()} for first, last in trace.turn_boundaries]
    fate = vote and ("voted" if ballot in vote.kept else vote.dropped.get(trace.idx, "not needed"))
    scores = [*zip(SCORES, group.scores(ballot), strict=True)]
    scores += [] if trace.credit is None else [("credit", trace.credit)]
    return {
        "idx": trace.idx,
        "answer": trace.answer,
        "correct": ballot.correct,
        "stop": trace.stop_reason,
        "fate": fate,
        "scores": {name: value for name, value in scores if not math.isnan(value)},
        "rewards": trace.rewards and {**trace.rewards, "reward": trace.reward, "advantage": trace.advantage},
        "turns": [turn | (vars(trace.turns[at]) if at < len(trace.turns) else {}) for at, turn in enumerate(turns)],
    }


def _jpeg(image: Image.Image, side: int) -> bytes:
    scale = min(side / max(image.size), 1)
    size = (max(round(image.width * scale), 1), max(round(image.height * scale), 1))
    image.resize(size, reducing_gap=2).save(buffer := BytesIO(), "JPEG", quality=70)
    return buffer.getvalue()
