"""Agreement between the processes of one run. With one process, everything here is free."""

import atexit
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache
from typing import TypeVar, cast

import torch
import torch.distributed as dist

from rtwi_train.core.errors import InputError, Terminated

Value = TypeVar("Value")

PATIENCE = timedelta(days=7)  # one rank's share of an evaluation may take hours longer than another's
BRIEFLY = timedelta(seconds=20)
MESSAGE_BYTES = 2000
_TERMINATED = "SIGTERM"


def join() -> None:
    """For commands that have no trainer to connect the processes of `accelerate launch`."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
        dist.init_process_group("gloo", timeout=PATIENCE)
        if torch.cuda.is_available():
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def gather(value: Value) -> list[Value]:
    """Every rank's value, on every rank."""
    values = [value] * count()
    if count() > 1:
        dist.all_gather_object(values, value, group=_group())
    return values


def all_to_all(parcels: list[bytes]) -> list[bytes]:
    """Sends each rank its parcel, and returns those that the ranks sent here. Not all parcels may be empty."""
    if count() == 1:
        return parcels
    sizes = gather([len(parcel) for parcel in parcels])
    incoming = [of_rank[rank()] for of_rank in sizes]
    sent = torch.frombuffer(bytearray().join(parcels), dtype=torch.uint8)
    received = sent.new_empty(sum(incoming))
    dist.all_to_all_single(received, sent, incoming, sizes[rank()], group=_group())
    return [part.numpy().tobytes() for part in received.split(incoming)]


@contextmanager
def together(wait_after_failure: timedelta = PATIENCE) -> Iterator[None]:
    """If the block fails on any rank, it fails on all. It is also a barrier.

    A rank that fails should wait only `BRIEFLY` if the others may be stuck in a collective, or hours from done.
    The launcher then ends them.
    """
    if count() == 1:
        yield
        return
    _group()  # all ranks make it together
    try:
        yield
    except (Exception, Terminated) as error:
        message = _TERMINATED if isinstance(error, Terminated) else str(error) or type(error).__name__
        with suppress(RuntimeError):
            _exchange(message, wait_after_failure)
        raise
    for other, message in enumerate(_exchange("", PATIENCE)):
        if message:
            raise Terminated if message == _TERMINATED else InputError(f"rank {other} failed: {message}")


def _exchange(message: str, wait: timedelta) -> list[str]:
    padded = message.encode(errors="replace")[:MESSAGE_BYTES].ljust(MESSAGE_BYTES)
    sent = torch.frombuffer(bytearray(padded), dtype=torch.uint8)
    every = [torch.empty_like(sent) for _ in range(count())]
    work = dist.all_gather(every, sent, group=_group(), async_op=True)
    try:
        work.wait(wait)
    finally:
        if not work.is_completed():
            atexit.unregister(_leave)  # it would wait for the other ranks
    return [text.numpy().tobytes().decode(errors="replace").strip() for text in every]


@cache
def _group() -> dist.ProcessGroup:
    """On the CPU, so that waiting neither occupies a GPU nor runs into NCCL's time limit."""
    group = dist.new_group(backend="gloo", timeout=PATIENCE)
    atexit.register(_leave)
    return cast(dist.ProcessGroup, group)


def _leave() -> None:
    """Ends the group's threads. One that frees a collective's tensors while Python shuts down aborts the process."""
    if dist.is_initialized():
        dist.destroy_process_group(_group())
    _group.cache_clear()
