"""Making prompts, while other threads decode and resize the images of the next ones."""

from collections import deque
from collections.abc import Callable, Generator, Hashable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from weakref import WeakValueDictionary

from rtwi_train.core.errors import InputError
from rtwi_train.core.question import ImageSource, Question
from rtwi_train.rollout.environment import Environment, Prompt, SourceImage

AHEAD = 4  # an 8K image takes 200 MB

Skip = Callable[[InputError], None]
_Opening = tuple[Hashable, Future[SourceImage | None]]  # which image, and the work of opening it


def prefetched(
    environment: Environment, questions: Iterable[Question], skip: Skip | None
) -> Generator[Prompt, None, None]:
    """Questions about one image share its pictures, for as long as any of them is being sampled."""
    in_use = WeakValueDictionary[Hashable, SourceImage]()
    waiting, ahead = iter(questions), deque[tuple[Question, list[_Opening]]]()

    def open_image(question: Question, index: int, known: SourceImage | None) -> SourceImage | None:
        return known or environment.open_image(question, index)

    def start(question: Question, index: int, image: ImageSource) -> _Opening:
        key: Hashable = image if isinstance(image, Hashable) else id(image)
        future = next((future for _, openings in ahead for other, future in openings if other == key), None)
        return key, future or pool.submit(open_image, question, index, in_use.get(key))

    with ThreadPoolExecutor(AHEAD) as pool:
        while True:
            for question in islice(waiting, AHEAD - len(ahead)):
                ahead.append((question, [start(question, *numbered) for numbered in enumerate(question.images)]))
            if not ahead:
                return
            question, openings = ahead.popleft()
            # An error names its question, so one that shares a bad image opens it again by itself.
            opened = [None if future.exception() else future.result() for _, future in openings]
            try:
                prompt = environment.prompt(question, opened)
            except InputError as error:
                if skip is None:
                    raise
                skip(error)
                continue
            in_use.update((key, source) for (key, _), source in zip(openings, prompt.sources, strict=True))
            yield prompt
