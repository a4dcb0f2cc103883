"""The back end for any model: padded batches through its processor, `generate` and forward pass. Nothing is shared."""

from collections.abc import Sequence
from typing import Literal
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig

from rtwi_train.backends.base import AnyContinuation, Backend, Continuation, Engine, Request, TokenScores, Transcript
from rtwi_train.backends.local import TokenChooser
from rtwi_train.core.sampling import Sampling

PREFILL_TOKENS = 32_768  # of the conversations that are sampled together
IGNORED = -100  # the label of a token that is not scored


class PlainBackend(Backend):
    name = "plain"

    def engine(self, sampling: Sampling, batch_size: int) -> Engine:
        return PlainEngine(self, sampling, batch_size)

    def split(self, rows: Sequence[AnyContinuation], max_tokens: int) -> list[list[AnyContinuation]]:
        """Every row of a part is padded to its longest."""
        parts: list[list[AnyContinuation]] = []
        longest = 0
        for row in rows:
            length = len(row.prompt) + len(row.suffix)
            if not parts or (len(parts[-1]) + 1) * max(longest, length) > max_tokens:
                parts.append([])
                longest = 0
            parts[-1].append(row)
            longest = max(longest, length)
        return parts

    def score(self, transcripts: Sequence[Transcript], model: nn.Module) -> TokenScores:
        inputs = self.inputs(transcripts, "right")
        labels = torch.full(inputs["input_ids"].shape, IGNORED)
        for row, transcript in zip(labels, transcripts, strict=True):  # a token is predicted from the one before it
            row[torch.tensor(transcript.sampled) + len(transcript.prompt) - 1] = torch.tensor(
                transcript.trace.token_ids
            )
        labels = labels.to(self.device)
        with self.autocast():
            output = model(**inputs, shift_labels=labels, fused_lm_head=True)
        scored = labels != IGNORED
        return TokenScores(output.log_probs[scored], None if output.entropy is None else output.entropy[scored])

    def last_hidden_states(self, rows: Sequence[Continuation]) -> Tensor:
        inputs = self.inputs(rows, "right")
        with self.autocast():
            states = self.bare.base_model(**inputs, use_cache=False).last_hidden_state
        return states[torch.arange(len(rows)), inputs["attention_mask"].sum(-1) - 1]

    def inputs(self, rows: Sequence[Continuation], padding_side: Literal["left", "right"]) -> dict[str, Tensor]:
        """What the processor would make of these conversations, but with our ids: sampled text is never retokenised."""
        wholes = [row.whole for row in rows]
        unpadded = [torch.tensor(whole.ids) for whole in wholes]
        ids = pad_sequence(unpadded, True, self.family.end_of_turn_id, padding_side)
        mask = pad_sequence([torch.ones_like(row) for row in unpadded], True, 0, padding_side)
        images = [picture.image for whole in wholes for picture in whole.pictures]
        inputs = self.family.process(images) if images else {}
        for name, types in inputs.items():
            if name.endswith("token_type_ids"):  # they mark image tokens, as these do in the processor's own rows
                marked = torch.isin(ids, inputs["input_ids"][types == 1])
                inputs[name] = marked.to(types.dtype)
        inputs |= {"input_ids": ids, "attention_mask": mask}
        return {name: self._to_model(value) for name, value in inputs.items()}

    def _to_model(self, value: Tensor) -> Tensor:
        return value.to(self.device, self.bare.dtype if value.is_floating_point() else value.dtype)


class PlainEngine:
    """Each turn reads its whole conversation again, and a batch of turns ends with its longest."""

    cache_tokens: int | None = None

    def __init__(self, backend: PlainBackend, sampling: Sampling, batch_size: int) -> None:
        self._backend, self._batch_size, self._chooser = backend, batch_size, TokenChooser(backend, sampling)
        self._waiting: list[Request] = []

    @property
    def room(self) -> int:
        return self._batch_size - len(self._waiting)

    def submit(self, request: Request) -> None:
        self._waiting.append(request)

    def close(self) -> None:
        self._waiting = []

    def collect(self) -> list[Request]:
        backend = self._backend
        batch = backend.split([request.transcript for request in self._waiting], PREFILL_TOKENS)[0]
        requests, self._waiting = self._waiting[: len(batch)], self._waiting[len(batch) :]

        def keep_only_our_draws(ids: Tensor, logits: Tensor) -> Tensor:
            running = [row for row, request in enumerate(requests) if not request.is_over]
            tokens = torch.full_like(ids[:, -1], backend.family.end_of_turn_id)
            active = [requests[row] for row in running]
            points, scripted = (torch.from_numpy(plan[0]).to(ids.device) for plan in self._chooser.plan(active, 1))
            tokens[running], measures = self._chooser.choose(logits[running], points, scripted)
            self._chooser.record(active, tokens[running][None], measures[None])
            return torch.full_like(logits, -torch.inf).scatter_(1, tokens[:, None], 0)

        def are_over(ids: Tensor, logits: Tensor, **_: object) -> Tensor:
            return torch.tensor([request.is_over for request in requests], device=ids.device)

        # The model's own generation config may hold penalties, which would change the logits that we measure.
        neutral = GenerationConfig(max_new_tokens=max(request.max_tokens for request in requests), disable_compile=True)
        with patch.object(backend.bare, "generation_config", neutral), backend.autocast():
            backend.bare.generate(
                **backend.inputs(batch, "left"),
                logits_processor=[keep_only_our_draws],
                stopping_criteria=[are_over],
                use_cache=True,
                synced_gpus=False,
            )
        return requests
