"""R-TAP is GRPO with four more reward terms, a cut after the right cycle, and hooks that rate each cycle."""

import random
from dataclasses import replace
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any

from rtwi_train.backends import ranks
from rtwi_train.grading import is_accepted
from rtwi_train.models.parts import Model
from rtwi_train.rollout.dialogue import Dialogue
from rtwi_train.rollout.episode import Group
from rtwi_train.rtap.confidence import FOLDER, ConfidenceGenerator, Example, examples_of
from rtwi_train.rtap.config import GENERATOR, RTAPConfig
from rtwi_train.rtap.cycles import CutAfterRight
from rtwi_train.rtap.rewards import reliability_confidences, rtap_terms
from rtwi_train.training.grpo import RTWITrainer
from rtwi_train.training.hooks import Hook
from rtwi_train.training.task import report_skip


class RTAPTrainer(RTWITrainer):
    """Takes the arguments of `RTWITrainer`, with an `RTAPConfig`."""

    args: RTAPConfig

    def __init__(
        self, model: str | Path | Model | None = None, args: RTAPConfig | None = None, *rest: Any, **options: Any
    ) -> None:
        super().__init__(model, args or RTAPConfig(), *rest, **options)
        settings = self.environment.settings
        terms = rtap_terms(self.args.confidence_threshold, settings.max_completion_length)
        self.reward = replace(self.reward, user_terms={**self.reward.user_terms, **terms})
        self.accepts = self.task.grader.accepts if self.task.grader else is_accepted
        dialogue = CutAfterRight(settings.min_cycles, settings.max_cycles, self.accepts)
        cutting = replace(self.environment, dialogue=dialogue)
        self.sampler = replace(self.sampler, environment=cutting)
        self.generator = ConfidenceGenerator(self.backend, self.args) if self.args.confidence == GENERATOR else None
        self.add_callback(GeneratorRating(self, self.generator) if self.generator else Rating(self))


class Rating(Hook):
    """Gives each cycle the confidence of its RTWI reliability, and logs the cycles."""

    def __init__(self, trainer: RTAPTrainer) -> None:
        self._trainer = trainer

    def on_graded(self, groups: list[Group]) -> None:
        for trace in (episode.trace for group in groups for episode in group):
            trace.scoring.confidences = reliability_confidences(trace, self._trainer.args.reliability_k)

    def on_batch(self, groups: list[Group]) -> None:
        traces = (episode.trace for group in groups for episode in group)
        gathered = ranks.gather([(trace.cycles, trace.stop_reason == "aborted") for trace in traces])
        if rows := [row for of_rank in gathered for row in of_rank]:
            cycles, cut = zip(*rows, strict=True)
            self._trainer.record({"cycles/mean": fmean(cycles), "cycles/cut": fmean(cut)})


class GeneratorRating(Rating):
    """Gives each cycle the generator's confidence, and trains the generator beside the policy."""

    runs_the_model = True

    def __init__(self, trainer: RTAPTrainer, generator: ConfidenceGenerator) -> None:
        super().__init__(trainer)
        self._generator, self._is_trained = generator, False
        self._examples: list[Example] = []  # for the next update

    def on_load(self, checkpoint: Path | None) -> None:
        """The generator comes from the checkpoint, or else from the adapter that the run starts from, if it has one."""
        adapter = self._trainer.args.adapter
        if source := checkpoint or (adapter and Path(adapter, FOLDER).exists() and Path(adapter)):
            self._generator.load(source)
            self._is_trained = True

    def on_write(self, folder: Path) -> None:
        self._generator.save(folder)

    def on_train_begin(self, *_: object, **__: object) -> None:
        """Pretrains the generator, on single cycles of the policy as it starts."""
        trainer, args = self._trainer, self._trainer.args
        sampler = replace(trainer.sampler, environment=replace(trainer.environment, dialogue=Dialogue()))
        for step in range(0 if self._is_trained else args.confidence_pretraining_steps):
            with trainer.sampling(purpose=("confidence", step)):
                questions = random.sample(
                    trainer.task.questions, args.per_device_train_batch_size // args.num_generations
                )
                groups = list(sampler.sample(questions, args.confidence_samples, skip=report_skip))
                trainer.task.grade(groups)
            self._keep(groups)
            loss = self._update()
            if (step + 1) % trainer.state.logging_steps == 0:
                trainer.log_now({"confidence/pretraining_step": step + 1, "confidence/pretraining_loss": loss})
        self._is_trained = True

    def on_graded(self, groups: list[Group]) -> None:
        episodes = [episode for group in groups for episode in group]
        examples = [examples_of(episode, self._trainer.backend.family.tokens) for episode in episodes]
        ratings = iter(self._generator.rate([example for of_episode in examples for example in of_episode]))
        for episode, of_episode in zip(episodes, examples, strict=True):
            episode.trace.scoring.confidences = list(islice(ratings, len(of_episode)))

    def on_batch(self, groups: list[Group]) -> None:
        super().on_batch(groups)
        self._keep(groups)

    def on_step_end(self, *_: object, **__: object) -> None:
        """Once a batch, at the end of its last step, so that a step that is given up changes nothing."""
        if self._trainer.can_resume_here:
            self._trainer.record({"confidence/loss": self._update()})

    def _keep(self, groups: list[Group]) -> None:
        """Not a group on which the judge failed: its labels would be wrong."""
        for group in groups:
            if all(episode.trace.verdict != "failed" for episode in group):
                for episode in group:
                    self._examples += examples_of(episode, self._trainer.backend.family.tokens, self._trainer.accepts)

    def _update(self) -> float:
        examples, self._examples = self._examples, []
        with self._trainer.whole_model():
            return self._generator.learn(examples)
