"""Making torch report a GPU. Nothing of rtwi_train is patched, so it runs as it would on a real one."""

from typing import NamedTuple

import torch
import torch.nn.attention.bias
import torch.nn.attention.varlen
from torch.utils._device import _device_constructors
from torch.utils._pytree import tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

import paged_flash
from pretend_gpu.tensors import CudaMode, CudaTensor, Graph, as_one_kernel, capturing, fused


def install():
    """Call this before importing rtwi_train, which imports some of the replaced functions by name."""
    _import_libraries()
    _replace_fused_kernels()
    _replace_driver_calls()
    _replace_constructors()
    torch._C._ensureCUDADeviceGuardSet()
    _setup_privateuseone_for_python_backend("pretend")  # autograd then asks this accelerator for streams, not CUDA
    torch.autograd.set_multithreading_enabled(False)  # other threads are outside CudaMode
    torch.__future__.set_swap_module_params_on_conversion(True)  # or `to` could not change a parameter's class
    CudaMode().__enter__()


def _import_libraries():
    """While there is no GPU: with one, they would look for its compiler."""
    import transformers.trainer  # noqa: F401
    import trl.trainer.grpo_trainer  # noqa: F401
    from trl.kernels import chunked_logprob

    chunked_logprob._TRITON_AVAILABLE = False


def _replace_driver_calls():
    free, total = 2**30, 2**32
    results = {
        **dict.fromkeys(["is_available", "is_bf16_supported"], True),
        **dict.fromkeys(["current_device", "_exchange_device", "_maybe_exchange_device"], 0),
        **dict.fromkeys(["memory_allocated", "max_memory_allocated", "memory_reserved"], 0),
        **dict.fromkeys(["_lazy_init", "set_device", "synchronize", "empty_cache", "manual_seed", "manual_seed_all"]),
        **dict.fromkeys(["set_rng_state", "set_rng_state_all"]),
        "get_rng_state": torch.zeros(1, dtype=torch.uint8),  # random numbers come from the CPU's generator
        "device_count": 1,
        "get_device_name": "Pretend H100",
        "get_device_capability": (9, 0),
        "is_current_stream_capturing": False,
        "mem_get_info": (free, total),
    }
    for name, result in results.items():
        for module in (torch.cuda, torch.cuda.random, torch.accelerator):
            if hasattr(module, name):
                setattr(module, name, _returning(result))
    torch.accelerator.current_accelerator = _returning(torch.device("cuda"))
    torch.accelerator.set_device_index = _returning(None)


def _returning(result):
    return lambda *args, **kwargs: result


def _replace_constructors():
    """These copy Python data to the device in C++, past the dispatcher. Make the tensor on the CPU, and move it."""

    def via_cpu(construct):
        def constructor(data, *args, device=None, **kwargs):
            if isinstance(data, torch.Tensor):
                return construct(data, *args, device=device, **kwargs)
            data = tree_map_only(CudaTensor, CudaTensor.cpu, data)  # a list may hold scalar tensors
            tensor = construct(data, *args, device="cpu", **kwargs)
            return tensor.to(torch.empty(0).device if device is None else device)  # `with torch.device(...)` counts

        return constructor

    def new_tensor(like, data, dtype=None, device=None):
        return torch.tensor(data, dtype=dtype or like.dtype, device=device or like.device)

    _device_constructors()  # caches the originals, which `with torch.device("meta")` must recognise
    torch.tensor, torch.as_tensor = via_cpu(torch.tensor), via_cpu(torch.as_tensor)
    torch.Tensor.new_tensor = new_tensor


class LowerRight(NamedTuple):
    """In place of torch's `causal_lower_right` mask, which cannot be built under a dispatch mode."""

    queries: int
    keys: int


def _replace_fused_kernels():
    """torch chooses these kernels by asking the driver."""
    torch.nn.attention.bias.causal_lower_right = LowerRight
    torch.nn.functional.scaled_dot_product_attention = _attention
    torch.nn.attention.varlen.varlen_attn = _paged_attention
    torch.rms_norm = _rms_norm
    torch.compile = lambda function, **options: function  # it would ask for Triton. Tests on the CPU cover compiling
    torch.cuda.CUDAGraph, torch.cuda.graph = Graph, capturing


def _paged_attention(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, *, block_table=None, **options):
    if key.size(1) % 256:
        raise RuntimeError("Paged KV cache block size must be divisible by 256")
    return as_one_kernel(
        paged_flash.varlen_attn, query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, block_table=block_table, **options
    )


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False):
    """Tensors are [batch, heads, tokens, head size]."""
    if torch.is_autocast_enabled("cuda"):
        query, key, value = (states.to(torch.get_autocast_dtype("cuda")) for states in (query, key, value))
    if not query.dtype == key.dtype == value.dtype:
        raise RuntimeError("Expected query, key, and value to have the same dtype")
    with fused(f"attention in {query.dtype}"):
        if is_causal or isinstance(attn_mask, LowerRight):
            diagonal = 0 if is_causal else attn_mask.keys - attn_mask.queries
            attn_mask = torch.ones(query.size(2), key.size(2), dtype=torch.bool, device=query.device).tril(diagonal)
        if enable_gqa:
            key, value = (states.repeat_interleave(query.size(1) // states.size(1), 1) for states in (key, value))
        scores = query.float() @ key.float().mT * (scale or query.size(-1) ** -0.5)
        if attn_mask is not None:
            scores = scores.masked_fill(~attn_mask, -1e30) if attn_mask.dtype == torch.bool else scores + attn_mask
        return (scores.softmax(-1) @ value.float()).to(value.dtype)


def _rms_norm(states, shape, weight, eps):
    dtype = torch.float32 if torch.is_autocast_enabled("cuda") else states.dtype
    with fused("rms_norm"):
        states = states.float()
        return (states * (states.square().mean(-1, keepdim=True) + eps).rsqrt() * weight).to(dtype)
