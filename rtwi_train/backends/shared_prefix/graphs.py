"""Replaying a function as a CUDA graph, which spares the host a launch for each of its kernels."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


class Graphed:
    """For arguments of the shapes of `example`. Whatever else the function reads must stay where it is in memory.

    torch.compile's own graphs would be recorded again and again: the cache and the weights move between batches.
    """

    def __init__(self, function: Callable[..., Sequence[Tensor]], example: Sequence[Tensor]) -> None:
        self._inputs, self._graph = [tensor.clone() for tensor in example], torch.cuda.CUDAGraph()
        dtype, enabled = torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled("cuda")
        with torch.autocast("cuda", dtype, enabled, cache_enabled=False):  # the graph would outlive cached weights
            function(*self._inputs)  # compiling and tuning cannot be recorded
            with torch.cuda.graph(self._graph, capture_error_mode="thread_local"):  # NCCL's threads use CUDA too
                self._outputs = function(*self._inputs)

    def __call__(self, *arguments: Tensor) -> list[Tensor]:
        for recorded, argument in zip(self._inputs, arguments, strict=True):
            recorded.copy_(argument)
        self._graph.replay()
        return [output.clone() for output in self._outputs]
