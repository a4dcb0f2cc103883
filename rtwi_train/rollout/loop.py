"""The turn loop. Each trace goes on as soon as its own turn ends."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field

from rtwi_train.backends.base import Engine
from rtwi_train.backends.sampling import Watch
from rtwi_train.core.question import Question
from rtwi_train.rollout.episode import Environment, Episode, Posed
from rtwi_train.rollout.posing import Skip, pose_ahead


class Plan:
    """Decides how many traces a question gets. This one takes a fixed number, and keeps them all."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.episodes: list[Episode] = []

    def wanted(self) -> int:
        """The most traces that are worth sampling now; 0 when the question is done."""
        return self.size - len(self.episodes)

    def watch(self) -> Watch | None:
        """Something that may abort the turn that is about to be sampled."""
        return None

    def commit(self, wave: list[Episode]) -> None:
        self.episodes += wave


@dataclass
class _Job:
    posed: Posed
    plan: Plan
    wave: list[Episode] = field(default_factory=list)


def roll_out(
    engine: Engine,
    environment: Environment,
    questions: Iterable[Question],
    wave: int,
    new_plan: Callable[[], Plan] | None = None,
    skip: Skip | None = None,
) -> Iterator[list[Episode]]:
    """Each question's group as it finishes, sampled in waves of at most `wave` traces. Without a plan, one wave.

    A question that cannot be posed is an error, unless `skip` takes it.
    """
    posed = pose_ahead(environment, questions, skip)
    fresh = (_Job(each, new_plan() if new_plan else Plan(wave)) for each in posed)
    size, unfinished = min(wave, engine.batch_size), deque[_Job]()
    running: dict[Episode, _Job] = {}
    with closing(engine), closing(posed):
        while True:
            while engine.room >= size and (job := unfinished.popleft() if unfinished else next(fresh, None)):
                job.wave = job.posed.episodes(len(job.plan.episodes), min(job.plan.wanted(), size))
                for episode in job.wave:
                    running[episode] = job
                    engine.submit(episode, job.plan.watch())
            if not running:
                return
            for episode, sample in engine.collect():
                if episode.take_turn(sample) is not None:
                    engine.submit(episode, running[episode].plan.watch())
                    continue
                job = running.pop(episode)
                if running.keys().isdisjoint(job.wave):
                    job.plan.commit(job.wave)
                    if job.plan.wanted():
                        unfinished.append(job)
                    else:
                        yield job.plan.episodes
