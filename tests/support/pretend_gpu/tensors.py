"""Tensors that say they are on cuda:0, and compute on the CPU."""

from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import nn
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
CUDA = torch.device("cuda", 0)
DEVICE_TYPES = ("cuda", "pretend")  # `device=0` means the accelerator that patches.py registers
COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
# CUDA lets these take their indices from the CPU.
INDEXING = {aten.index.Tensor, aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default}
# The host waits for the device in these: for a value, or for the size of the result.
WAITING = {aten._local_scalar_dense.default, aten.nonzero.default, aten._unique2.default}


@dataclass
class Counts:
    """By operation. Views and allocations launch no kernel, and are left out."""

    operations: Counter = field(default_factory=Counter)
    transfers: Counter = field(default_factory=Counter)  # copies to or from the host, and waits for the device


_counts = [Counts()]


@contextmanager
def counting():
    """Gives the `Counts` of a block. An outer block does not see them."""
    _counts.append(Counts())
    try:
        yield _counts[-1]
    finally:
        _counts.pop()


@contextmanager
def fused(name):
    """A block that is one kernel on a real GPU, and whose arithmetic autocast leaves alone."""
    _counts[-1].operations[name] += 1
    with counting(), torch.autocast("cuda", enabled=False):
        yield


class Graph:
    """Like a CUDA graph, it replays the kernels on the very memory that they had, and runs no Python."""

    recording = None

    def __init__(self):
        self.kernels = []

    def replay(self):
        with fused("graph"):
            for kernel, args, kwargs, result in self.kernels:
                for old, new in zip(tree_leaves(result), tree_leaves(kernel(*args, **kwargs)), strict=True):
                    if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():  # else it is a view
                        old.copy_(new)


@contextmanager
def capturing(graph, **options):
    Graph.recording = graph
    try:
        with counting() as counts:
            yield
    finally:
        Graph.recording = None
    if counts.transfers:
        raise RuntimeError(f"operation not permitted when stream is capturing: {dict(counts.transfers)}")


def as_one_kernel(kernel, *args, **kwargs):
    """Runs a function of CPU tensors in place of a fused CUDA kernel."""
    _counts[-1].operations[kernel.__name__] += 1
    return tree_map_only(torch.Tensor, CudaTensor, _run(kernel, *_unwrapped(args, kwargs)))


def _unwrapped(args, kwargs):
    return tree_map_only(CudaTensor, lambda tensor: tensor.cpu_data, (args, kwargs))


def _run(kernel, args, kwargs):
    result = kernel(*args, **kwargs)
    if Graph.recording:
        Graph.recording.kernels.append((kernel, args, kwargs, result))
    return result


class CudaTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, data):
        layout = {"strides": data.stride(), "storage_offset": data.storage_offset()}
        with torch.inference_mode(data.is_inference()):
            tensor = torch.Tensor._make_wrapper_subclass(cls, data.shape, **layout, dtype=data.dtype, device=CUDA)
        tensor.cpu_data = data
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _dispatch(operation, args, kwargs or {})

    def __repr__(self):
        return f"CudaTensor({self.cpu_data!r})"

    def __getitem__(self, index):
        return super().__getitem__(_without_lists(index))

    def __setitem__(self, index, value):
        if not isinstance(value, torch.Tensor):
            value = torch.full((), value, dtype=self.dtype, device=CUDA)
        super().__setitem__(_without_lists(index), value)

    def tolist(self):
        _counts[-1].transfers["tolist"] += 1
        return self.cpu_data.tolist()

    def numpy(self, force=False):
        raise TypeError("can't convert cuda:0 device type tensor to numpy")

    # Saving reads a tensor's memory directly.

    def untyped_storage(self):
        return self.cpu_data.untyped_storage()

    def data_ptr(self):
        return self.cpu_data.data_ptr()

    def __reduce_ex__(self, protocol):
        return self.cpu_data.__reduce_ex__(protocol)

    def __deepcopy__(self, memo):
        copy = self.detach().clone()
        return nn.Parameter(copy, self.requires_grad) if isinstance(self, nn.Parameter) else copy

    @property
    def data(self):
        return self.detach()

    @data.setter
    def data(self, other):
        torch._C.TensorBase.data.__set__(self, other)
        self.cpu_data = other.cpu_data


class CudaMode(TorchDispatchMode):
    """Catches the operations that make a CUDA tensor without being given one, such as `zeros` and `to`."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return _dispatch(operation, args, kwargs or {})


def _without_lists(index):
    """For a list in an index, torch would ask the driver for memory."""
    if isinstance(index, tuple):
        return tuple(map(_without_lists, index))
    return torch.tensor(index) if isinstance(index, list) else index


def _dispatch(operation, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    from_gpu = any(isinstance(tensor, CudaTensor) for tensor in tensors)
    to_gpu = kwargs["device"].type in DEVICE_TYPES if kwargs.get("device") else from_gpu
    if not from_gpu and not to_gpu:
        return operation(*args, **kwargs)
    if operation.has_kernel_for_dispatch_key(COMPOSITE):  # under inference_mode, these arrive whole
        with CudaMode():
            return operation._op_dk(COMPOSITE, *args, **kwargs)
    if from_gpu:
        _check_devices(operation, args, kwargs, tensors)
    _count(operation, tensors, from_gpu != to_gpu)

    result = _run(partial(_on_cpu, operation), *_unwrapped(args, kwargs))
    if not operation._schema.is_mutable:
        return tree_map_only(torch.Tensor, CudaTensor, result) if to_gpu else result
    if torch.Tag.inplace_view in operation.tags:  # the wrapper's own shape must change too
        with no_dispatch():
            operation(*args, **kwargs)
    wrappers = {id(tensor.cpu_data): tensor for tensor in tensors if isinstance(tensor, CudaTensor)}
    return tree_map_only(torch.Tensor, lambda data: wrappers.get(id(data), data), result)


def _check_devices(operation, args, kwargs, tensors):
    """CUDA's rules: CPU tensors may be scalars, indices, or one side of a copy."""
    indices = args[1] if operation in INDEXING and isinstance(args[0], CudaTensor) else ()
    on_cpu = [tensor for tensor in tensors if not isinstance(tensor, CudaTensor) and tensor.dim()]
    if operation is not aten.copy_.default and {*map(id, on_cpu)} - {*map(id, indices)}:
        raise RuntimeError(f"Expected all tensors to be on the same device, but found cuda:0 and cpu: {operation}")
    if kwargs.get("generator") is not None:
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")


def _count(operation, tensors, changes_device):
    name = str(operation)
    if not operation.is_view and operation is not aten._unsafe_view.default and "empty" not in name:
        _counts[-1].operations[name] += 1
    reads_host = any(not isinstance(tensor, CudaTensor) and tensor.dim() for tensor in tensors)
    if operation in WAITING or reads_host or (tensors and changes_device):
        _counts[-1].transfers[name] += 1


def _on_cpu(operation, *args, **kwargs):
    if kwargs.get("device"):
        kwargs["device"] = torch.device("cpu")
    if kwargs.get("pin_memory"):
        kwargs["pin_memory"] = False
    # Only CUDA has these forms, which take 16 bits and give 32.
    if operation is aten.addmm.dtype_out:
        return kwargs["out"].copy_(args[0] + args[1].float() @ args[2].float())
    if operation in (aten._softmax.default, aten._log_softmax.default) and args[2]:
        return operation(args[0].float(), args[1], False)
    return operation(*args, **kwargs)
