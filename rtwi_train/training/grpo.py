"""GRPO with RTWI rewards. trl computes the loss; rollouts, batches and forward passes are ours."""

import time
from collections.abc import Iterable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import gather_object
from datasets import Dataset
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import Trainer
from trl import GRPOTrainer
from trl.models import unwrap_model_for_generation
from trl.trainer.utils import use_adapter

from rtwi_train.answers.judge import judge_for
from rtwi_train.data import DataSource, Origin
from rtwi_train.errors import InputError
from rtwi_train.models import attention
from rtwi_train.plugins import Function, named_functions
from rtwi_train.question import Question
from rtwi_train.rewards import DEFAULT_WEIGHTS, Reward, Term
from rtwi_train.rollout.episode import Episode
from rtwi_train.rollout.loop import roll_out
from rtwi_train.rollout.sampling import Sampling
from rtwi_train.trace import Trace, write_traces
from rtwi_train.training import monitor
from rtwi_train.training.config import LOSS_UNITS, RTWIConfig
from rtwi_train.training.packing import score, split_by_tokens
from rtwi_train.training.run import Run, prepare_policy, training_questions

MAX_BATCHES_WITHOUT_JUDGE = 5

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
        self.questions = training_questions(args, train_dataset)
        if len(self.questions) < (needed := args.generation_batch_size // args.num_generations):
            raise InputError(
                f"a batch takes {args.generation_batch_size} traces / num_generations {args.num_generations} = "
                f"{needed} questions, and the data has {len(self.questions)}"
            )
        source = args.data if train_dataset is None else train_dataset
        self._data_origin = Origin.of(source, args.columns or ())
        self.reward = _reward(args, reward_terms)
        self.judge = judge_for(self.questions, args.judge_url, args.judge_model, "--judge_")
        self.policy, self.environment = prepare_policy(model, args, processing_class, peft_config, tools)
        super().__init__(
            model=self.policy.model,
            reward_funcs=[self.reward.assign] * len(args.reward_weights or [1]),  # trl insists on some, and calls none
            args=args,
            train_dataset=Dataset.from_dict({"index": range(len(self.questions))}),
            processing_class=self.policy.family.processor,
            callbacks=callbacks,
            optimizers=optimizers,
        )
        self.max_completion_length = self.environment.settings.max_completion_length
        if self.ref_model is not None:
            attention.install(self.accelerator.unwrap_model(self.ref_model))
        self._micro_batches: list[list[Pass]] = []
        self._micro_step = 0
        self._seconds = 0.0
        self._batches_without_judge = 0

    def sample_groups(self, questions: list[Question]) -> list[list[Episode]]:
        args, sampling = self.args, Sampling(self.args.temperature)
        checkpointing = args.activation_checkpointing_kwargs
        self.model.eval()
        with unwrap_model_for_generation(
            self.model_wrapped, self.accelerator, gradient_checkpointing_kwargs=checkpointing
        ):
            size, batch = args.num_generations, args.rollout_batch_size
            groups = list(roll_out(self.policy, self.environment, questions, size, sampling, batch))
        self.model.train()
        return groups

    def training_step(self, model: nn.Module, inputs: list[dict[str, int]], num_items_in_batch: Any = None) -> Tensor:
        """One micro-batch of whole groups, in as many passes as the token budget asks for."""
        started, args = time.perf_counter(), self.args
        if not self._micro_batches:  # a fresh start, or a resumed one
            self._micro_step = self.state.global_step * args.gradient_accumulation_steps
        if not self._micro_batches or self._micro_step % (args.steps_per_generation * args.num_iterations) == 0:
            self._micro_batches = []  # frees the last batch's image features first
            self._micro_batches = self._new_micro_batches([self.questions[row["index"]] for row in inputs])
        passes = self._micro_batches[self._micro_step % args.steps_per_generation]
        self._micro_step += 1

        loss, ends_step = torch.zeros((), device=args.device), self.accelerator.sync_gradients
        for one in passes:
            # Only the last pass may synchronise: DeepSpeed steps the optimizer whenever one does.
            last = one is passes[-1]
            self.accelerator.sync_gradients = ends_step and last
            with nullcontext() if last or self.is_deepspeed_enabled else self.accelerator.no_sync(model):
                loss += Trainer.training_step(self, model, one)
        self._seconds += time.perf_counter() - started
        if ends_step:
            self._metrics["train"]["step_time"].append(self._seconds)
            self._seconds = 0.0
        return loss

    def compute_loss(self, model: nn.Module, inputs: Pass, *args: Any, **kwargs: Any) -> Tensor:
        return inputs["share"] * super().compute_loss(model, inputs, *args, **kwargs)

    def _prepare_inputs(self, inputs: Pass) -> Pass:
        return inputs

    def _get_per_token_logps_and_entropies(
        self, model: nn.Module, *args: Any, images: list[Episode], **kwargs: Any
    ) -> tuple[Tensor, Tensor | None, None]:
        """trl's loss hands `images` to this method unread, so it carries the episodes."""
        with self.accelerator.autocast():
            logps, entropies = score(self.policy, model, images)
        return _by_trace(logps, images), None if entropies is None else _by_trace(entropies, images), None

    def _new_micro_batches(self, rows: list[Question]) -> list[list[Pass]]:
        args = self.args
        groups = self.sample_groups(rows[:: args.num_generations])  # trl repeats each question for its group
        traces = [[episode.trace for episode in group] for group in groups]
        if self.judge:
            self.judge.grade(trace for group in traces for trace in group)
        for group in traces:
            self.reward.assign(group)
        episodes = [episode for group in groups for episode in group]
        self._log_batch(traces, sum(len(episode.prompt) + len(episode.suffix) for episode in episodes))
        batch_tokens = self._gather(sum(map(self._loss_tokens, episodes))).sum()
        size = args.per_device_train_batch_size
        return [self._plan(episodes[start : start + size], batch_tokens) for start in range(0, len(episodes), size)]

    def _plan(self, episodes: list[Episode], batch_tokens: Tensor) -> list[Pass]:
        """Passes whose weighted losses add up to trl's loss on the whole micro-batch."""
        # Without a KL term, a trace with no advantage has no gradient.
        useful = [each for each in episodes if self._loss_tokens(each) and (self.beta or each.trace.advantage)]
        packs = split_by_tokens(useful, self.args.max_tokens_per_pass)
        unit = LOSS_UNITS[self.loss_type]
        size = len if unit == "traces" else lambda part: sum(map(self._loss_tokens, part))
        shares = [size(pack) / size(episodes) if unit else 1.0 for pack in packs]
        # Every pass runs collectives, so a rank with fewer passes than the others, or none, adds weightless ones.
        missing = max(int(self._gather(len(packs)).max()), 1) - len(packs)
        shortest = min(episodes, key=lambda episode: len(episode.prompt) + len(episode.suffix))
        weighted = [*zip(packs, shares, strict=True), *[([shortest], 0.0)] * missing]
        return [self._pass(pack, share, batch_tokens) for pack, share in weighted]

    @torch.no_grad()
    def _pass(self, pack: list[Episode], share: float, batch_tokens: Tensor) -> Pass:
        args = self.args
        ids = torch.tensor([token for episode in pack for token in episode.trace.token_ids], device=args.device)
        no_prompt = ids.new_zeros(len(pack), 0)
        inputs = {
            "prompt_ids": no_prompt,
            "prompt_mask": no_prompt,
            "completion_ids": _by_trace(ids, pack),
            "completion_mask": _by_trace(torch.ones_like(ids), pack),
            "advantages": torch.tensor([episode.trace.advantage for episode in pack], device=args.device),
            "num_items_in_batch": batch_tokens,
            "images": pack,
            "share": share,
        }
        if args.gradient_accumulation_steps % (args.steps_per_generation * args.num_iterations):
            # The weights will have moved by the time some of these passes run.
            inputs["old_per_token_logps"] = self._get_per_token_logps_and_entropies(self.model, images=pack)[0]
        if self.beta:
            inputs["ref_per_token_logps"] = self._reference_logps(pack)
        return inputs

    def _reference_logps(self, pack: list[Episode]) -> Tensor:
        if self.ref_model is not None:
            return self._get_per_token_logps_and_entropies(self.ref_model, images=pack)[0]
        with use_adapter(self.policy.model, "ref" if "ref" in self.policy.model.peft_config else None):
            return self._get_per_token_logps_and_entropies(self.model, images=pack)[0]

    def _loss_tokens(self, episode: Episode) -> int:
        masked = self.args.mask_truncated_completions and episode.trace.stop_reason == "token_limit"
        return 0 if masked else len(episode.sampled)

    def _gather(self, number: int) -> Tensor:
        return self.accelerator.gather(torch.tensor([number], device=self.args.device))

    def _log_batch(self, groups: list[list[Trace]], tokens: int) -> None:
        args = self.args
        rows = gather_object([row for group in groups for row in monitor.describe(group, args.reliability_k)])
        metrics = monitor.summarise(rows)
        for name, value in metrics.items():
            self._metrics["train"][name].append(value)
        self._batches_without_judge = self._batches_without_judge + 1 if metrics.get("judge/failure_rate") == 1 else 0
        if self._batches_without_judge >= MAX_BATCHES_WITHOUT_JUDGE:  # every rank sees the same rows
            raise InputError(
                f"the judge at {args.judge_url} gave no verdict for {MAX_BATCHES_WITHOUT_JUDGE} batches. "
                "Restore it, then continue with --resume_from_checkpoint latest"
            )
        self.state.num_input_tokens_seen += int(self._gather(tokens).sum())
        self._metrics["train"]["num_tokens"] = [self.state.num_input_tokens_seen]
        step = self.state.global_step
        steps_a_batch = max(args.steps_per_generation * args.num_iterations // args.gradient_accumulation_steps, 1)
        if args.should_save and args.trace_steps and step % args.trace_steps < steps_a_batch:
            path = Path(args.output_dir, "traces", f"step-{step:06d}.jsonl")
            path.parent.mkdir(parents=True, exist_ok=True)
            if self._data_origin:  # lets the report show the images
                self._data_origin.save(path.parent)
            with path.open("w", encoding="utf-8") as file:
                write_traces(file, [trace for group in groups[: args.trace_groups] for trace in group])


def _reward(args: RTWIConfig, given: Iterable[str | Term]) -> Reward:
    terms = named_functions([*(args.reward_terms or []), *given], taken=DEFAULT_WEIGHTS)
    weights = [1.0] * len(terms) if args.reward_weights is None else args.reward_weights
    if len(weights) != len(terms):
        raise InputError(
            f"reward_weights has {len(weights)} entries for {len(terms)} reward_terms. "
            "The built-in terms have options of their own, such as mining_weight"
        )
    all_weights = {**args.term_weights, **dict(zip(terms, map(float, weights), strict=True))}
    return Reward(all_weights, args.shaping, args.reliability_k, terms, args.scale_rewards == "group")


def _by_trace(values: Tensor, episodes: list[Episode]) -> Tensor:
    """One padded row for each trace, from a value for each sampled token."""
    return pad_sequence(list(values.split([len(episode.sampled) for episode in episodes])), batch_first=True)
