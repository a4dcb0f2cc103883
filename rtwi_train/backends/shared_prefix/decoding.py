"""Decoding steps. A burst of them runs on the device, and the host looks in only at its end."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rtwi_train.backends.local import TokenChooser
from rtwi_train.backends.shared_prefix import recurrence
from rtwi_train.backends.shared_prefix.attention import Attend, Layout, rotary_tables
from rtwi_train.backends.shared_prefix.cache import NO_SLOT, PagedCache
from rtwi_train.backends.shared_prefix.graphs import Graphed
from rtwi_train.backends.shared_prefix.paged_attention import FlashAttention, PageByPage, PagedAttention, Rows
from rtwi_train.core.errors import InputError
from rtwi_train.models.segment import Segment

if TYPE_CHECKING:
    from rtwi_train.backends.shared_prefix.backend import SharedPrefixBackend

BURST = 16  # steps
CHECKED_STEPS = 2  # the second shows that a graph takes in new inputs
MIN_ROWS = 8  # with fixed shapes, rows are padded to this or a higher power of two
TOLERANCES = {2: 0.1, 4: 1e-3}  # of the measures' mean error, by the bytes of the cache's dtype

Step = Callable[..., Sequence[Tensor]]


class Mode(NamedTuple):
    attention: type[PagedAttention]
    compiled: bool

    def __str__(self) -> str:
        return f"{'compiled' if self.compiled else 'eager'} decoding with {self.attention.__name__}"


REFERENCE = Mode(PageByPage, compiled=False)


class Burst(NamedTuple):
    rows: Rows
    last_tokens: np.ndarray  # [rows], which the model has yet to read
    points: np.ndarray  # [steps, rows], as is the next
    scripted: np.ndarray


class Decoder:
    """Takes the fastest mode that works. Before it trusts one with a new shape, it checks it against `REFERENCE`."""

    def __init__(self, backend: "SharedPrefixBackend", cache: PagedCache, chooser: TokenChooser) -> None:
        self._backend, self._cache, self._chooser, self._decoder = backend, cache, chooser, backend.bare.get_decoder()
        self._position_axes = backend.family.positions(Segment(), 0)[0].shape[:-1]
        self._stop_ids = torch.tensor(sorted(backend.family.stop_ids), dtype=torch.long, device=cache.device)
        attention = FlashAttention if FlashAttention.fits(cache) else PageByPage
        compiled = attention is FlashAttention if backend.compile_decoding is None else backend.compile_decoding
        self._modes = [Mode(attention, compiled), Mode(attention, False), REFERENCE]
        self._steps: dict[object, Step] = {}  # those that have passed the check, by mode and shapes

    def run(self, burst: Burst) -> tuple[Tensor, Tensor]:
        """Tokens [steps, rows] and their measures [steps, rows, 5]. There may be more rows than were given."""
        mode = next(mode for mode in self._modes if mode not in self._backend.failed_modes)
        inputs = self._inputs(burst, mode)
        key = mode, *(tensor.shape[-1] for tensor in inputs if mode.attention is FlashAttention)
        if key not in self._steps:
            try:
                self._steps[key] = self._checked_step(burst, mode, inputs)
            except Exception as error:  # compilers and kernels have no common base class for their errors
                self._give_up(mode, error)
                return self.run(burst)
        return self._repeat(self._steps[key], inputs, len(burst.points))

    def close(self) -> None:
        """The steps refer back to this object, which would keep the cache alive until Python collects garbage."""
        self._steps.clear()

    def _step(self, mode: Mode, tokens: Tensor, plan: Tensor, points: Tensor, *tables: Tensor) -> tuple[Tensor, Tensor]:
        """Read one token of each row, and choose the next. Nothing here waits for the host."""
        decoder, cache, (positions, lengths, slots, scripted, state_slots) = self._decoder, self._cache, plan
        attention = mode.attention(cache, tables, lengths)
        states = decoder.embed_tokens(tokens[None])  # [1, rows, hidden size]
        rotation = decoder.rotary_emb(states, positions.expand(*self._position_axes, 1, -1))
        signed, prepared = rotary_tables(*rotation), _compiled if mode.compiled else lambda function: function
        for index, layer in enumerate(decoder.layers):
            # Given the module, torch would compile anew for each `PackedLayer` that stands in for its forward.
            forward = layer.forward if mode.compiled else layer
            if index in cache.states:
                recur = partial(recurrence.step, cache.states[index], state_slots)
                states = prepared(_run_recurrent_layer)(forward, states, recur)
            else:
                attend = partial(attention, *cache.pools[index], slots)
                states = prepared(_run_layer)(forward, states, rotation, signed, attend)
        return self._chooser.choose(self._backend.bare.lm_head(decoder.norm(states[0])), points, scripted)

    def _repeat(self, step: Step, inputs: list[Tensor], count: int) -> tuple[Tensor, Tensor]:
        (tokens, plans, points, *tables), results = inputs, []
        stopped = torch.zeros_like(tokens, dtype=torch.bool)
        for plan, point in zip(plans[:count], points, strict=False):
            if self._cache.states:  # the next turn needs the states as they were at the stop token
                plan = plan.clone()
                plan[-1].masked_fill_(stopped, NO_SLOT)
            tokens, measures = step(tokens, plan, point, *tables)
            results.append((tokens, measures))
            if tokens.is_cpu or self._cache.states:
                stopped |= torch.isin(tokens, self._stop_ids)
            if tokens.is_cpu and stopped.all():  # on a CPU, looking costs no wait
                break
        all_tokens, all_measures = zip(*results, strict=True)
        return torch.stack(all_tokens), torch.stack(all_measures)

    def _inputs(self, burst: Burst, mode: Mode) -> list[Tensor]:
        """All that the steps need, in two transfers. Padding repeats the last row."""
        count, steps = len(burst.rows), np.arange(len(burst.points))[:, None]
        padded = max(MIN_ROWS, 1 << (count - 1).bit_length()) if mode.attention is FlashAttention else count
        order = np.arange(padded).clip(max=count - 1)
        rows = [burst.rows[row] for row in order]
        positions, lengths = np.array([(own.next_position, own.length + 1) for _, own in rows]).T
        slots = np.stack([self._cache.slots(own, own.length, own.length + len(steps)) for _, own in rows], 1)
        state_slots = np.broadcast_to([own.state_slot for _, own in rows], slots.shape)
        columns = positions + steps, lengths + steps, slots, burst.scripted[:, order], state_slots
        plans = np.stack(columns, 1)  # [steps, 5, rows]
        arrays = [burst.last_tokens[order], plans, *mode.attention.tables(self._cache, rows)]
        flat = torch.from_numpy(np.concatenate([array.ravel() for array in arrays])).to(self._cache.device)
        parts = flat.split([array.size for array in arrays])
        tokens, on_device, *tables = (part.view(array.shape) for part, array in zip(parts, arrays, strict=True))
        return [tokens, on_device, torch.from_numpy(burst.points[:, order]).to(self._cache.device), *tables]

    def _checked_step(self, burst: Burst, mode: Mode, inputs: list[Tensor]) -> Step:
        """Running a step again writes the same keys and values to the same places, so only states must be put back."""
        step: Step = partial(self._step, mode)
        if mode == REFERENCE:
            return step
        if mode.compiled and mode.attention is FlashAttention:
            with self._keeping_states(burst):
                step = Graphed(step, [inputs[0], inputs[1][0], inputs[2][0], *inputs[3:]])
        with self._keeping_states(burst):
            tokens, measures = (result[:, : len(burst.rows)] for result in self._repeat(step, inputs, CHECKED_STEPS))
        same_tokens = burst._replace(points=burst.points[: len(tokens)], scripted=tokens.cpu().numpy())
        with self._keeping_states(burst):
            reference = partial(self._step, REFERENCE)
            _, expected = self._repeat(reference, self._inputs(same_tokens, REFERENCE), len(tokens))
        error = (measures - expected).abs().mean().item()
        if expected.isfinite().all() and not error <= TOLERANCES[self._cache.keys[0].dtype.itemsize]:
            raise ValueError(f"its log-probabilities are off by {error:.2g}")
        return step

    @contextmanager
    def _keeping_states(self, burst: Burst) -> Iterator[None]:
        slots = torch.tensor([NO_SLOT, *{own.state_slot for _, own in burst.rows}], device=self._cache.device)
        kept = [(pool, pool[slots].cpu()) for pool in self._cache.state_pools]  # gigabytes, outside the budget
        try:
            yield
        finally:
            for pool, states in kept:
                pool[slots] = states.to(pool.device)

    def _give_up(self, mode: Mode, error: Exception) -> None:
        if mode == REFERENCE or isinstance(error, torch.OutOfMemoryError):
            raise error
        reason = " ".join(str(error).split())[:300]
        if mode.compiled and self._backend.compile_decoding:
            raise InputError(f"compile_decoding is on, but {mode} failed: {reason}") from error
        print(f"Taking a slower way, because {mode} failed: {reason}", file=sys.stderr)
        self._backend.failed_modes.add(mode)


def _run_layer(
    layer: Callable[..., Tensor],
    states: Tensor,
    rotation: tuple[Tensor, ...],
    signed: tuple[Tensor, ...],
    attend: Attend,
) -> Tensor:
    return layer(states, position_embeddings=rotation, layout=Layout(attend, rotation=signed))


def _run_recurrent_layer(layer: Callable[..., Tensor], states: Tensor, recur: recurrence.Recur) -> Tensor:
    """A function of its own, because torch limits how often each is compiled."""
    return layer(states, position_embeddings=None, layout=Layout(None, recur=recur))


@cache
def _compiled(run_layer: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """One compilation serves every layer of a kind, because the weights are among its inputs."""
    return torch.compile(run_layer, fullgraph=True)
