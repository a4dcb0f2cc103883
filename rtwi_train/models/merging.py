"""Folding a LoRA adapter into its base model."""

import os
import shutil
from pathlib import Path

import torch
from peft.tuners.lora import LoraLayer

from rtwi_train.core.errors import InputError
from rtwi_train.core.files import publish
from rtwi_train.core.settings import FILE_NAME, find_settings
from rtwi_train.models.loading import base_model_of, load_adapter, load_family, load_model


@torch.no_grad()
def merge(adapter: str, model: str | None, out: Path, dtype: str) -> float:
    """Returns how large rounding to bfloat16 is beside the adapter's change, as a ratio of norms."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} is not empty; choose another folder")
    base = base_model_of(adapter)
    name = model or base
    family = load_family(name)
    adapted = load_adapter(load_model(name, "float32"), adapter)
    layers = [module for module in adapted.modules() if isinstance(module, LoraLayer)]
    change = sum(float(layer.get_delta_weight("default").square().sum()) for layer in layers)
    merged = adapted.merge_and_unload(safe_merge=True)
    weights = (layer.get_base_layer().weight for layer in layers)
    rounding = sum(float((weight - weight.bfloat16()).square().sum()) for weight in weights)
    draft = out.resolve().with_name(f".{out.resolve().name}.{os.getpid()}")
    try:
        merged.to(getattr(torch, dtype)).save_pretrained(draft)
        family.processor.save_pretrained(draft)
        if settings := find_settings(adapter, name):
            shutil.copyfile(settings, draft / FILE_NAME)
        publish(draft, out)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return (rounding / change) ** 0.5 if change else 0.0
