"""The recurrence of Qwen3.5's linear-attention layers (Gated DeltaNet), from any state.

Such a layer sums up all earlier tokens in a state of fixed size. So a prompt is read once, and each of its traces
starts from a copy of the state that the prompt leaves.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import silu
from transformers import PreTrainedConfig
from transformers.models.qwen3_5 import modeling_qwen3_5

from rtwi_train.backends.shared_prefix import cpu
from rtwi_train.backends.shared_prefix.spans import Span

CHUNK_TOKENS = 64  # the kernels pad every run to a multiple of this


class Inputs(NamedTuple):
    mixed: Tensor  # [tokens, channels]: queries, keys and values before the convolution
    decay: Tensor  # [tokens, heads]: the log of the share of the state that is kept
    beta: Tensor  # [tokens, heads]: how strongly the token is written to the state


class States(NamedTuple):
    """One layer's states, in float32."""

    windows: Tensor  # [slots, kernel size - 1, channels]: the convolution's last inputs
    matrices: Tensor  # [slots, heads, key size, value size]

    @classmethod
    def zeros(cls, config: PreTrainedConfig, slots: int, device: torch.device) -> "States":
        text = config.get_text_config()
        heads, key, value = text.linear_num_value_heads, text.linear_key_head_dim, text.linear_value_head_dim
        window = text.linear_conv_kernel_dim - 1, 2 * text.linear_num_key_heads * key + heads * value
        return cls(*(torch.zeros(slots, *shape, device=device) for shape in (window, (heads, key, value))))


# (layer, inputs, the convolution's kernel [channels, 1, kernel size]) -> output [tokens, heads, value size]
Recur = Callable[[int, Inputs, Tensor], Tensor]


def recurrent_layers(config: PreTrainedConfig) -> list[int]:
    kinds = getattr(config.get_text_config(), "layer_types", None) or ()
    return [layer for layer, kind in enumerate(kinds) if kind == "linear_attention"]


class Run(NamedTuple):
    """Consecutive tokens that start from the state in one slot, and leave theirs in another or the same."""

    tokens: np.ndarray
    source: int
    target: int
    depth: int = 0  # above that of the run whose state it starts from


class Scan:
    """Reads a packed sequence that is cut into runs. Runs of one depth and a like length form a padded batch."""

    def __init__(self, runs: Sequence[Run], device: torch.device) -> None:
        alike = defaultdict(list)
        for run in runs:
            alike[run.depth, ((len(run.tokens) - 1) // CHUNK_TOKENS).bit_length()].append(run)
        self._batches, padded = [], []
        for _, batch in sorted(alike.items()):
            table = np.array([(run.source, run.target, len(run.tokens)) for run in batch]).T
            self._batches.append(torch.from_numpy(table).to(device))
            padded.append(np.full((len(batch), table[2].max()), -1))
            for row, run in zip(padded[-1], batch, strict=True):
                row[: len(run.tokens)] = run.tokens
        self._shapes, order = [rows.shape for rows in padded], np.concatenate([rows.ravel() for rows in padded])
        self._order = torch.from_numpy(order).to(device)
        self._unsort = torch.from_numpy(order.argsort()[(order < 0).sum() :]).to(device)

    def __call__(self, states: States, inputs: Inputs, kernel: Tensor) -> Tensor:
        mixed, decay, beta = (part.index_select(0, self._order.clamp(min=0)) for part in inputs)
        is_token = self._order[:, None] >= 0  # padding neither decays the state nor writes to it
        sizes = [rows * length for rows, length in self._shapes]
        batches = zip(*(part.split(sizes) for part in (mixed, decay * is_token, beta * is_token)), strict=True)
        outputs = []
        for shape, table, parts in zip(self._shapes, self._batches, batches, strict=True):
            batch = Inputs(*(part.unflatten(0, shape) for part in parts))
            outputs.append(_read_batch(states, batch, kernel, *table).flatten(0, 1))
        return torch.cat(outputs).index_select(0, self._unsort)


def branching(config: PreTrainedConfig, spans: Sequence[Span], device: torch.device) -> Recur | None:
    """For the update: each span starts from the state that its context leaves. None if no layer is recurrent."""
    if not recurrent_layers(config):
        return None
    by_last_token: dict[int, Run] = {}
    for tokens, seen in (span for span in spans if len(span.queries)):
        parent = by_last_token[seen[-len(tokens) - 1]] if len(seen) > len(tokens) else None
        source, depth = (parent.target, parent.depth + 1) if parent else (0, 0)  # slot 0 stays empty
        by_last_token[tokens[-1]] = Run(tokens, source, len(by_last_token) + 1, depth)
    scan = Scan([*by_last_token.values()], device)
    return lambda layer, inputs, kernel: scan(States.zeros(config, len(spans) + 1, device), inputs, kernel)


def step(states: States, slots: Tensor, layer: int, inputs: Inputs, kernel: Tensor) -> Tensor:
    """One token of each row. With the states and the rows' slots bound, this is a `Recur`.

    It uses no matrix product, so that autocast leaves the state in float32 and torch.compile can fuse it.
    """
    window = torch.cat([states.windows[slots], inputs.mixed[:, None].float()], 1)
    query, key, value = _heads(silu((window * kernel[:, 0].T).sum(1)), states)
    repeats = value.size(1) // key.size(1)
    query, key = (modeling_qwen3_5.l2norm(part).repeat_interleave(repeats, 1)[..., None] for part in (query, key))
    matrix = states.matrices[slots] * inputs.decay.exp()[..., None, None]
    correction = (value - (matrix * key).sum(2)) * inputs.beta[..., None]
    matrix = torch.addcmul(matrix, key, correction[:, :, None])
    states.windows[slots], states.matrices[slots] = window[:, 1:], matrix
    return ((matrix * query).sum(2) * matrix.size(2) ** -0.5).to(inputs.mixed.dtype)


def _read_batch(
    states: States, batch: Inputs, kernel: Tensor, sources: Tensor, targets: Tensor, lengths: Tensor
) -> Tensor:
    """The batch's tensors are [runs, tokens, ...]."""
    history = torch.cat([states.windows[sources].to(batch.mixed.dtype), batch.mixed], 1)
    convolved = silu(cpu.convolve(history, kernel.to(history.dtype)))
    matrices, outputs = states.matrices[sources], []
    parts = *_heads(convolved, states), batch.decay, batch.beta
    for block in zip(*(part.split(cpu.scan_tokens(history), 1) for part in parts), strict=True):
        # transformers hands this call to flash-linear-attention, where that is installed and runs.
        output, matrices = modeling_qwen3_5.torch_chunk_gated_delta_rule(
            *block, initial_state=matrices, output_final_state=True, use_qk_l2norm_in_kernel=True
        )
        outputs.append(output)
    last = lengths[:, None] + torch.arange(states.windows.size(1), device=lengths.device)
    states.windows[targets] = history.take_along_dim(last[..., None], 1).float()
    states.matrices[targets] = matrices
    return torch.cat(outputs, 1)


def _heads(convolved: Tensor, states: States) -> list[Tensor]:
    """From [..., channels] to queries, keys and values, each [..., its heads, its size]."""
    heads, key_size, value_size = states.matrices.shape[1:]
    keys = (convolved.size(-1) - heads * value_size) // 2
    parts = convolved.split([keys, keys, heads * value_size], -1)
    return [part.unflatten(-1, (-1, size)) for part, size in zip(parts, (key_size, key_size, value_size), strict=True)]
