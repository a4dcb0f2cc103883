"""A question's images and traces, packed so that the page unpacks only the one that is looked at."""

import base64
import gzip
import json
import math
from collections.abc import Mapping
from io import BytesIO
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
        self._sizes: dict[int, tuple[int, int]] = {}

    def add(self, group: Group, vote: Vote | None, questions: Mapping[str, Question]) -> str:
        """Pack one question, and return the name of its blob."""
        first = group.first
        boxes = {tuple(box) for ballot in group.ballots for turn in ballot.trace.turns for box in turn.boxes}
        question = questions.get(str(first.qid))
        pictures = self._add_pictures(question, boxes) if question and question.question == first.question else {}
        detail = {
            "question": first.question,
            "options": first.options,
            "goldBoxes": first.gold_boxes,
            "calibration": vote.details if vote else None,
            "traces": [_trace(group, ballot, vote) for ballot in group.ballots],
            **pictures,
        }
        return self._store(gzip.compress(json.dumps(detail).encode(), 4, mtime=0))

    def _add_pictures(self, question: Question, boxes: set[tuple[int, ...]]) -> dict[str, Any]:
        key = id(question)
        if missing := [box for box in [(), *boxes] if (key, box) not in self._pictures]:
            try:
                image = question_image(question)
            except InputError:
                return {}
            self._sizes[key] = image.size
            for box in missing:
                part = image.crop((box[0], box[1], box[2], box[3])) if box else image
                self._pictures[key, box] = self._store(_jpeg(part, CROP_SIDE if box else IMAGE_SIDE))
        crops = {",".join(map(str, box)): self._pictures[key, box] for box in boxes}
        return {"image": self._pictures[key, ()], "size": self._sizes[key], "crops": crops}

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
    scores = zip(SCORES, group.scores(ballot), strict=True)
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
