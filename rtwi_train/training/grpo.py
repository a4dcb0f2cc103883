"""GRPO with RTWI rewards. trl computes the loss; rollouts, batches and forward passes are ours."""

import math
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import Trainer, set_seed
from trl import GRPOTrainer
from trl.trainer.utils import use_adapter

from rtwi_train.backends import ranks
from rtwi_train.backends.sampling import Sampling, derived_seed
from rtwi_train.backends.shared_prefix import attention
from rtwi_train.backends.shared_prefix.packing import score
from rtwi_train.backends.shared_prefix.shortcuts import Shortcuts
from rtwi_train.core.plugins import Function
from rtwi_train.core.question import Question
from rtwi_train.data import DataSource
from rtwi_train.models.device import no_hub_kernels
from rtwi_train.rollout.episode import Environment, Episode
from rtwi_train.rollout.loop import roll_out
from rtwi_train.rollout.sampler import paper_sampling
from rtwi_train.rtwi.rewards import Term
from rtwi_train.training import monitor
from rtwi_train.training.config import RTWIConfig
from rtwi_train.training.passes import Pack, loss_tokens, plan_packs
from rtwi_train.training.preparing import chosen_model, prepare_environment, prepare_policy
from rtwi_train.training.rollouts import LocalRollouts, ServerRollouts, connect
from rtwi_train.training.run import Run
from rtwi_train.training.task import Groups, Task, report_skip
from rtwi_train.training.validation import figures_of, save_groups
from rtwi_train.training.watchdog import Watchdog, check_server_gap

Pass = dict[str, Any]  # the inputs of trl's loss for one forward and backward pass


