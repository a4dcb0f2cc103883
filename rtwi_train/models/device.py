"""A device's free memory, and two defaults of transformers and torch that must be off on a GPU.

On CUDA, transformers downloads kernels from the Hub when a model is loaded, and again at each change between train and
eval mode. Offline that fails. Online it runs downloaded code, whose `forward`s also displace our fast layers.
"""

import os
from contextlib import AbstractContextManager
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace
from unittest.mock import patch

import psutil
import torch
from accelerate.utils import patch_environment
from torch import nn
from transformers import PreTrainedModel

# On some CPUs bitsandbytes fetches a kernel too, when trl or peft first imports it. So it is imported here, without.
if find_spec("bitsandbytes") and find_spec("kernels"):
    with patch("kernels.get_kernel", return_value=SimpleNamespace(gemm_4bit_forward=None)):
        import_module("bitsandbytes")


def no_hub_kernels() -> AbstractContextManager[None]:
    """A context in which models load without Hub kernels. Undoing them afterwards would not prevent the download."""
    return patch_environment(USE_HUB_KERNELS="NO")


def use_local_kernels(model: nn.Module) -> None:
    """Take any Hub kernels off a loaded model, wrapped or not, and turn cuDNN attention off for this process."""
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            module.use_kernels = False
    # cuDNN builds a plan for every new shape, and nearly every prompt and crop is a new shape.
    torch.backends.cuda.enable_cudnn_sdp(False)


def free_bytes(device: torch.device) -> int:
    """What this process can count on. The host's memory also has to hold images, and the other ranks."""
    if device.type != "cuda":
        return psutil.virtual_memory().available // (2 * int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]
