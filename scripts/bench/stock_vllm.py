"""The second baseline: trl's own vLLM path, colocated or with a server.

vLLM cannot be told what to draw. So it draws as many tokens as each scripted turn has, and trl is handed the turn.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import groupby
from typing import Any

from trl import GRPOTrainer
from trl.generation import vllm_client, vllm_generation

from bench import stock
from bench.meter import Meter, now
from bench.server import MEMORY_SHARE
from bench.workload import Workload


def grpo(work: Workload, micro_batch: int, url: str | None) -> dict[str, Any]:
    """Without a server's `url`, vLLM is colocated."""
    trainer = _trainer(work, micro_batch, url)
    generation, lengths, seconds = trainer.vllm_generation, list[int](), list[float]()
    if url:
        generation.vllm_client.generate = partial(_from_server, generation.vllm_client.generate, lengths)
    else:
        image_token = work.family.config.image_token_id
        generation.llm.generate = partial(_colocated, generation.llm.generate, lengths, image_token)
    draw = generation.generate

    def generate(**kwargs: Any) -> tuple[Any, ...]:
        turns = stock.next_turns(work, trainer)
        lengths[:] = map(len, turns)
        started = now()
        prompts, drawn, *logprobs = draw(**kwargs)
        if trainer.state.global_step >= work.iterations:
            seconds.append(now() - started)
        if (counts := [len(ids) for ids in drawn]) != lengths:
            raise RuntimeError(f"vLLM drew turns of {counts} tokens, in place of {lengths}")
        return prompts, turns, *logprobs

    generation.generate = generate
    meter = Meter(work, trainer.model)
    trainer._generate = meter.as_rollout(trainer._generate)
    return meter.run(trainer) | {"vllm": generation.mode, "vllm_seconds": sum(seconds) / work.repeats}


def _trainer(work: Workload, micro_batch: int, url: str | None) -> GRPOTrainer:
    options: dict[str, Any]
    if url:
        options = {"vllm_mode": "server", "vllm_server_base_url": url}
        _use_server_without_weight_sync()
    else:
        options = {"vllm_gpu_memory_utilization": MEMORY_SHARE, "vllm_max_model_length": work.longest_trace}
    return stock.grpo_trainer(
        work,
        micro_batch,
        use_vllm=True,
        vllm_importance_sampling_correction=False,  # the log-probabilities are those of other tokens
        generation_kwargs={"ignore_eos": True, "stop_token_ids": []},
        **options,
    )


def _use_server_without_weight_sync() -> None:
    """In trl's favour, the server runs at the speed of merged weights, and gets them in no time.

    trl sends merged weights over NCCL, which a CPU lacks. It can send the adapter, but a CPU serves that slowly.
    Without a sync trl speaks only HTTP, so vLLM (0.32 or later) need not be installed beside it.
    """
    vllm_client.is_vllm_available = vllm_generation.is_vllm_available = lambda min_version=None: not min_version
    vllm_client._HAS_GENERATE_LOGPROBS = vllm_client._HAS_RESET_PREFIX_CACHE_SUCCESS = True
    vllm_client.VLLMClient.init_communicator = lambda *_, **__: None
    vllm_generation.VLLMGeneration.sync_weights = lambda self: self.vllm_client.reset_prefix_cache()


def _from_server(
    generate: Callable[..., dict[str, Any]],
    lengths: list[int],
    prompts: list[list[int]],
    features: list[dict[str, Any]],
    n: int,
    **options: Any,
) -> dict[str, Any]:
    """trl sends one request for a prompt's `n` turns, which can have only one length."""
    if len(set(lengths)) == 1:
        return generate(prompts, features, n, **options | {"max_tokens": lengths[0]})
    if n > 1:  # so that the pixels are still sent once: they go ahead, and each turn then names them by their hash
        generate(prompts, features, 1, **options | {"max_tokens": 1})
        features = [images | {"kwargs_data": None, "mm_metadata": None} for images in features]

    def one_turn(row: int) -> dict[str, Any]:
        return generate([prompts[row // n]], [features[row // n]], 1, **options | {"max_tokens": lengths[row]})

    with ThreadPoolExecutor(len(lengths)) as pool:
        turns = list(pool.map(one_turn, range(len(lengths))))
    return {name: [turn[name][0] for turn in turns] for name in turns[0]} | {"prompt_ids": prompts}


def _colocated(
    generate: Callable[..., Any],
    lengths: list[int],
    image_token: int,
    prompts: list[dict[str, Any]],
    sampling_params: Any,
    **options: Any,
) -> Any:
    """In trl's favour, an image gets one placeholder. trl passes them expanded, and vLLM would expand them again."""
    every = [sampling_params.clone() for _ in lengths]
    for prompt, params, length in zip(prompts, every, lengths, strict=True):
        params.max_tokens = length
        runs = groupby(prompt["prompt_token_ids"])
        prompt["prompt_token_ids"] = [
            kept for token, run in runs for kept in ([token] if token == image_token else run)
        ]
    return generate(prompts, sampling_params=every, **options)
