"""GRPO on think-answer cycles, with a confidence generator that learns beside the policy."""

import random
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any

from transformers import Trainer, TrainerCallback

from rtwi_train.backends import ranks
from rtwi_train.backends.sampling import Sampling
from rtwi_train.core.question import Question
from rtwi_train.rollout.cycles import count_cycles
from rtwi_train.rtap.confidence import FOLDER, ConfidenceGenerator, Example, examples_of
from rtwi_train.rtap.config import GENERATOR, RTAPConfig
from rtwi_train.rtap.rewards import reliability_confidences, rtap_terms
from rtwi_train.training.grpo import RTWITrainer
from rtwi_train.training.rollouts import whole_model
from rtwi_train.training.task import Groups


class RTAPTrainer(RTWITrainer):
    """Takes the arguments of `RTWITrainer`, with an `RTAPConfig`."""

    def __init__(self, model: Any = None, args: RTAPConfig | None = None, *rest: Any, **options: Any) -> None:
        args = args or RTAPConfig()
        super().__init__(model, args, *rest, **options)
        terms = rtap_terms(args.confidence_threshold, self.environment.settings.max_completion_length)
        self.reward = replace(self.reward, own_terms={**self.reward.own_terms, **terms})
        self.generator = None
        if args.confidence == GENERATOR:
            self.generator = ConfidenceGenerator(self.policy, args)
            self.add_callback(_GeneratorUpdates(self))
        self._examples: list[Example] = []
        self._generator_is_trained = False

    def sample_groups(self, questions: list[Question]) -> Groups:
        cutting = replace(self.environment, cuts_after_right=True)
        return self._sample(questions, self.args.num_generations, Sampling(self.args.temperature), cutting)

    def pretrain_generator(self) -> None:
        """On single cycles of the policy as it starts."""
        args, questions = self.args, self.task.questions
        settings = replace(self.environment.settings, max_cycles=1)
        count = args.per_device_train_batch_size // args.num_generations
        for step in range(0 if self._generator_is_trained else args.confidence_pretraining_steps):
            with self._sampling(("confidence", step)):
                single = replace(self.environment, settings=settings)
                groups = self._sample(
                    random.sample(questions, count), args.confidence_samples, Sampling(args.temperature), single
                )
                self._examples = self._examples_of(self.task.grade(groups))
            loss = self.update_generator()
            if (step + 1) % self.state.logging_steps == 0:
                Trainer.log(self, {"confidence/pretraining_step": step + 1, "confidence/pretraining_loss": loss})
        self._generator_is_trained = True

    def update_generator(self) -> float:
        assert self.generator is not None
        examples, self._examples = self._examples, []
        with whole_model(self):
            return self.generator.learn(examples)

    @contextmanager
    def _current_weights(self) -> Iterator[None]:
        # The generator runs here even when the policy is sampled on a server.
        with super()._current_weights(), whole_model(self) if self.generator and self.use_vllm else nullcontext():
            yield

    def _examples_of(self, groups: Groups) -> list[Example]:
        return [
            each for group in groups for episode in group for each in examples_of(episode, self.policy.family.tokens)
        ]

    def _graded_groups(self, questions: list[Question]) -> Groups:
        groups = super()._graded_groups(questions)
        episodes = [episode for group in groups for episode in group]
        if self.generator:
            examples = [examples_of(episode, self.policy.family.tokens) for episode in episodes]
            rated = iter(self.generator.rate([each for own in examples for each in own]))
            confidences = [list(islice(rated, len(own))) for own in examples]
        else:
            confidences = [reliability_confidences(episode.trace, self.args.reliability_k) for episode in episodes]
        for episode, own in zip(episodes, confidences, strict=True):
            episode.trace.confidences = own
        return groups

    def _new_batch(self, asked: list[Question]) -> Groups:
        groups = super()._new_batch(asked)
        self._examples += self._examples_of(groups) if self.generator else []
        own = [(count_cycles(each.trace), each.trace.stop_reason == "aborted") for group in groups for each in group]
        if every := [pair for part in ranks.gather(own) for pair in part]:
            self._record(dict(zip(("cycles/mean", "cycles/cut"), map(fmean, zip(*every, strict=True)), strict=True)))
        return groups

    def _checkpoint_to_resume(self, asked: str | bool | None) -> str | None:
        """The generator comes from the checkpoint, or else from the adapter that the run starts from, if it has one."""
        resume, adapter = super()._checkpoint_to_resume(asked), self.args.adapter
        source = resume or (adapter if adapter and Path(adapter, FOLDER).exists() else None)
        if self.generator and source:
            self.generator.load(Path(source))
            self._generator_is_trained = True
        return resume

    def _write_model(self, folder: Path) -> None:
        super()._write_model(folder)
        if self.generator and self.args.should_save:
            self.generator.save(folder)


class _GeneratorUpdates(TrainerCallback):
    """Once a batch, at the end of its last step, so that a step that is given up changes nothing."""

    def __init__(self, trainer: RTAPTrainer) -> None:
        self._trainer = trainer

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._trainer.pretrain_generator()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if self._trainer.can_resume_here:
            self._trainer._record({"confidence/loss": self._trainer.update_generator()})
