"""The console shows a few figures a step. trainer_state.json and the loggers of `report_to` get them all."""

from typing import Any

from transformers import PrinterCallback, ProgressCallback, Trainer

SHOWN = (
    *(
        "loss",
        "reward",
        "zoom_reward",
        "rewards/correctness/mean",
        "tools/rate",
        "completions/mean_length",
        "kl",
        "grad_norm",
    ),
    *("step_time", "eval_pass@1", "eval_majority", "eval_rtwi", "eval_format_rate", "eval_loss", "epoch"),
)


def shorten_console(trainer: Trainer) -> None:
    """Replaces whichever of its two printing callbacks transformers has added."""
    for stock, brief in ((ProgressCallback, _BriefProgress), (PrinterCallback, _BriefPrinter)):
        if trainer.pop_callback(stock):
            trainer.add_callback(brief)


class _BriefProgress(ProgressCallback):
    def on_log(self, *args: Any, logs: dict[str, float], **_: object) -> None:
        super().on_log(*args, logs=_shown(logs))


class _BriefPrinter(PrinterCallback):
    def on_log(self, *args: Any, logs: dict[str, float], **_: object) -> None:
        super().on_log(*args, logs=_shown(logs))


def _shown(logs: dict[str, float]) -> dict[str, float]:
    """Short entries, such as the run's totals, stay whole."""
    return logs if len(logs) <= 8 else {name: logs[name] for name in SHOWN if name in logs}
