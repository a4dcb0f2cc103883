"""Training with little on the screen, for commands that train several times."""

from transformers import ProgressCallback, Trainer

GRPO_FIGURES = {"right": "rewards/correctness/mean", "agreeing": "rewards/zoom_vote/mean", "zoomed": "tools/rate"}


def train_and_save(trainer: Trainer) -> None:
    trainer.remove_callback(ProgressCallback)
    trainer.add_callback(_BriefProgress())
    trainer.train()
    trainer.save_model()


class _BriefProgress(ProgressCallback):
    """A few figures beside the bar, in place of a line of all of them."""

    def on_log(self, *args: object, logs: dict[str, float], **kwargs: object) -> None:
        shown = GRPO_FIGURES if "reward" in logs else {"loss": "loss"}
        if self.training_bar and (figures := {label: f"{logs[n]:.2f}" for label, n in shown.items() if n in logs}):
            self.training_bar.set_postfix(figures)
