"""The turn loop."""

from collections.abc import Callable, Hashable, Iterator, MutableMapping, Sequence
from dataclasses import dataclass
from itertools import islice
from weakref import WeakValueDictionary

from rtwi_train.models.policy import Policy
from rtwi_train.models.segment import Segment
from rtwi_train.question import Question
from rtwi_train.rollout.engine import Request, TransformersEngine, Watch
from rtwi_train.rollout.episode import Environment, Episode, Gallery, Posed
from rtwi_train.rollout.sampling import Sampling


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


def roll_out(
    policy: Policy,
    environment: Environment,
    questions: Sequence[Question],
    wave: int,
    sampling: Sampling,
    batch_size: int,
    new_plan: Callable[[], Plan] | None = None,
) -> Iterator[list[Episode]]:
    """Each question's finished group, sampled in waves of at most `wave` traces, `batch_size` traces at a time.

    Without a plan, each group is one wave, and groups come in order.
    """
    waiting, size = iter(questions), min(wave, batch_size)
    galleries: MutableMapping[Hashable, Gallery] = WeakValueDictionary()
    jobs: list[_Job] = []
    while True:
        joining = islice(waiting, batch_size // size - len(jobs))
        jobs += [_Job(environment.pose(each, galleries), new_plan() if new_plan else Plan(wave)) for each in joining]
        if not jobs:
            return
        _sample_wave(policy, sampling, jobs, size)
        yield from [job.plan.episodes for job in jobs if not job.plan.wanted()]
        jobs = [job for job in jobs if job.plan.wanted()]


def _sample_wave(policy: Policy, sampling: Sampling, jobs: list[_Job], size: int) -> None:
    groups = [job.posed.episodes(len(job.plan.episodes), min(job.plan.wanted(), size)) for job in jobs]
    size = max(map(len, groups))
    engine = TransformersEngine(policy, sampling, [job.posed.prompt for job in jobs], size)
    episodes = {row: each for index, group in enumerate(groups) for row, each in enumerate(group, index * size)}
    unread = {row: Segment() for row in episodes}
    while unread:
        requests = {
            row: Request(observation, episodes[row].max_turn_tokens, jobs[row // size].plan.watch())
            for row, observation in unread.items()
        }
        observations = {row: episodes[row].take_turn(sample) for row, sample in engine.sample_turns(requests).items()}
        unread = {row: observation for row, observation in observations.items() if observation is not None}
    for job, group in zip(jobs, groups, strict=True):
        job.plan.commit(group)
