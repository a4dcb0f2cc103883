"""Sampling the next batch on a server, in a thread, while this one updates the weights."""

from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace

from rtwi_train.core.question import Question
from rtwi_train.rollout.episode import Group
from rtwi_train.rollout.sampler import Sampler
from rtwi_train.training.task import report_skip


class BatchAhead:
    """It starts when this is made. The server must keep its adapter until the batch is done."""

    def __init__(self, sampler: Sampler, questions: list[Question], group_size: int) -> None:
        self.questions = questions
        self._engine = sampler.new_engine(sampler.sampling, sampler.batch_size)  # here, as it draws a seed
        groups = replace(sampler, new_engine=lambda *_: self._engine).sample(questions, group_size, skip=report_skip)
        pool = ThreadPoolExecutor(1)
        self.groups: Future[list[Group]] = pool.submit(lambda: list(groups))
        pool.shutdown(wait=False)

    def wait(self) -> None:
        """An error is not raised here, but to the step that takes `groups`."""
        while not self.groups.done():
            wait([self.groups], timeout=0.1)  # an endless wait can miss a signal that comes as it begins

    def cancel(self) -> None:
        self._engine.close()
