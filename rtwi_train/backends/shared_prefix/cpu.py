"""All that is done differently on a CPU. Each of these saves about 5% of a step there, or more."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn.functional import conv1d, conv2d
from trl.kernels import chunked_logprob

BLOCK_TOKENS = 1024  # whose activations in the MLP fit in the CPU's cache
SCAN_TOKENS = 512  # of all runs together, in one call of the recurrent layers' kernel
GPU_SCAN_TOKENS = 2048  # of each run
LOGIT_TILE_TOKENS = 128
PAGE_TOKENS = 128  # attention here reads whole pages
MERGED_ROWS, PANEL_WIDTH = 256, 32

Forward = Callable[[Tensor], Tensor]

# SDPA's own kernel, which also returns the log-sum-exp that SDPA drops.
attention_with_lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu


def is_tuned(device: torch.device) -> bool:
    """Tests turn this off, to run on a CPU what a GPU would."""
    return device.type == "cpu"


def in_blocks(function: Callable[[Tensor, Tensor], Tensor], first: Tensor, second: Tensor) -> Tensor:
    """For a function that treats each token of its two [tokens, size] arguments by itself."""
    if not is_tuned(first.device) or len(first) <= BLOCK_TOKENS:
        return function(first, second)
    return torch.cat(list(map(function, first.split(BLOCK_TOKENS), second.split(BLOCK_TOKENS))))


def convolve(runs: Tensor, kernel: Tensor) -> Tensor:
    """Each channel of [runs, tokens, channels] by itself. A CPU is far faster if it takes the runs for flat images."""
    if not is_tuned(runs.device):
        return conv1d(runs.mT, kernel, groups=len(kernel)).mT
    return conv2d(runs[:, None].permute(0, 3, 1, 2), kernel[:, :, None], groups=len(kernel)).permute(0, 2, 3, 1)[:, 0]


def scan_tokens(batch: Tensor) -> int:
    """Of each run in [runs, tokens, channels]. In torch, the kernel's backward pass is quadratic in this."""
    return max(SCAN_TOKENS // len(batch) // 64, 1) * 64 if is_tuned(batch.device) else GPU_SCAN_TOKENS


def small_logit_tiles(device: torch.device) -> AbstractContextManager[object]:
    """Without Triton, trl's fused head makes a dozen copies of each tile of logits."""
    return patch.object(chunked_logprob, "TOKEN_CHUNK_SIZE", LOGIT_TILE_TOKENS) if is_tuned(device) else nullcontext()


def merged_linear(weight: Tensor, bias: Tensor | None, otherwise: Forward) -> Forward:
    """A linear layer for a few rows, with a copy of the weight in narrow panels that each thread reads in order."""
    width = math.gcd(len(weight), PANEL_WIDTH)
    panels = weight.unflatten(0, (-1, width)).mT.contiguous()  # [panels, inputs, width]
    product = torch.bmm if bias is None else partial(torch.baddbmm, bias.view(-1, 1, width))

    def forward(states: Tensor) -> Tensor:
        if states.dim() != 2 or len(states) > MERGED_ROWS:
            return otherwise(states)
        return product(states.expand(len(panels), -1, -1), panels).transpose(0, 1).flatten(1)

    return forward
