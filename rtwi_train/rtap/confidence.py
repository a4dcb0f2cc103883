"""The confidence generator: the policy's base weights, with a LoRA adapter of its own and a scalar head."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from peft import PeftModel
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from rtwi_train.backends import ranks
from rtwi_train.backends.shared_prefix.packing import pack, split_by_tokens
from rtwi_train.core.errors import InputError
from rtwi_train.models.policy import Policy
from rtwi_train.models.segment import Segment
from rtwi_train.models.tokens import Tokens
from rtwi_train.rollout.cycles import cycles_of
from rtwi_train.rollout.episode import Episode

FOLDER, WEIGHTS, OPTIMIZER = "confidence", "weights.safetensors", "optimizer.pt"


class Example(NamedTuple):
    """A question, and one cycle as if it were the first."""

    prompt: Segment
    suffix: Segment
    right: bool


def examples_of(episode: Episode, tokens: Tokens) -> list[Example]:
    ids, trace, examples = episode.suffix.ids, episode.trace, []
    for cycle in cycles_of(trace):
        places = episode.sampled[cycle.tokens]
        own = [picture for at, picture in episode.pictures_at if places[0] <= at <= places[-1]]
        written = ids[places[0] : places[-1] + 1] + tokens.text(cycle.ending, ())
        examples.append(Example(episode.prompt, Segment(written, own), cycle.right))
    if examples and trace.verdict == "right":  # the judge sees only the answer that counts
        examples[-1] = examples[-1]._replace(right=True)
    return examples


class ConfidenceGenerator(nn.Module):
    """Its parameters live outside the policy, so that DDP, ZeRO and the saved adapter know nothing of them."""

    def __init__(self, policy: Policy, args: Any) -> None:
        super().__init__()
        self._policy, self._tokens_a_pass = policy, args.max_tokens_per_pass
        decoder, rank = policy.decoder, args.confidence_lora_r
        self._layers = [
            each for name, each in decoder.named_modules() if isinstance(each, nn.Linear) and "lora_" not in name
        ]
        self.adapters = nn.ModuleList(
            nn.Sequential(nn.Linear(each.in_features, rank, bias=False), nn.Linear(rank, each.out_features, bias=False))
            for each in self._layers
        )
        self.head = nn.Linear(decoder.config.hidden_size, 1)
        generator = torch.Generator().manual_seed(args.seed)  # alike on all ranks
        for name, parameter in self.named_parameters():
            bound = parameter.size(-1) ** -0.5 * name.endswith(".0.weight")
            nn.init.uniform_(parameter, -bound, bound, generator)
        self.to(args.device)
        self.optimizer = torch.optim.AdamW(self.parameters(), args.confidence_learning_rate, weight_decay=0)

    @torch.no_grad()
    def rate(self, examples: Sequence[Example]) -> list[float]:
        with self._attached():
            parts = split_by_tokens(examples, self._tokens_a_pass)
            return [value for part in parts for value in self._logits(part).sigmoid().tolist()]

    def learn(self, examples: Sequence[Example]) -> float:
        """One update from every rank's examples. Right and wrong ones weigh half each. Returns the loss."""
        labels = [label for own in ranks.gather([each.right for each in examples]) for label in own]
        weights = {label: 0.5 / max(labels.count(label), 1) for label in (False, True)}
        parameters = list(self.parameters())
        total = torch.zeros(sum(each.numel() for each in parameters) + 1, device=self.head.weight.device)
        with ranks.together(), self._attached():
            for part in split_by_tokens(examples, self._tokens_a_pass):
                targets, shares = total.new_tensor([[each.right, weights[each.right]] for each in part]).T
                loss = binary_cross_entropy_with_logits(self._logits(part), targets, shares, reduction="sum")
                total += torch.cat([each.flatten() for each in (*torch.autograd.grad(loss, parameters), loss.detach())])
        if ranks.count() > 1:
            dist.all_reduce(total)
        if not total.isfinite().all():
            raise InputError("the confidence generator's gradient is not finite; lower confidence_learning_rate")
        for parameter, gradient in zip(
            parameters, total[:-1].split([each.numel() for each in parameters]), strict=True
        ):
            parameter.grad = gradient.view_as(parameter)
        nn.utils.clip_grad_norm_(parameters, 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return total[-1].item()

    def save(self, run: Path) -> None:
        (run / FOLDER).mkdir(exist_ok=True)
        save_file(self.state_dict(), run / FOLDER / WEIGHTS)
        torch.save(self.optimizer.state_dict(), run / FOLDER / OPTIMIZER)

    def load(self, run: Path) -> None:
        try:
            self.load_state_dict(load_file(run / FOLDER / WEIGHTS))
            state = torch.load(run / FOLDER / OPTIMIZER, "cpu", weights_only=True)
        except (OSError, RuntimeError) as error:
            raise InputError(f"{run} has no confidence generator of this rank: {str(error)[:200]}") from None
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": state["state"]})

    def _logits(self, examples: Sequence[Example]) -> Tensor:
        """From the hidden state of each cycle's last token."""
        packed, positions, spans, places = pack(self._policy, examples)
        with self._policy.autocast():
            backbone = self._policy.bare.model
            output = self._policy.forward(backbone, packed, positions, spans, [own[-1] for own in places])
        return self.head(output.last_hidden_state[0].float())[:, 0]

    @contextmanager
    def _attached(self) -> Iterator[None]:
        with ExitStack() as stack:
            if isinstance(self._policy.model, PeftModel):
                stack.enter_context(self._policy.model.disable_adapter())
            for layer, adapter in zip(self._layers, self.adapters, strict=True):
                stack.callback(layer.register_forward_hook(partial(_add_adapter, adapter)).remove)
            yield


def _add_adapter(adapter: nn.Module, layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    return output + adapter(inputs[0].float()).to(output.dtype)
