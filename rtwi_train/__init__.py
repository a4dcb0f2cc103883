"""Teach vision-language models to think with images."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from rtwi_train.core.errors import InputError
from rtwi_train.core.question import Question
from rtwi_train.core.trace import Trace
from rtwi_train.grading import grade

if TYPE_CHECKING:
    from rtwi_train.inference.reasoner import Reasoner
    from rtwi_train.rtap.config import RTAPConfig
    from rtwi_train.rtap.trainer import RTAPTrainer
    from rtwi_train.training.config import ColdStartConfig, RTWIConfig
    from rtwi_train.training.grpo import RTWITrainer
    from rtwi_train.training.sft import ColdStartTrainer

__all__ = [
    "ColdStartConfig",
    "ColdStartTrainer",
    "InputError",
    "Question",
    "RTAPConfig",
    "RTAPTrainer",
    "RTWIConfig",
    "RTWITrainer",
    "Reasoner",
    "Trace",
    "grade",
]

# By default torch's idle threads spin for milliseconds. When other work shares their cores, they then keep the thread
# that they wait for from running, and a step takes tens of times as long. This must be set before torch is imported.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "2000")

# These load torch, so they are imported on first use.
_LAZY = {
    "ColdStartConfig": "training.config",
    "RTWIConfig": "training.config",
    "RTWITrainer": "training.grpo",
    "ColdStartTrainer": "training.sft",
    "RTAPConfig": "rtap.config",
    "RTAPTrainer": "rtap.trainer",
    "Reasoner": "inference.reasoner",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"rtwi_train.{_LAZY[name]}"), name)
