"""GRPO with RTWI rewards. `step` and `roll_out` are the algorithm; docs/internals.md walks through them."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

from peft import PeftConfig
from torch import Tensor
from transformers import TrainerCallback, set_seed
from transformers.trainer_utils import TrainOutput

from rtwi_train.backends import ranks
from rtwi_train.backends.sampling import derived_seed
from rtwi_train.core.errors import InputError
from rtwi_train.core.plugins import Function
from rtwi_train.core.question import Question
from rtwi_train.core.sampling import Sampling
from rtwi_train.data import DataSource
from rtwi_train.models.families.base import Processor
from rtwi_train.models.parts import Model
from rtwi_train.rollout.episode import Group
from rtwi_train.rollout.sampler import Sampler
from rtwi_train.rollout.stateful import Factory
from rtwi_train.rtwi.rewards import Term
from rtwi_train.training.ahead import BatchAhead
from rtwi_train.training.config import RTWIConfig
from rtwi_train.training.guard import Guard
from rtwi_train.training.monitor import Monitor
from rtwi_train.training.passes import plan_passes
from rtwi_train.training.preparing import Optimizers, Setup
from rtwi_train.training.served_adapter import ServedAdapter, connect
from rtwi_train.training.task import Task, report_skip
from rtwi_train.training.trl_adapter import LossInputs, TrlAdapter
from rtwi_train.training.validation import validate


class RTWITrainer(TrlAdapter):
    """Each argument that is left out comes from `args`. `callbacks` and `optimizers` go to trl."""

    def __init__(
        self,
        model: str | Path | Model | None = None,
        args: RTWIConfig | None = None,
        train_dataset: DataSource | None = None,
        processing_class: Processor | None = None,
        peft_config: PeftConfig | None = None,
        reward_terms: Iterable[str | Term] = (),
        tools: Iterable[str | Function] = (),
        callbacks: list[TrainerCallback] | None = None,
        optimizers: Optimizers = (None, None),
        reward_funcs: Function | Iterable[str | Function] = (),
        environment_factory: Function | None = None,
    ) -> None:
        args = args or RTWIConfig()
        if environment_factory is not None:
            if not callable(environment_factory):
                raise InputError("environment_factory must be one class or function; a dict of them is not supported")
            tools = [*tools, Factory(environment_factory)]
        with ranks.together():  # every check that needs no weights
            funcs = [reward_funcs] if callable(reward_funcs) or isinstance(reward_funcs, str) else reward_funcs
            name = str(model) if isinstance(model, str | Path) else None
            self.task = Task(args, train_dataset, reward_terms, funcs, name)
            setup = Setup(args, model, processing_class, tools, self.task.questions + self.task.eval_questions)
            self.task.fit_to_tools(setup.environment)
            server = connect(args, setup.environment.family)
        backend = setup.load(peft_config)
        self.reward, self.monitor = self.task.reward, Monitor(args, setup.environment, self.task.origin)
        self.served = ServedAdapter(server, backend, args) if args.use_vllm else None
        new_engine = self.served.engine if self.served else backend.engine
        self.sampler = Sampler(setup.environment, new_engine, Sampling(args.temperature), args.rollout_batch_size)
        self._micro_batches: deque[list[LossInputs]] = deque()
        self._ahead: BatchAhead | None = None
        super().__init__(backend, setup.environment, args, self.task.questions, callbacks, optimizers)
        self.guard = Guard(args)
        self.add_callback(self.guard)

    def step(self, questions: list[Question]) -> Tensor:
        """Learn from one micro-batch. When the last batch is used up, a new one is sampled for these questions."""
        if not self._micro_batches:
            step, self.is_on_policy = self.state.global_step, self._ahead is None
            with self.keeping_progress():
                with self.sampling(purpose=(step, questions[0].id)):
                    drawn = self.roll_out(questions := self.task.mix(questions, step))
                    groups = self.task.refill(drawn, questions, self.roll_out)  # dynamic sampling, if it is on
                    self.monitor.save_groups(step, drawn)
                    if self.args.sample_ahead and step + 1 < self.state.max_steps:
                        later = self.task.mix(self.questions_at(step + 1), step + 1)
                        self._ahead = BatchAhead(self.sampler, later, self.args.num_generations)
                metrics, extras = self.task.reward_funcs.take_logs()
                self.record(self.monitor.describe_batch(drawn, groups, metrics) | self.guard.observe(drawn))
                if self.args.log_completions:
                    self.record_completions([episode.trace for group in groups for episode in group], extras)
                for hook in self.hooks:
                    hook.on_batch(groups)
            self._micro_batches = self.schedule(plan_passes(groups, self.args, self.backend, self.environment))
        return self.update(self._micro_batches.popleft())

    def roll_out(self, questions: list[Question]) -> list[Group]:
        """Sample, grade, and give each turn its advantage."""
        groups = self.sample_groups(questions)
        self.task.grade(groups)
        for hook in self.hooks:
            hook.on_graded(groups)
        self.task.pay(groups, replace(self.reward, slope=self.guard.slope), self.environment, self.state)
        return groups

    def sample_groups(self, questions: list[Question]) -> list[Group]:
        """A group for each question, in order. That of a question that could not be asked is empty."""
        groups: Iterable[Group]
        if self._ahead and self._ahead.questions == questions:
            groups, self._ahead = self._ahead.groups.result(), None
        else:
            groups = self.sampler.sample(questions, self.args.num_generations, skip=report_skip)
        by_id = {group[0].trace.qid: group for group in groups}
        return [by_id.get(question.id, []) for question in questions]

    @contextmanager
    def sampling(self, purpose: object) -> Iterator[None]:
        """All ranks enter this together. Inside, each samples from the current weights as much as it likes.

        The seed comes from `purpose`, so a resumed run draws the same, wherever the last one stopped.
        """
        with ExitStack() as stack:
            if self._ahead:  # no rank may replace the adapter while another samples from it
                with ranks.together(), self.termination.at_once():
                    self._ahead.wait()
            if self.served:
                self.served.write(self.state.global_step, self.gathered)
            if not self.served or any(hook.runs_the_model for hook in self.hooks):
                stack.enter_context(self.whole_model())
            with ranks.together(), self.termination.at_once(), self.served.serving() if self.served else nullcontext():
                set_seed(derived_seed(self.args.seed, ranks.rank(), purpose))
                yield

    def train(self, resume_from_checkpoint: str | bool | None = None, **kwargs: object) -> TrainOutput:
        self._micro_batches.clear()
        try:
            return super().train(resume_from_checkpoint, **kwargs)
        finally:
            if self._ahead:
                self._ahead.cancel()
                self._ahead = None
            if self.served:
                self.served.close()

    def evaluate(self, *_: object, metric_key_prefix: str = "eval", **__: object) -> dict[str, float]:
        """Vote on `eval_data`. It leaves the course of training as it was."""
        with self.keeping_progress(), self.sampling(purpose="eval"):
            groups = self.task.sample_held_out(self.sampler, self.environment)
        figures = validate(groups, self.args, self.state.global_step)
        return self.report_evaluation({f"{metric_key_prefix}_{name}": value for name, value in figures.items()})
