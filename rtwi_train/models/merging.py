"""Folding a LoRA adapter into its base model."""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from peft.tuners.lora import LoraLayer
from torch import nn

from rtwi_train.core.errors import InputError
from rtwi_train.core.files import publish
from rtwi_train.core.settings import FILE_NAME, find_settings
from rtwi_train.models.loading import base_model_of, load_adapter, load_family, load_model


@torch.no_grad()
def merge(adapter: str, model: str | None, out: Path, dtype: str) -> float:
    """Saves the merged model in `out`, a new or empty folder.

    Returns how large rounding to bfloat16 is beside the adapter's change, as a ratio of norms.
    """
    _refuse_contents(out)
    base = base_model_of(adapter)
    name = model or base
    family = load_family(name)
    adapted = load_adapter(load_model(name, "float32"), adapter)
    layers = [module for module in adapted.modules() if isinstance(module, LoraLayer)]
    change = sum(float(layer.get_delta_weight("default").square().sum()) for layer in layers)
    merged = adapted.merge_and_unload(safe_merge=True)
    weights = (layer.get_base_layer().weight for layer in layers)
    rounding = sum(float((weight - weight.bfloat16()).square().sum()) for weight in weights)
    if merged.config.model_type == "qwen3_vl_moe":
        _transpose_experts(merged)
    out.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".merging-", dir=out) as draft:
        merged.to(getattr(torch, dtype)).save_pretrained(draft)
        family.processor.save_pretrained(draft)
        if settings := find_settings(adapter, name):
            shutil.copyfile(settings, Path(draft, FILE_NAME))
        _refuse_contents(out)  # the user may have put something there meanwhile
        for path in sorted(Path(draft).iterdir(), key=lambda path: path.name == "config.json"):
            publish(path, out / path.name)  # the config goes last: without it, nothing loads half a model
    return (rounding / change) ** 0.5 if change else 0.0


def _transpose_experts(model: nn.Module) -> None:
    """Back to the layout of Qwen's files, which vLLM expects. transformers turns them on loading, but not on saving."""
    for name, weight in model.named_parameters():
        if ".experts." in name and weight.size(1) != weight.size(2):  # it leaves square ones alone
            weight.data = weight.data.mT.contiguous()


def _refuse_contents(out: Path) -> None:
    if out.exists() and (not out.is_dir() or any(not path.name.startswith(".merging-") for path in out.iterdir())):
        raise InputError(f"{out} is not empty; choose another folder")
