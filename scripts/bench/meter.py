"""What both sides share and are measured by."""

import resource
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import PrinterCallback, TrainerCallback

from bench.workload import Workload, dtype_name
from rtwi_train.models.loading import load_model
from rtwi_train.models.parts import vision_modules

PHASES = ("rollout_vision", "rollout", "update_vision", "update")  # vision: image processor, tower


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def peak_megabytes() -> int:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated() // 10**6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 // 10**6


def lora_model(work: Workload) -> Any:
    """With B not zero, so that every gradient says something."""
    model = load_model(work.model, dtype_name())
    frozen = ("lm_head", *(() if work.train_vision else vision_modules(model)))
    linear = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    targets = [name for name in linear if not name.startswith(frozen)]
    torch.manual_seed(0)
    model = get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules=targets))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=1e-3)
    return model


def shared_options(work: Workload) -> dict[str, Any]:
    return {
        "output_dir": str(work.folder / "run"),
        "learning_rate": 1e-6,
        "max_grad_norm": 0.0,  # clipping would hide a wrong scale from the comparison
        "activation_checkpointing": work.checkpointing,
        "bf16": dtype_name() == "bfloat16",
        "use_cpu": not torch.cuda.is_available(),
        "save_strategy": "no",
        "logging_steps": 1,
        "disable_tqdm": True,
    }


def grpo_options(work: Workload) -> dict[str, Any]:
    return shared_options(work) | {
        "num_generations": work.group_size,
        "max_steps": (1 + work.repeats) * work.iterations,
        "num_iterations": work.iterations,
        "beta": work.beta,
        "scale_rewards": "none",
        "shuffle_dataset": False,
    }


class Meter(TrainerCallback):
    """Seconds by phase, from the end of the first batch's last step to the end of the run."""

    def __init__(self, work: Workload, model: Any) -> None:
        self._work, self._phase, self._since = work, "update", now()
        self._seconds: dict[str, float] = defaultdict(float)
        self._gradient: Any = 0
        for tower in vision_modules(model).values():
            tower.forward = self._as_vision(tower.forward)
        images = type(work.family.processor.image_processor)
        images.__call__ = self._as_vision(images.__call__)

    def _as_vision(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any, **kwargs: Any) -> Any:
            self._enter(self._phase + "_vision")
            result = function(*args, **kwargs)
            self._enter(self._phase.removesuffix("_vision"))
            return result

        return timed

    def as_rollout(self, sample: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any) -> Any:
            self._enter("rollout")
            result = sample(*args)
            self._enter("update")
            return result

        return timed

    def run(self, trainer: Any) -> dict[str, Any]:
        trainer.remove_callback(PrinterCallback)
        trainer.add_callback(self)
        trainer.train()
        return {"seconds": self.seconds(), "peak_mb": peak_megabytes(), "check": self._gradient.numpy()}

    def seconds(self) -> dict[str, float]:
        """For a batch, on average."""
        seconds = {phase: self._seconds[phase] / self._work.repeats for phase in PHASES}
        return {**seconds, "total": sum(seconds.values())}

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        if state.global_step >= self._work.iterations:
            self._enter(self._phase)
            self._gradient += torch.cat(
                [each.grad.flatten().float().cpu() for each in model.parameters() if each.requires_grad]
            )
            self._since = now()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._enter("update")
        if state.global_step == self._work.iterations:
            self._seconds.clear()

    def _enter(self, phase: str) -> None:
        moment = now()
        self._seconds[self._phase] += moment - self._since
        self._phase, self._since = phase, moment
