"""The pictures and traces that a report embeds, as blobs of which the page unpacks only those that are looked at."""

import base64
from collections.abc import Iterable, Mapping
from io import BytesIO
from typing import Any

from PIL import Image

from rtwi_train.core.errors import InputError
from rtwi_train.core.question import Question
from rtwi_train.data.images import question_image
from rtwi_train.evaluation.entries import Entry

IMAGE_SIDE, CROP_SIDE = 720, 224


class Details:
    """Each distinct blob is stored once."""

    def __init__(self) -> None:
        self.blobs: dict[str, str] = {}  # names, by content in base64
        self.size = 0
        self._of_entries: dict[Entry, dict[str, Any]] = {}

    def fill(self, groups: Iterable[list[Entry]], questions: Mapping[str, Question], limit: float) -> None:
        """Add groups until the blobs take `limit` bytes. A group's entries are on one question, and go in together."""
        for entries in groups:
            if self.size >= limit:
                return
            question, crops = questions.get(entries[0].qid), set().union(*(entry.crops for entry in entries))
            # A file that has changed since may give the id to another question.
            known = question and question.question == entries[0].question
            images, names = self._add_pictures(question, crops) if question and known else ([], {})
            for entry in entries:
                shown = {",".join(map(str, crop)): names[crop] for crop in entry.crops if crop in names}
                traces = self._store(entry.packed.read())
                self._of_entries[entry] = {"traces": traces, "images": images, "crops": shown}

    def listing(self, entry: Entry) -> dict[str, Any]:
        """An entry for the page, with the names of its blobs if it has any."""
        about = {"model": entry.model, "qid": entry.qid, "correct": entry.correct}
        return about | entry.listing | {"blobs": self._of_entries.get(entry)}

    def _add_pictures(
        self, question: Question, crops: set[tuple[int, ...]]
    ) -> tuple[list[dict[str, Any]], dict[tuple[int, ...], str]]:
        """Each image's blob and full size, and each crop's blob. A crop is its image's number, then its box."""
        images, names = [], {}
        for number in range(len(question.images)):
            try:
                image = question_image(question, number)
            except InputError:
                return [], {}
            images.append({"blob": self._store(_jpeg(image, IMAGE_SIDE)), "size": image.size})
            for crop in sorted(crop for crop in crops if crop[0] == number):
                names[crop] = self._store(_jpeg(image.crop((crop[1], crop[2], crop[3], crop[4])), CROP_SIDE))
        return images, names

    def _store(self, content: bytes) -> str:
        text = base64.b64encode(content).decode()
        if text not in self.blobs:
            self.blobs[text] = f"blob{len(self.blobs)}"
            self.size += len(text)
        return self.blobs[text]


def _jpeg(image: Image.Image, side: int) -> bytes:
    scale = min(side / max(image.size), 1)
    size = (max(round(image.width * scale), 1), max(round(image.height * scale), 1))
    image.resize(size, reducing_gap=2).save(buffer := BytesIO(), "JPEG", quality=70)
    return buffer.getvalue()
