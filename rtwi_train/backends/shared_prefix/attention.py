"""Attention over a packed sequence, driven by a `layout` keyword of the forward pass.

It is installed once and never switched off: gradient checkpointing runs each layer again during the backward pass,
with the same keywords but whatever attention is installed then. Without a layout the model is plain SDPA.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.utils import ModelOutput

from rtwi_train.backends.shared_prefix.recurrence import Recur
from rtwi_train.backends.shared_prefix.spans import Spans

NAME = "rtwi_shared_prefix"

# (layer, query, key, value, scale) -> output. Tensors are [tokens, heads, head size].
Attend = Callable[[int, Tensor, Tensor, Tensor, float], Tensor]


class Layout:
    """How to read one packed sequence. Not a dataclass, so that distributed wrappers pass it on untouched."""

    def __init__(
        self,
        attend: Attend | None,
        read: Tensor | None = None,
        encode: Callable[[nn.Module], ModelOutput] | None = None,
        rotation: tuple[Tensor, ...] = (),
        recur: Recur | None = None,
    ) -> None:
        self.attend = attend
        self.recur = recur  # what `attend` is to the others, this is to linear-attention layers
        self.read = read  # the tokens whose hidden states reach the output head; None for all
        self.encode = encode  # gives the image features, from the backbone
        self.rotation = rotation  # `rotary_tables`. If they are missing, the first `PackedLayer` makes them for all

    def attention(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, wanted: Tensor | None = None
    ) -> Tensor:
        """The output at all tokens, or at the sorted indices `wanted`."""
        assert self.attend is not None
        # Under autocast, norms, the rotary embedding and 4-bit layers may each leave theirs in float32.
        dtype = compute_dtype(value)
        operands = layer, query.to(dtype), key.to(dtype), value.to(dtype), scale
        if wanted is None:
            return self.attend(*operands)
        fewer = self.attend.only(wanted) if isinstance(self.attend, Spans) else None
        return fewer(*operands) if fewer else self.attend(*operands)[wanted]


def rotary_tables(cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """[tokens, 1, rotated size]. With the sign in the sines, rotating the halves of a head is one `roll`."""
    first, second = sin[0, :, None].chunk(2, -1)
    return cos[0, :, None], torch.cat([-first, second], -1)


def compute_dtype(operand: Tensor) -> torch.dtype:
    """Autocast's dtype if it is on, else the operand's."""
    device = operand.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else operand.dtype


def install(model: PreTrainedModel) -> None:
    """Teach a transformers model the `layout` keyword."""
    AttentionInterface.register(NAME, _attention)
    AttentionMaskInterface.register(NAME, AttentionMaskInterface()["sdpa"])
    model.set_attn_implementation({"text_config": NAME} if model.config.sub_configs else NAME)
    if not getattr(model.model, "reads_layouts", False):
        model.model.reads_layouts = True
        model.model.register_forward_pre_hook(_add_image_features, with_kwargs=True)
        model.model.register_forward_hook(_keep_read_tokens, with_kwargs=True)


def _attention(
    module: PreTrainedModel,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    layout: Layout | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    if layout is None:
        return AttentionInterface()["sdpa"](module, query, key, value, mask, **kwargs)
    q, k, v = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
    return layout.attention(module.layer_idx, q, k, v, kwargs["scaling"])[None], None


def _add_image_features(
    backbone: nn.Module, args: tuple[object, ...], kwargs: dict[str, Any]
) -> tuple[object, dict[str, Any]]:
    # Done inside the forward pass, where autocast and the distributed wrappers apply to the vision tower too.
    if (layout := kwargs.get("layout")) and layout.encode:
        kwargs = {**kwargs, "mm_encoder_outputs": {"image": layout.encode(backbone)}}
    return args, kwargs


def _keep_read_tokens(
    backbone: nn.Module, args: tuple[object, ...], kwargs: dict[str, Any], output: ModelOutput
) -> None:
    if (layout := kwargs.get("layout")) and layout.read is not None:
        output.last_hidden_state = output.last_hidden_state.index_select(1, layout.read)
