"""The least time that a GRPO step's arithmetic takes, if all of it ran as fast as one large matrix product."""

from typing import Any

import torch
from torch import nn
from transformers import AutoModelForImageTextToText

from bench.meter import now
from bench.workload import Workload, dtype_name
from rtwi_train.models.segment import Picture


def floor_seconds(work: Workload) -> dict[str, float]:
    """For a frozen tower and one update a batch, without a KL term. The adapter's own arithmetic is left out."""
    with torch.device("meta"):
        model = AutoModelForImageTextToText.from_config(work.family.config)
    episodes, text = work.episodes(work.batch), model.config.get_text_config()
    prompt, suffixes = len(episodes[0].prompt), [len(episode.suffix) for episode in episodes]
    tokens, sampled = prompt + sum(suffixes), [at for episode in episodes for at in episode.sampled]
    # The last layer needs every token's key and value, and the rest only where a token is sampled.
    inner, layer = text.num_hidden_layers - 1, model.get_decoder().layers[0]
    pairs = prompt**2 / 2 + sum(length * (prompt + length / 2) for length in suffixes)
    attention = 4 * (pairs * inner + sum(prompt + at for at in sampled)) * text.num_attention_heads * text.head_dim
    whole = tokens * inner + len(sampled)
    layers = 2 * _weights(layer) * whole + 4 * _weights(layer.self_attn.k_proj) * (tokens - len(sampled))
    recomputed = layers + attention - 2 * _weights(layer.mlp.down_proj) * whole
    head = 2 * _weights(model.lm_head) * len(sampled)
    pictures = [*episodes[0].prompt.pictures, *(picture for each in episodes for picture in each.suffix.pictures)]
    # Backward through frozen weights costs one forward pass, and through attention two.
    operations = {
        "rollout_vision": sum(_vision(model, picture) for picture in pictures),
        "rollout": layers + attention + head,
        "update": 2 * layers + 3 * attention + 2 * head + work.checkpointing * recomputed,
    }
    rate = _operations_a_second()
    return {phase: work.questions * count / rate for phase, count in operations.items()}


def _vision(model: Any, picture: Picture) -> float:
    """The tower's blocks. SmolVLM attends within tiles, and adds one of the whole image."""
    config = model.config.vision_config
    patches = picture.image.width * picture.image.height // config.patch_size**2
    together = min(patches, (getattr(config, "image_size", 10**6) // config.patch_size) ** 2)
    patches += together * (patches > together)
    blocks = next(module for module in model.model.modules() if isinstance(module, nn.ModuleList))
    return patches * (2 * _weights(blocks) + 4 * together * config.hidden_size * len(blocks))


def _weights(module: nn.Module) -> int:
    return sum(each.weight.numel() for each in module.modules() if isinstance(each, nn.Linear))


def _operations_a_second() -> float:
    size, device = (8192, "cuda") if torch.cuda.is_available() else (2048, "cpu")
    matrix, times = torch.randn(size, size, device=device, dtype=getattr(torch, dtype_name())), []
    for _ in range(5):
        started = now()
        matrix @ matrix
        times.append(now() - started)
    return 2 * size**3 / min(times)
