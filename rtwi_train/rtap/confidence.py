"""The confidence generator: the policy's base weights, with a LoRA adapter of its own and a scalar head."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from peft import PeftModel
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from rtwi_train.backends import ranks
from rtwi_train.backends.base import Backend, Continuation
from rtwi_train.core.errors import InputError
from rtwi_train.grading import is_accepted
from rtwi_train.models.segment import Segment
from rtwi_train.models.tokens import Tokens
from rtwi_train.rollout.episode import Episode
from rtwi_train.rtap.config import RTAPConfig
from rtwi_train.rtap.cycles import Accepts, cycles_of

FOLDER, WEIGHTS, OPTIMIZER = "confidence", "weights.safetensors", "optimizer.pt"


@dataclass(eq=False)
class Example(Continuation):
    """A question, and one cycle as if it were the first."""

    right: bool


def examples_of(episode: Episode, tokens: Tokens, accepts: Accepts = is_accepted) -> list[Example]:
    ids, trace, examples = episode.suffix.ids, episode.trace, []
    for cycle in cycles_of(trace):
        places = episode.sampled[cycle.tokens]
        pictures = [picture for at, picture in episode.pictures_at if places[0] <= at <= places[-1]]
        written = ids[places[0] : places[-1] + 1] + tokens.text(cycle.ending, ())
        examples.append(Example(episode.prompt, Segment(written, pictures), accepts(cycle.answer, trace.asked)))
    if examples and trace.verdict == "right":  # the judge sees only the answer that counts
        examples[-1].right = True
    return examples


class ConfidenceGenerator(nn.Module):
    """Its parameters live outside the policy, so that DDP, ZeRO and the saved adapter know nothing of them."""

    def __init__(self, backend: Backend, args: RTAPConfig) -> None:
        super().__init__()
        self._backend, self._tokens_a_pass = backend, args.max_tokens_per_pass
        decoder, rank = backend.bare.get_decoder(), args.confidence_lora_r
        self._layers = [
            layer for name, layer in decoder.named_modules() if isinstance(layer, nn.Linear) and "lora_" not in name
        ]
        self.adapters = nn.ModuleList(
            nn.Sequential(
                nn.Linear(layer.in_features, rank, bias=False), nn.Linear(rank, layer.out_features, bias=False)
            )
            for layer in self._layers
        )
        self.head = nn.Linear(decoder.config.hidden_size, 1)
        generator = torch.Generator().manual_seed(args.seed)  # alike on all ranks
        for name, parameter in self.named_parameters():
            bound = parameter.size(-1) ** -0.5 * name.endswith(".0.weight")  # only the A matrices start above zero
            nn.init.uniform_(parameter, -bound, bound, generator)
        self.to(args.device)
        self.optimizer = torch.optim.AdamW(self.parameters(), args.confidence_learning_rate, weight_decay=0)

    @torch.no_grad()
    def rate(self, examples: Sequence[Example]) -> list[float]:
        with self._attached():
            parts = self._backend.split(examples, self._tokens_a_pass)
            return [value for part in parts for value in self._logits(part).sigmoid().tolist()]

    def learn(self, examples: Sequence[Example]) -> float:
        """One update from every rank's examples. Right and wrong ones weigh half each. Returns the loss."""
        labels = [label for of_rank in ranks.gather([row.right for row in examples]) for label in of_rank]
        weights = {label: 0.5 / max(labels.count(label), 1) for label in (False, True)}
        parameters = list(self.parameters())
        sizes = [parameter.numel() for parameter in parameters]
        total = torch.zeros(sum(sizes) + 1, device=self.head.weight.device)  # all gradients, then the loss
        with ranks.together(), self._attached():
            for part in self._backend.split(examples, self._tokens_a_pass):
                targets, shares = total.new_tensor([[row.right, weights[row.right]] for row in part]).T
                loss = binary_cross_entropy_with_logits(self._logits(part), targets, shares, reduction="sum")
                total += torch.cat([*map(torch.flatten, torch.autograd.grad(loss, parameters)), loss.detach()[None]])
        if ranks.count() > 1:
            dist.all_reduce(total)
        if not total.isfinite().all():
            raise InputError("the confidence generator's gradient is not finite; lower confidence_learning_rate")
        for parameter, gradient in zip(parameters, total[:-1].split(sizes), strict=True):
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
        return self.head(self._backend.last_hidden_states(examples).float())[:, 0]

    @contextmanager
    def _attached(self) -> Iterator[None]:
        with ExitStack() as stack:
            if isinstance(self._backend.model, PeftModel):
                stack.enter_context(self._backend.model.disable_adapter())
            for layer, adapter in zip(self._layers, self.adapters, strict=True):
                stack.callback(layer.register_forward_hook(partial(_add_adapter, adapter)).remove)
            yield


def _add_adapter(adapter: nn.Module, layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    return output + adapter(inputs[0].float()).to(output.dtype)
