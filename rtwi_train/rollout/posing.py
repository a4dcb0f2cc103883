"""Posing questions, while other threads decode and resize the images of the next ones."""

from collections import deque
from collections.abc import Callable, Generator, Hashable, Iterable, MutableMapping
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from weakref import WeakValueDictionary

from rtwi_train.core.errors import InputError
from rtwi_train.core.question import Question
from rtwi_train.rollout.episode import Environment, Gallery, Posed

AHEAD = 4  # an 8K image takes 200 MB

Skip = Callable[[InputError], None]


def pose_ahead(
    environment: Environment, questions: Iterable[Question], skip: Skip | None
) -> Generator[Posed, None, None]:
    """Questions about one image share its pictures, for as long as any of them is being sampled."""
    galleries: MutableMapping[Hashable, Gallery] = WeakValueDictionary()
    waiting, ahead = iter(questions), deque[tuple[Question, Hashable, Future[Gallery]]]()
    with ThreadPoolExecutor(AHEAD) as pool:
        while True:
            for question in islice(waiting, AHEAD - len(ahead)):
                key: Hashable = question.image if isinstance(question.image, Hashable) else id(question.image)
                future = next((future for _, other, future in ahead if other == key), None)
                ahead.append(
                    (question, key, future or pool.submit(_gallery, environment, question, galleries.get(key)))
                )
            if not ahead:
                return
            question, key, future = ahead.popleft()
            try:
                # An error names its question, so one that shares a bad image tries it itself.
                gallery = galleries[key] = environment.gallery(question) if future.exception() else future.result()
                yield environment.pose(question, gallery)
            except InputError as error:
                if skip is None:
                    raise
                skip(error)


def _gallery(environment: Environment, question: Question, known: Gallery | None) -> Gallery:
    return known or environment.gallery(question)
