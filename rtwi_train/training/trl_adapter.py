"""All that adapts trl's `GRPOTrainer`. We keep its training loop and its losses, and replace what feeds them.

tests/training/test_contracts.py pins down the private parts that this relies on.
"""

import math
import time
from collections import ChainMap, defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from itertools import islice
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import Trainer, TrainerCallback
from trl import GRPOTrainer
from trl.distributed import DistributedBackend
from trl.models import unwrap_model_for_generation
from trl.trainer.utils import use_adapter

from rtwi_train.backends import ranks
from rtwi_train.backends.base import Backend
from rtwi_train.core.question import Question
from rtwi_train.core.trace import Trace
from rtwi_train.models.device import no_hub_kernels
from rtwi_train.models.parts import is_sharded
from rtwi_train.rollout.environment import Environment
from rtwi_train.rollout.episode import Episode
from rtwi_train.training.config import RTWIConfig
from rtwi_train.training.monitor import describe_pass
from rtwi_train.training.passes import Pass, kl_turns
from rtwi_train.training.preparing import Optimizers
from rtwi_train.training.reward_funcs import Extras
from rtwi_train.training.run import Run

LossInputs = dict[str, Any]  # what trl's loss reads, for one pass. Its tensors are [traces] or [traces, tokens]


class TrlAdapter(Run, GRPOTrainer):
    """trl's loop calls `step` for each micro-batch. `schedule` and `update` take passes to trl's loss."""

    args: RTWIConfig
    is_on_policy = True  # whether the batch was sampled with the weights at which its update starts

    def __init__(
        self,
        backend: Backend,
        environment: Environment,
        args: RTWIConfig,
        questions: Sequence[Question],
        callbacks: list[TrainerCallback] | None,
        optimizers: Optimizers,
    ) -> None:
        self.backend, self.environment, self._questions, self._seconds = backend, environment, questions, 0.0
        trained = {parameter: parameter.data for parameter in backend.model.parameters() if parameter.requires_grad}
        rows = Dataset.from_dict({"index": range(len(questions))})  # trl shuffles and repeats these for us
        use_vllm, args.use_vllm = args.use_vllm, False  # or trl would start a client of its own
        with no_hub_kernels():  # trl loads the reference model here
            super().__init__(
                model=backend.model,
                reward_funcs=[_never_called] * len(args.reward_weights or [1]),
                args=args,
                train_dataset=rows,
                eval_dataset=rows,
                processing_class=backend.family.processor,
                callbacks=callbacks,
                optimizers=optimizers,
            )
        self.use_vllm = args.use_vllm = use_vllm  # from here on, it only turns on the loss's importance correction
        self.max_completion_length = environment.settings.max_completion_length
        self.aux_loss_enabled = False  # `Setup` has refused any request for a router's balancing loss
        backend.autocast = self.accelerator.autocast
        if self.ref_model is not None:
            backend.prepare(self.accelerator.unwrap_model(self.ref_model))
        for parameter, data in trained.items():
            if parameter.dtype != data.dtype:  # trl puts QLoRA's adapter in 16 bits, where small updates vanish
                parameter.data = data.to(parameter.device)

    def step(self, questions: list[Question]) -> Tensor:
        raise NotImplementedError

    @property
    def can_resume_here(self) -> bool:
        """A batch is not saved, so not while later steps would reuse it."""
        return self.state.global_step % self.args.steps_a_batch == 0

    def questions_at(self, step: int) -> list[Question]:
        """What the data loader will give this rank after `step` updates, where each update takes one batch."""
        args, sampler = self.args, self._get_train_sampler()
        rows_a_step = args.generation_batch_size * args.gradient_accumulation_steps  # it repeats for each micro-batch
        epoch, start = divmod(step * rows_a_step, len(sampler))
        sampler.set_epoch(epoch)
        size = args.generation_batch_size // args.world_size
        rows = islice(sampler, start + args.process_index * size, None, args.num_generations)
        return [self._questions[row] for row in islice(rows, size // args.num_generations)]

    def schedule(self, micro_batches: list[list[Pass]]) -> deque[list[LossInputs]]:
        """A batch's micro-batches, in the order in which the next steps take them."""
        args, prepared = self.args, [[self._loss_inputs(one) for one in passes] for passes in micro_batches]
        order = prepared * args.num_iterations
        # A run that ended in the middle of a batch goes on from there.
        return deque(order[self.state.global_step * args.gradient_accumulation_steps % len(order) :])

    def update(self, passes: list[LossInputs]) -> Tensor:
        """Forward and backward for each pass of a micro-batch. Returns its loss."""
        model, ends_step = self.model_wrapped, self.accelerator.sync_gradients
        loss = torch.zeros((), device=self.args.device)
        for inputs in passes:
            self.stop_if_asked()
            # Only the last pass may synchronise: DeepSpeed steps the optimizer whenever one does.
            last = inputs is passes[-1]
            self.accelerator.sync_gradients = ends_step and last
            with nullcontext() if last or self.is_deepspeed_enabled else self.accelerator.no_sync(model):
                loss += super().training_step(model, inputs)
        return loss

    def record(self, metrics: Mapping[str, float]) -> None:
        """The next log entry has each one's mean since the last, and the running total of `num_tokens`."""
        for name, value in metrics.items():
            if not math.isnan(value):  # trl would log None, which TensorBoard warns about
                self._metrics["train"][name].append(value)
        if "num_tokens" in metrics:
            self.state.num_input_tokens_seen += int(metrics["num_tokens"])
            self._metrics["train"]["num_tokens"] = [self.state.num_input_tokens_seen]

    def record_completions(self, traces: list[Trace], extras: Extras) -> None:
        """All ranks' traces of a batch, for the table that trl prints and saves with `log_completions`."""
        rows = [
            (
                trace.asked.text,
                "\n".join(turn.text for turn in trace.turns),
                trace.scoring,
                extras[trace.qid, trace.idx],
            )
            for trace in traces
        ]
        if not (rows := [row for of_rank in ranks.gather(rows) for row in of_rank]):
            return
        prompts, texts, scorings, more = zip(*rows, strict=True)
        rewards = [scoring.rewards or {} for scoring in scorings]
        if any(scoring.zoom_advantage is not None for scoring in scorings):
            more = tuple({**row, "zoom_advantage": one.zoom_advantage} for row, one in zip(more, scorings, strict=True))
        self._logs |= {
            "prompt": list(prompts),
            "completion": list(texts),
            "advantages": [scoring.advantage for scoring in scorings],
            "rewards": {name: [row.get(name, math.nan) for row in rewards] for name in ChainMap(*rewards)},
            "extra": {name: [row.get(name) for row in more] for name in ChainMap(*more)},
        }

    def log_now(self, metrics: Mapping[str, float]) -> None:
        """An entry of its own, without the training metrics that trl would add."""
        Trainer.log(self, dict(metrics))

    def report_evaluation(self, metrics: dict[str, float]) -> dict[str, float]:
        self.log_now(metrics)
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def gathered(self, parameters: list[nn.Parameter]) -> AbstractContextManager[object]:
        """Inside, these parameters are whole under ZeRO-3 too."""
        return DistributedBackend(self.accelerator).gather_params(parameters)

    @contextmanager
    def whole_model(self) -> Iterator[None]:
        """All ranks enter this together. Inside, the model is in eval mode, and running it needs no other rank."""
        stack = ExitStack()
        if is_sharded(self.model):
            # Hidden from trl, which would turn checkpointing off, and on again without its options.
            checkpointed = [module for module in self.model.modules() if vars(module).get("gradient_checkpointing")]
            for module in checkpointed:
                module.gradient_checkpointing = False
            stack.enter_context(unwrap_model_for_generation(self.model_wrapped, self.accelerator))
            for module in checkpointed:
                module.gradient_checkpointing = True
        self.model.eval()
        try:
            yield
        finally:
            self.model.train()
            stack.close()  # not as a `with`: trl puts ZeRO-3's hooks back only if it sees no exception

    # trl and transformers call the methods below.

    def training_step(self, model: nn.Module, inputs: list[dict[str, int]], num_items_in_batch: object) -> Tensor:
        started = time.perf_counter()
        loss = self.step([self._questions[row["index"]] for row in inputs[:: self.args.num_generations]])
        self._seconds += time.perf_counter() - started
        if self.accelerator.sync_gradients:
            self.record({"step_time": self._seconds})
            self._seconds = 0.0
        return loss

    def compute_loss(self, model: nn.Module, inputs: LossInputs, **kwargs: object) -> Tensor:
        self._inputs = inputs
        with self._without_collectives() as logged:
            loss = inputs["share"] * super().compute_loss(model, inputs, **kwargs)
        self.check_finite(loss)
        logps = inputs.get("old_per_token_logps", self._latest_logps)
        gaps = (logps - inputs["sampling_per_token_logps"])[inputs["completion_mask"].bool()]
        self.record(describe_pass({name: values[0] for name, values in logged.items()}, gaps, self.is_on_policy))
        return loss

    def _prepare_inputs(self, inputs: LossInputs) -> LossInputs:
        return inputs

    def _get_per_token_logps_and_entropies(
        self, model: nn.Module, *args: object, images: list[Episode], **kwargs: object
    ) -> tuple[Tensor, Tensor, None]:
        """trl's loss hands `images` to this method unread, so it carries the episodes."""
        logps, entropies = self.backend.score(images, model)
        assert entropies is not None
        self._latest_logps, inputs = _by_trace(logps.detach(), images), self._inputs
        if self.beta:  # a token that is its own reference has no KL and no gradient from it
            inputs["ref_per_token_logps"] = inputs["reference"].where(inputs["kl_mask"], self._latest_logps)
        return _by_trace(logps, images), _by_trace(entropies, images), None

    @torch.no_grad()
    def _loss_inputs(self, one: Pass) -> LossInputs:
        episodes, device = one.episodes, self.args.device
        ids = torch.tensor([token for episode in episodes for token in episode.trace.token_ids], device=device)
        drawn = [value for row in episodes for value in row.sampler_logprobs or [math.nan] * len(row.sampled)]
        no_prompt = ids.new_zeros(len(episodes), 0)
        inputs = {
            "prompt_ids": no_prompt,
            "prompt_mask": no_prompt,
            "completion_ids": _by_trace(ids, episodes),
            "completion_mask": _by_trace(torch.full_like(ids, one.share > 0), episodes),
            "advantages": _by_turn([episode.trace.turn_advantages for episode in episodes], episodes).to(device),
            "num_items_in_batch": torch.tensor(one.batch_tokens, device=device),
            "sampling_per_token_logps": _by_trace(torch.tensor(drawn, device=device), episodes),
            "images": episodes,
            "share": one.share,
        }
        if self.args.steps_a_batch > 1:  # the weights will have moved by the time some of these passes run
            inputs["old_per_token_logps"] = self._logps(self.model, episodes)
        if self.beta:
            inputs["kl_mask"] = _by_turn([kl_turns(row.trace, self.args) for row in episodes], episodes).to(device)
        if self.beta and self.ref_model is not None:
            inputs["reference"] = self._logps(self.ref_model, episodes)
        elif self.beta:
            with use_adapter(self.backend.model, "ref" if "ref" in self.backend.model.peft_config else None):
                inputs["reference"] = self._logps(self.model, episodes)
        return inputs

    def _logps(self, model: nn.Module, episodes: list[Episode]) -> Tensor:
        with self.backend.scoring(model):  # as in the update, so that equal weights round alike
            return _by_trace(self.backend.score(episodes, model).logps, episodes)

    @contextmanager
    def _without_collectives(self) -> Iterator[dict[str, list[float]]]:
        """For its metrics, trl's loss gathers a value a row from each rank, and ranks differ in their rows.

        Inside, it gathers from this rank alone, and logs to the dictionary that this gives.
        """
        accelerator, metrics = self.accelerator, self._metrics["train"]
        accelerator.gather = accelerator.reduce = lambda values, **_: values
        self._metrics["train"] = defaultdict(list)
        try:
            yield self._metrics["train"]
        finally:
            del accelerator.gather, accelerator.reduce
            self._metrics["train"] = metrics


def _by_trace(values: Tensor, episodes: list[Episode]) -> Tensor:
    """From [sampled tokens] to [traces, tokens], padded with zeros."""
    return pad_sequence(list(values.split([len(episode.sampled) for episode in episodes])), batch_first=True)


def _by_turn(values: Sequence[Sequence[float]], episodes: list[Episode]) -> Tensor:
    """From a value for each turn of each trace to [traces, tokens], padded with zeros."""
    lengths = [last - first + 1 for episode in episodes for first, last in episode.trace.turn_boundaries]
    of_turns = torch.tensor([value for of_trace in values for value in of_trace])
    return _by_trace(of_turns.repeat_interleave(torch.tensor(lengths)), episodes)


def _never_called(**_: object) -> list[float]:
    """trl insists on a reward function for each of `reward_weights`."""
    raise NotImplementedError
