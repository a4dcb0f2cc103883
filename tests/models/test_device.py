"""tests/integration/test_pretend_gpu.py shows what these settings do on CUDA."""

import os

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForImageTextToText

from rtwi_train.models.device import use_local_kernels
from rtwi_train.models.loading import load_model


def test_our_models_load_without_hub_kernels_and_other_models_are_left_alone(folders, monkeypatch):
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    torch.backends.cuda.enable_cudnn_sdp(True)
    assert not load_model(folders["qwen"], "float32").use_kernels
    assert not torch.backends.cuda.cudnn_sdp_enabled()
    assert "USE_HUB_KERNELS" not in os.environ


def test_kernels_come_off_a_wrapped_model_and_stay_off(folders, monkeypatch):
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    base = AutoModelForImageTextToText.from_pretrained(folders["qwen"])
    norm = base.model.language_model.norm
    norm.forward = lambda states: states  # where the `kernels` library puts a kernel
    model = get_peft_model(base, LoraConfig(target_modules=["q_proj"]))
    assert base.use_kernels
    use_local_kernels(model)
    assert "forward" not in vars(norm)
    assert not model.train().eval().use_kernels