class RTWITrainer(Run, GRPOTrainer):
    """Each argument that is left out comes from `args`. Further keywords (`callbacks`, `optimizers`) go to trl."""

    def __init__(
        self,
        model: Any = None,
        args: RTWIConfig | None = None,
        train_dataset: DataSource | None = None,
        processing_class: Any = None,
        peft_config: Any = None,
        reward_terms: Iterable[str | Term] = (),
        tools: Iterable[str | Function] = (),
        callbacks: list[Any] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
    ) -> None:
        args = args or RTWIConfig()
        with ranks.together():
            self.task = Task(args, train_dataset, reward_terms)
            model = chosen_model(model, args)
            self.environment = prepare_environment(model, args, processing_class, tools)
            self.environment.family.check_questions(self.task.questions + self.task.eval_questions)
            server = connect(args, self.environment.family)
        self.reward = self.task.reward
        self.policy = prepare_policy(model, args, self.environment.family, peft_config)
        self.rollouts = ServerRollouts(self, server) if server else LocalRollouts(self)
        trained = {each: each.data for each in self.policy.model.parameters() if each.requires_grad}
        args.use_vllm = False  # trl would start a client of its own. Afterwards it only turns on the loss's correction
        with no_hub_kernels():  # trl loads the reference model here
            super().__init__(
                model=self.policy.model,
                reward_funcs=[self.reward.assign] * len(args.reward_weights or [1]),  # required, never called
                args=args,
                train_dataset=Dataset.from_dict({"index": range(len(self.task.questions))}),
                eval_dataset=Dataset.from_dict({"index": range(len(self.task.eval_questions))}),
                processing_class=self.policy.family.processor,
                callbacks=callbacks,
                optimizers=optimizers,
            )
        self.policy.autocast = self.accelerator.autocast
        self.use_vllm = args.use_vllm = server is not None
        for parameter, data in trained.items():
            if parameter.dtype != data.dtype:  # trl puts QLoRA's adapter in 16 bits, where small updates vanish
                parameter.data = data.to(parameter.device)
        self.max_completion_length = self.environment.settings.max_completion_length
        if self.ref_model is not None:
            attention.install(self.accelerator.unwrap_model(self.ref_model))
        self._micro_batches: list[list[Pass]] = []
        self._micro_step, self._seconds = 0, 0.0
        self._watchdog = Watchdog(bool(self.policy.family.vision_modules))

    @property
    def can_resume_here(self) -> bool:
        """A batch is not saved, so not while later steps would reuse it."""
        return self.state.global_step % self.args.steps_a_batch == 0

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._micro_batches = []
        with closing(self.rollouts):
            return super().train(*args, **kwargs)

    def sample_groups(self, questions: list[Question]) -> Groups:
        return self._sample(questions, self.args.num_generations, Sampling(self.args.temperature), self.environment)

    def evaluate(self, *_: Any, metric_key_prefix: str = "eval", **__: Any) -> dict[str, float]:
        """Votes on `eval_data`, which the ranks share out. It leaves the course of training as it was."""
        args, own = self.args, self.task.eval_questions[ranks.rank() :: ranks.count()]
        with self.keeping_progress(), self._sampling("eval"):
            engine = self.rollouts.engine(paper_sampling(self.policy.family))
            groups = roll_out(engine, self.environment, own, args.eval_budget, skip=report_skip)
            # Only the traces are kept: an episode holds its images' features.
            sampled = [[episode.trace for episode in self.task.grade([group])[0]] for group in groups]
        traces = [group for part in ranks.gather(sampled) for group in part]
        with ranks.together():
            if args.should_save and traces:
                save_groups(Path(args.output_dir, "eval", f"step-{self.state.global_step:06d}.jsonl"), traces)
        metrics = {f"{metric_key_prefix}_{name}": value for name, value in figures_of(traces).items()}
        Trainer.log(self, dict(metrics))
        self.control = self.callback_handler.on_evaluate(args, self.state, self.control, metrics)
        return metrics

    def training_step(self, model: nn.Module, inputs: list[dict[str, int]], num_items_in_batch: Any = None) -> Tensor:
        """One micro-batch of whole groups, in as many passes as the token budget asks for."""
        started, args = time.perf_counter(), self.args
        if not self._micro_batches:  # a fresh start, or a resumed one
            self._micro_step = self.state.global_step * args.gradient_accumulation_steps
        if not self._micro_batches or self._micro_step % (args.steps_per_generation * args.num_iterations) == 0:
            self._micro_batches = []  # frees the last batch's image features first
            # trl repeats each question for its group.
            asked = [self.task.questions[row["index"]] for row in inputs[:: args.num_generations]]
            with self.keeping_progress():
                groups = self._new_batch(asked)
            self._micro_batches = self._plan(groups)
        passes = self._micro_batches[self._micro_step % args.steps_per_generation]
        self._micro_step += 1
        loss = self._run_passes(model, passes)
        self._seconds += time.perf_counter() - started
        if self.accelerator.sync_gradients:
            self._record({"step_time": self._seconds})
            self._seconds = 0.0
        return loss

    def compute_loss(self, model: nn.Module, inputs: Pass, *args: Any, **kwargs: Any) -> Tensor:
        with self._alone() as logged:
            loss = inputs["share"] * super().compute_loss(model, inputs, *args, **kwargs)
        self.check_finite(loss)
        mask, logps = inputs["completion_mask"], inputs.get("old_per_token_logps", self._latest_logps)
        own = {name: values[0] for name, values in logged.items()}
        own |= monitor.sampler_gap(logps, inputs["sampling_per_token_logps"], mask)
        self._record(metrics := monitor.pass_metrics(own, int(mask.sum())))
        if self.use_vllm:
            check_server_gap(metrics.get("sampler_gap/mean", 0))
        return loss

    @contextmanager
    def _alone(self) -> Iterator[dict[str, list[float]]]:
        """For its metrics, trl's loss gathers a value a row from each rank, and ranks differ in their rows."""
        accelerator, metrics = self.accelerator, self._metrics["train"]
        accelerator.gather = accelerator.reduce = lambda own, **_: own
        self._metrics["train"] = defaultdict(list)
        try:
            yield self._metrics["train"]
        finally:
            del accelerator.gather, accelerator.reduce
            self._metrics["train"] = metrics

    def _prepare_inputs(self, inputs: Pass) -> Pass:
        return inputs

    def _get_per_token_logps_and_entropies(
        self, model: nn.Module, *args: Any, images: list[Episode], **kwargs: Any
    ) -> tuple[Tensor, Tensor, None]:
        """trl's loss hands `images` to this method unread, so it carries the episodes."""
        logps, entropies = self._score(model, images)
        self._latest_logps = _by_trace(logps.detach(), images)
        return _by_trace(logps, images), _by_trace(entropies, images), None

    def _score(self, model: nn.Module, episodes: list[Episode]) -> tuple[Tensor, Tensor]:
        with self.policy.autocast():
            return score(self.policy, model, episodes)

    @contextmanager
    def _sampling(self, purpose: object) -> Iterator[None]:
        """Seeded by its place in the run, so that a resumed run draws the same, wherever the last one stopped."""
        set_seed(derived_seed(self.args.seed, ranks.rank(), purpose))
        with self._current_weights(), ranks.together(), self.termination.at_once():
            yield

    def _current_weights(self) -> AbstractContextManager[None]:
        return self.rollouts.current()

    def _sample(self, questions: list[Question], size: int, sampling: Sampling, environment: Environment) -> Groups:
        groups = roll_out(self.rollouts.engine(sampling), environment, questions, size, skip=report_skip)
        by_id = {group[0].trace.qid: group for group in groups}
        return [by_id.get(question.id, []) for question in questions]

    def _graded_groups(self, questions: list[Question]) -> Groups:
        return self.task.grade(self.sample_groups(questions))

    def _rewarded_groups(self, questions: list[Question]) -> Groups:
        groups = self._graded_groups(questions)
        for group in groups:
            self.reward.assign([episode.trace for episode in group])
        return groups

    def _new_batch(self, asked: list[Question]) -> Groups:
        args, step = self.args, self.state.global_step
        with self._sampling((step, asked[0].id)):
            first = self._rewarded_groups(asked)
            groups = self.task.refilled(first, asked, self._rewarded_groups, args.max_refills)
            if args.should_save and args.trace_steps and step % args.trace_steps < args.steps_a_batch:
                shown = [[episode.trace for episode in group] for group in first[: args.trace_groups] if group]
                if shown:
                    save_groups(Path(args.output_dir, "traces", f"step-{step:06d}.jsonl"), shown)
                if shown and self.task.origin:  # lets the report show the images
                    self.task.origin.save(Path(args.output_dir, "traces"))
        metrics = monitor.batch_metrics(first, groups, args.reliability_k)
        self.state.num_input_tokens_seen += int(metrics.pop("num_tokens"))
        self._metrics["train"]["num_tokens"] = [self.state.num_input_tokens_seen]
        self._record(metrics)
        self._watchdog.see(metrics)
        return groups

    def _plan(self, groups: Groups) -> list[list[Pass]]:
        args, size = self.args, self.args.per_device_train_batch_size // self.args.num_generations
        tokens = sum(ranks.gather(sum(loss_tokens(episode, args) for group in groups for episode in group)))
        packs = (plan_packs(groups[at : at + size], args, self.environment) for at in range(0, len(groups), size))
        return [[self._pass(pack, tokens) for pack in own] for own in packs]

    @torch.no_grad()
    def _pass(self, pack: Pack, batch_tokens: int) -> Pass:
        episodes, device = pack.episodes, self.args.device
        ids = torch.tensor([token for episode in episodes for token in episode.trace.token_ids], device=device)
        drawn = [value for each in episodes for value in each.sampler_logprobs or [math.nan] * len(each.sampled)]
        no_prompt = ids.new_zeros(len(episodes), 0)
        inputs = {
            "prompt_ids": no_prompt,
            "prompt_mask": no_prompt,
            "completion_ids": _by_trace(ids, episodes),
            "completion_mask": _by_trace(torch.full_like(ids, pack.share > 0), episodes),
            "advantages": torch.tensor([episode.trace.advantage for episode in episodes], device=device),
            "num_items_in_batch": torch.tensor(batch_tokens, device=device),
            "sampling_per_token_logps": _by_trace(torch.tensor(drawn, device=device), episodes),
            "images": episodes,
            "share": pack.share,
        }
        if self.args.steps_a_batch > 1:  # the weights will have moved by the time some of these passes run
            inputs["old_per_token_logps"] = self._fixed_logps(self.model, episodes)
        if self.beta:
            inputs["ref_per_token_logps"] = self._reference_logps(episodes)
        return inputs

    def _reference_logps(self, episodes: list[Episode]) -> Tensor:
        if self.ref_model is not None:
            return self._fixed_logps(self.ref_model, episodes)
        with use_adapter(self.policy.model, "ref" if "ref" in self.policy.model.peft_config else None):
            return self._fixed_logps(self.model, episodes)

    def _fixed_logps(self, model: nn.Module, episodes: list[Episode]) -> Tensor:
        with Shortcuts(model, sampling=False):  # as in the update, so that equal weights round alike
            return _by_trace(self._score(model, episodes)[0], episodes)

    def _run_passes(self, model: nn.Module, passes: list[Pass]) -> Tensor:
        loss, ends_step = torch.zeros((), device=self.args.device), self.accelerator.sync_gradients
        for one in passes:
            self.stop_if_asked()
            # Only the last pass may synchronise: DeepSpeed steps the optimizer whenever one does.
            last = one is passes[-1]
            self.accelerator.sync_gradients = ends_step and last
            with nullcontext() if last or self.is_deepspeed_enabled else self.accelerator.no_sync(model):
                loss += super().training_step(model, one)
        return loss

    def _record(self, metrics: dict[str, float]) -> None:
        for name, value in metrics.items():
            self._metrics["train"][name].append(value)


def _by_trace(values: Tensor, episodes: list[Episode]) -> Tensor:
    """One padded row for each trace, from a value for each sampled token."""
    return pad_sequence(list(values.split([len(episode.sampled) for episode in episodes])), batch_first=True)
