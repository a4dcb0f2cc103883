"""Forward passes over packed sequences, in which each image is encoded once and each prompt is read once."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn
from transformers.utils import ModelOutput

from rtwi_train.backends import ranks
from rtwi_train.backends.base import AnyContinuation, Backend, Continuation, Engine, TokenScores, Transcript
from rtwi_train.backends.shared_prefix import attention, cpu, delta_net
from rtwi_train.backends.shared_prefix.attention import Attend, Layout
from rtwi_train.backends.shared_prefix.decoding import Mode
from rtwi_train.backends.shared_prefix.engine import SharedPrefixEngine
from rtwi_train.backends.shared_prefix.fast_layers import FastLayers
from rtwi_train.backends.shared_prefix.packing import pack, split_by_tokens
from rtwi_train.backends.shared_prefix.recurrence import Recur, branching
from rtwi_train.backends.shared_prefix.spans import Span, Spans
from rtwi_train.core.batching import batches_within
from rtwi_train.core.sampling import Sampling
from rtwi_train.models.device import free_bytes
from rtwi_train.models.families.base import FastFamily
from rtwi_train.models.parts import Model, is_sharded, vision_parameters, without_peft
from rtwi_train.models.segment import Picture, Segment

PIXELS_AT_ONCE = 2048 * 2048  # in one call of the vision tower
FREE_SHARE = 0.75  # of the free memory, for sampling's cache. The rest is for reading prompts and images
FEATURE_SHARE = 0.2  # of that cache. An image token's features are about a fifth the size of its keys and values


class SharedPrefixBackend(Backend):
    name = "shared_prefix"
    family: FastFamily

    def __init__(
        self, model: Model, family: FastFamily, cache_gb: float | None = None, compile_decoding: bool | None = None
    ) -> None:
        super().__init__(model, family)
        self.compile_decoding, self._cache_gb = compile_decoding, cache_gb
        self.failed_modes: set[Mode] = set()  # of decoding, which later engines do not try again
        self._trains_vision = any(parameter.requires_grad for parameter in vision_parameters(model))
        self._kept_features: WeakKeyDictionary[Picture, int] = WeakKeyDictionary()  # their bytes
        self._max_feature_bytes: float | None = None

    def prepare(self, model: Model) -> None:
        super().prepare(model)
        attention.install(without_peft(model))
        delta_net.install(without_peft(model))

    def engine(self, sampling: Sampling, batch_size: int) -> Engine:
        return SharedPrefixEngine(self, sampling, batch_size)

    def claim_memory(self) -> int:
        """Share out the memory for sampling. Returns the bytes for the cache; image features get the rest."""
        budget = self._cache_gb * 1e9 if self._cache_gb else FREE_SHARE * free_bytes(self.device)
        self._max_feature_bytes = FEATURE_SHARE * budget
        return int(budget - self._max_feature_bytes)

    def split(self, rows: Sequence[AnyContinuation], max_tokens: int) -> list[list[AnyContinuation]]:
        return split_by_tokens(rows, max_tokens)

    @contextmanager
    def scoring(self, model: nn.Module) -> Iterator[None]:
        with FastLayers(model, sampling=False), cpu.small_logit_tiles(self.device):
            yield

    def score(self, transcripts: Sequence[Transcript], model: nn.Module) -> TokenScores:
        tokens, positions, spans, places = pack(self.family, transcripts)
        # A token is predicted from the one before it, and `places` starts one token before the suffix.
        read = np.concatenate([at[transcript.sampled] for at, transcript in zip(places, transcripts, strict=True)])
        targets = self._tensor([[token for transcript in transcripts for token in transcript.trace.token_ids]])
        head = {"shift_labels": targets, "fused_lm_head": True}
        attend, recur = self._within(spans)
        output = self.forward(model, tokens, positions, attend, recur, read, is_sharded(model), **head)
        return TokenScores(output.log_probs[0], None if output.entropy is None else output.entropy[0])

    def last_hidden_states(self, rows: Sequence[Continuation]) -> Tensor:
        tokens, positions, spans, places = pack(self.family, rows)
        last = np.array([at[-1] for at in places])
        return self.forward(self.bare.model, tokens, positions, *self._within(spans), last).last_hidden_state[0]

    def forward(
        self,
        model: nn.Module,
        tokens: Segment,
        positions: np.ndarray,
        attend: Attend,
        recur: Recur | None,
        read: np.ndarray,
        in_step: bool = False,
        **head: object,
    ) -> ModelOutput:
        """Run one packed sequence. The output has one row, of the tokens at the indices `read`.

        With `in_step`, all ranks call the vision tower equally often, as they must if each holds a part of it.
        """
        encode = partial(self._encode, tokens.pictures, in_step) if tokens.pictures else None
        with self.autocast():
            return model(
                input_ids=self._tensor(tokens.ids)[None],
                position_ids=self._tensor(positions).unsqueeze(-2),
                attention_mask=self._tensor([[[[1]]]]),  # given a 4-D mask, transformers builds none of its own
                use_cache=False,
                output_router_logits=False,  # whatever the model's config says
                layout=Layout(attend, self._tensor(read), encode, recur=recur),
                **head,
            )

    def _within(self, spans: list[Span]) -> tuple[Attend, Recur | None]:
        """For both kinds of layer: each span sees its context and itself, and nothing else."""
        return Spans(spans, self.device), branching(self.family.config, spans, self.device)

    def _encode(self, pictures: list[Picture], in_step: bool, backbone: nn.Module) -> ModelOutput:
        """A frozen tower's features stay with their picture and serve every later pass, while there is room."""
        features = {picture: picture.features for picture in pictures if picture.features}
        batches = self._batches([picture for picture in dict.fromkeys(pictures) if picture not in features])
        calls = max(ranks.gather(len(batches))) if in_step else len(batches)
        blanks = [self.family.blank_picture() for _ in range(calls - len(batches))]
        learning = self._trains_vision and torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(learning):  # the update cannot use inference tensors
            for batch in batches + [[blank] for blank in blanks]:
                features.update(zip(batch, self.family.encode(backbone, batch), strict=True))
        if not self._trains_vision:
            self._keep({picture: features[picture] for batch in batches for picture in batch})
        elif blanks:  # they must take part in the backward pass too
            zero = 0 * sum(part.sum() for blank in blanks for part in features[blank])
            features[pictures[0]] = tuple(part + zero for part in features[pictures[0]])
        return self.family.encoder_output([features[picture] for picture in pictures])

    def _keep(self, features: dict[Picture, tuple[Tensor, ...]]) -> None:
        if self._max_feature_bytes is None:  # vLLM samples, so no engine has set the limit
            self.claim_memory()
        room = (self._max_feature_bytes or 0) - sum(self._kept_features.values())
        for picture, parts in features.items():
            if (size := sum(part.nbytes for part in parts)) <= room:
                picture.features = tuple(part.clone() for part in parts)  # a view would hold its whole batch
                self._kept_features[picture], room = size, room - size

    def _batches(self, pictures: list[Picture]) -> list[list[Picture]]:
        batches: list[list[Picture]] = []
        for key in dict.fromkeys(map(self.family.batch_key, pictures)):
            alike = [picture for picture in pictures if self.family.batch_key(picture) == key]
            batches += batches_within(alike, lambda picture: picture.image.width * picture.image.height, PIXELS_AT_ONCE)
        return batches

    def _tensor(self, values: Sequence[object] | np.ndarray) -> Tensor:
        return torch.as_tensor(values, dtype=torch.long, device=self.device)
