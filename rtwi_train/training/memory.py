"""An estimate of a run's memory on one GPU, from the model's shapes on the meta device."""

import math
from dataclasses import dataclass

import torch
from PIL import Image
from torch import nn
from transformers import PreTrainedConfig

from rtwi_train.backends.shared_prefix.backend import FEATURE_SHARE, FREE_SHARE
from rtwi_train.backends.shared_prefix.cache import bytes_a_state, bytes_a_token, head_shape
from rtwi_train.backends.shared_prefix.recurrence import CHUNK_TOKENS, recurrent_layers
from rtwi_train.models.loading import skeleton
from rtwi_train.rollout.environment import Environment
from rtwi_train.training.config import RTWIConfig

TEXT_TOKENS = 1000  # of a prompt, beside its image
FIXED_BYTES = 4e9  # CUDA's context, trl's tiles of logits, and the vision tower's activations


@dataclass(frozen=True)
class Memory:
    """Bytes, in bfloat16."""

    weights: float  # with the KL term's reference
    optimizer: float  # its states, the gradients and an adapter
    update: float  # the activations of the largest pass
    longest_trace: float  # its keys and values, and the recurrent states of it and its prompt
    cache: float  # for sampling. The image features in it stay during the update

    @property
    def peak(self) -> float:
        sampling = max(self.cache, self.longest_trace / (1 - FEATURE_SHARE))
        return self.weights + self.optimizer + FIXED_BYTES + max(sampling, self.update + FEATURE_SHARE * self.cache)


def longest_trace(environment: Environment) -> tuple[int, int]:
    """The tokens of the longest prompt with one image, and of all that may follow it."""
    family, settings, prompt = environment.family, environment.settings, TEXT_TOKENS
    if family.reads_images:
        largest = Image.new("RGB", (math.isqrt(settings.max_pixels),) * 2)
        prompt += family.picture(largest, settings.min_pixels, settings.max_pixels).placeholder.count(
            family.image_token
        )
    return prompt, min(settings.max_completion_length, family.context_length)


def pass_bytes(config: PreTrainedConfig, tokens: int, shared_tokens: int, checkpointing: bool, itemsize: int) -> float:
    """The activations of a packed pass, in which `shared_tokens` counts each prompt once for each of its traces."""
    text, recurrent = config.get_text_config(), recurrent_layers(config)
    keys = itemsize * 2 * math.prod(head_shape(config)) * (tokens + shared_tokens)
    layers = [
        itemsize * tokens * (8 * text.hidden_size + _mlp_activations(text))
        + (tokens * _recurrence_bytes(text) if layer in recurrent else keys)
        for layer in range(text.num_hidden_layers)
    ]
    kept = len(layers) * itemsize * tokens * text.hidden_size if checkpointing else sum(layers)
    return kept + 2 * max(layers)  # one layer at a time also has gradients


def _mlp_activations(text: PreTrainedConfig) -> int:
    """Of one token. Each expert that it is sent to also gets a copy of it, and returns a result."""
    if not hasattr(text, "moe_intermediate_size"):
        return 4 * text.intermediate_size
    an_expert = 4 * text.moe_intermediate_size + 2 * text.hidden_size
    return text.num_experts_per_tok * an_expert + 4 * getattr(text, "shared_expert_intermediate_size", 0)


def _recurrence_bytes(text: PreTrainedConfig) -> float:
    """Of one token in torch's kernel, which works in float32. flash-linear-attention's keeps less."""
    key, value = text.linear_key_head_dim, text.linear_value_head_dim
    return 4 * text.linear_num_value_heads * (14 * key + 10 * value + 6 * CHUNK_TOKENS + key * value / CHUNK_TOKENS)


def estimate(args: RTWIConfig, environment: Environment, processes: int, gpu_bytes: float) -> Memory:
    config, (prompt, suffix) = environment.family.config, longest_trace(environment)
    model = skeleton(config)
    linear = [module for module in model.get_decoder().modules() if isinstance(module, nn.Linear)]
    parameters = sum(parameter.numel() for parameter in model.parameters())
    itemsize = getattr(torch, args.dtype).itemsize if args.dtype else 2 if args.use_peft else 4
    weights = parameters * itemsize * (2 if args.beta and not args.use_peft else 1)
    if args.load_in_4bit:
        weights -= sum(layer.weight.numel() for layer in linear) * (itemsize - 0.52)
    if args.use_peft:  # float32 weights, their gradients, and Adam's two states
        optimizer = 16.0 * (args.lora_r or 16) * sum(layer.in_features + layer.out_features for layer in linear)
    else:
        optimizer = 12.0 * parameters / (processes if args.zero_stage else 1)
    tokens, shared = max(args.max_tokens_per_pass, prompt + suffix), args.num_generations * prompt
    update = pass_bytes(config, tokens, shared, bool(args.activation_checkpointing), 2)
    if args.use_vllm:
        return Memory(weights, optimizer, update, 0, 0)
    cache = args.cache_gb * 1e9 if args.cache_gb else FREE_SHARE * max(gpu_bytes - weights - optimizer, 0)
    longest = (prompt + suffix) * bytes_a_token(config, torch.bfloat16) + 2 * bytes_a_state(config)
    return Memory(weights, optimizer, update, longest, cache)


def describe_memory(args: RTWIConfig, environment: Environment, processes: int) -> list[str]:
    """For this machine's GPU, or else one of 80 GB."""
    gpu = torch.cuda.mem_get_info()[1] if torch.cuda.is_available() else 80e9
    memory = estimate(args, environment, processes, gpu)
    lines = [
        f"Memory, estimated: {memory.peak / 1e9:.0f} of {gpu / 1e9:.0f} GB. Weights {memory.weights / 1e9:.1f}, "
        f"optimizer {memory.optimizer / 1e9:.1f}, the update's activations {memory.update / 1e9:.1f}"
    ]
    if memory.cache:
        traces = memory.cache * (1 - FEATURE_SHARE) / memory.longest_trace
        lines[0] += f", sampling's cache {memory.cache / 1e9:.1f}, which holds {traces:,.1f} of the longest traces"
        if traces < 1:
            lines.append("The longest trace does not fit. Lower max_completion_length or max_pixels")
    if memory.weights + memory.optimizer > 0.7 * gpu:
        lines.append("The weights leave too little room. Use LoRA, load_in_4bit, or ZeRO on more GPUs")
    elif memory.peak > gpu:
        lines.append(
            "That does not fit. Lower max_tokens_per_pass, max_completion_length, max_pixels or cache_gb, "
            "and keep activation_checkpointing on"
        )
    return lines
