"""The one sampler of training, evaluation and inference. Each trace goes on as soon as its own turn ends."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial

from rtwi_train.backends.base import Engine, Request, Watch
from rtwi_train.core.question import Question
from rtwi_train.core.sampling import Sampling
from rtwi_train.models.families.base import Family
from rtwi_train.rollout.environment import Environment, Prompt
from rtwi_train.rollout.episode import Episode, Group
from rtwi_train.rollout.plans import Plan
from rtwi_train.rollout.prefetch import Skip, prefetched
from rtwi_train.rollout.threads import THREADS
from rtwi_train.rollout.tools import Result

GRACE_SECONDS = 0.02  # that sampling waits for tools that have just started, so that quick ones keep the batch full


def paper_sampling(family: Family) -> Sampling:
    """For evaluation, from Table 7 of the RTWI paper."""
    return Sampling(temperature=0.6, top_k=20, top_p=0.95) if family.thinking else Sampling()


@dataclass(eq=False)
class Job:
    """A question, and the wave of its traces that is being sampled."""

    prompt: Prompt
    plan: Plan
    wave_size: int
    abandoned: Callable[[], bool] = lambda: False  # once it is true, the job ends without finishing its plan
    wave: Group = field(default_factory=list)

    def watch(self) -> Watch:
        """Aborts a turn when the plan says so, or when the job is abandoned."""
        of_plan = self.plan.watch()
        return lambda entropies: self.abandoned() or (of_plan and of_plan(entropies))


@dataclass(frozen=True)
class Sampler:
    environment: Environment
    new_engine: Callable[[Sampling, int], Engine]  # a back end's or a vLLM server's
    sampling: Sampling
    batch_size: int

    def sample(
        self,
        questions: Iterable[Question],
        wave: int,
        new_plan: Callable[[], Plan] | None = None,
        skip: Skip | None = None,
    ) -> Iterator[Group]:
        """Each question's group as it finishes, in waves of at most `wave` traces. Without a plan, it has that many.

        A question whose prompt cannot be made is an error, unless `skip` takes it.
        """
        engine, prompts = self.new_engine(self.sampling, self.batch_size), prefetched(self.environment, questions, skip)
        jobs = (Job(prompt, new_plan() if new_plan else Plan(wave), wave) for prompt in prompts)
        with closing(engine), closing(prompts):
            for job in self.play(engine, partial(next, jobs, None)):
                yield job.plan.episodes

    def play(self, engine: Engine, next_job: Callable[[], Job | None]) -> Iterator[Job]:
        """Each job as it ends, until none is left. `next_job` is asked whenever there is room, also after a None."""
        waiting = deque[tuple[Episode, Job]]()  # for a place in the engine
        running: dict[Request, tuple[Episode, Job]] = {}
        with_tools: dict[Future[list[Result] | None], tuple[Episode, Job]] = {}  # waiting for the user's code
        toolbox = self.environment.toolbox

        def next_wave(job: Job) -> None:
            """It goes first, while the engine still holds its prompt."""
            first = len(job.plan.episodes)
            job.wave = [Episode(job.prompt, first + n) for n in range(min(job.plan.wanted(), job.wave_size))]
            waiting.extendleft((episode, job) for episode in reversed(job.wave))

        def go_on(episode: Episode, job: Job) -> Iterator[Job]:
            """Submits the trace's next turn. If it has none, this may finish its question."""
            if abandoned := job.abandoned():
                episode.trace.stop_reason = "aborted"
            if not episode.trace.stop_reason:
                request = episode.request(job.watch())
                running[request] = episode, job
                engine.submit(request)
            elif all(member.trace.stop_reason for member in job.wave):
                if not abandoned:
                    job.plan.commit(job.wave)
                if job.plan.wanted() and not abandoned:
                    next_wave(job)
                else:
                    yield job

        started: list[Future[list[Result] | None]] = []  # since the engine last ran
        while True:
            while engine.room > len(with_tools):  # a trace keeps its place while its tools run
                if not waiting and (job := next_job()):
                    next_wave(job)
                if not waiting:
                    break
                episode, job = waiting.popleft()
                if toolbox.pool:
                    started.append(THREADS.submit(episode.reset_tools))
                    with_tools[started[-1]] = episode, job
                else:
                    yield from go_on(episode, job)
            if not running and not with_tools:
                return
            wait(started, GRACE_SECONDS)
            started.clear()
            if not running:
                wait(with_tools, timeout=0.1, return_when=FIRST_COMPLETED)
            for future in [future for future in with_tools if future.done()]:
                episode, job = with_tools.pop(future)
                if results := future.result():
                    episode.observe(results)
                yield from go_on(episode, job)
            for request in engine.collect() if running else ():
                episode, job = running.pop(request)
                calls = episode.begin_turn(request.sample)
                if any(map(toolbox.is_users, calls)):
                    started.append(THREADS.submit(episode.run_calls, calls))
                    with_tools[started[-1]] = episode, job
                    continue
                if calls:
                    episode.observe(episode.run_calls(calls))
                yield from go_on(episode, job)
