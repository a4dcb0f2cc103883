"""Sampling for questions that come and go at any time, in one thread and one batch."""

import logging
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from rtwi_train.backends.base import Engine
from rtwi_train.inference.answer import Answer
from rtwi_train.inference.reasoner import Reasoner
from rtwi_train.rollout.environment import Prompt
from rtwi_train.rollout.plans import plan_for
from rtwi_train.rollout.sampler import Job

Queue = OrderedDict[Future[Answer | None], Prompt]


class Batcher:
    """Loads the model, and keeps one engine, with its cache and its compiled steps, from question to question."""

    def __init__(self, reasoner: Reasoner) -> None:
        reasoner.model.use(reasoner.adapter)
        self._model, self._vote, self._environment = reasoner.model, reasoner.vote, reasoner.environment
        self.engine: Engine | None = None  # after a failure, there is none until a new one can be started
        self._waiting, self._thread = Queue(), ThreadPoolExecutor(1)
        self._thread.submit(self._running_engine).result()

    def submit(self, prompt: Prompt) -> Future[Answer | None]:
        """The result is None if sampling fails. Cancelling the future stops the work, even in mid-turn."""
        future = Future[Answer | None]()
        future.add_done_callback(lambda done: self._waiting.pop(done, None))
        self._waiting[future] = prompt
        self._thread.submit(self._work)
        return future

    def close(self) -> None:
        """Waits for the questions that are not cancelled."""
        self._thread.shutdown()
        self._drop_engine()
        if self._model.server:
            self._model.use(None)  # takes our adapter off it

    def _work(self) -> None:
        """A failure stops the whole batch. Its questions are then tried one by one, so that only the cause fails."""
        unfinished = self._sample(self._waiting)
        for future, prompt in unfinished.items():
            failed = len(unfinished) == 1 or self._sample(Queue({future: prompt}))
            if failed and future.set_running_or_notify_cancel():
                future.set_result(None)

    def _sample(self, waiting: Queue) -> Queue:
        """Answers all that wait or arrive meanwhile. After a failure, returns those that it left unfinished."""
        started: dict[Job, Future[Answer | None]] = {}

        def next_job() -> Job | None:
            try:
                future, prompt = waiting.popitem(last=False)
            except KeyError:
                return None
            job = Job(prompt, plan_for(self._vote), self._model.wave_size(self._vote), future.cancelled)
            started[job] = future
            return job

        try:
            for job in self.sampler.play(self._running_engine(), next_job):
                traces = [episode.trace for episode in job.plan.episodes]
                answer = None if job.abandoned() else Answer.of(job.prompt.question, traces, self._vote)
                if (future := started.pop(job)).set_running_or_notify_cancel():
                    future.set_result(answer)
        except Exception:
            logging.getLogger(__name__).exception("Sampling failed")
            self._drop_engine()
            if not started:  # no engine could be made, and the question that asked for one must hear of it
                next_job()
        with suppress(Exception):  # the next question tries again, and logs why
            self._running_engine()
        return Queue((future, job.prompt) for job, future in started.items())

    def _running_engine(self) -> Engine:
        if not self.engine:
            self.sampler, self.engine = self._model.start(self._environment)
        return self.engine

    def _drop_engine(self) -> None:
        if self.engine:
            self.engine.close()
        self.engine = None
