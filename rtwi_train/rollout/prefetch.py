"""Making prompts, while other threads decode and resize the images of the next ones."""

from collections import deque
from collections.abc import Callable, Generator, Hashable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from weakref import WeakValueDictionary

from rtwi_train.core.errors import InputError
from rtwi_train.core.question import Question
from rtwi_train.rollout.environment import Environment, Prompt, SourceImage

AHEAD = 4  # an 8K image takes 200 MB

Skip = Callable[[InputError], None]


def prefetched(
    environment: Environment, questions: Iterable[Question], skip: Skip | None
) -> Generator[Prompt, None, None]:
    """Questions about one image share its pictures, for as long as any of them is being sampled."""
    in_use = WeakValueDictionary[Hashable, SourceImage]()
    waiting, ahead = iter(questions), deque[tuple[Question, Hashable, Future[SourceImage | None]]]()

    def open_image(question: Question, known: SourceImage | None) -> SourceImage | None:
        return known or environment.open_image(question)

    with ThreadPoolExecutor(AHEAD) as pool:
        while True:
            for question in islice(waiting, AHEAD - len(ahead)):
                key: Hashable = question.image if isinstance(question.image, Hashable) else id(question.image)
                future = next((future for _, other, future in ahead if other == key), None)
                ahead.append((question, key, future or pool.submit(open_image, question, in_use.get(key))))
            if not ahead:
                return
            question, key, future = ahead.popleft()
            try:
                # An error names its question, so one that shares a bad image opens it again by itself.
                prompt = environment.prompt(question, None if future.exception() else future.result())
            except InputError as error:
                if skip is None:
                    raise
                skip(error)
                continue
            if prompt.source:
                in_use[key] = prompt.source
            yield prompt
