"""Where a method such as R-TAP attaches to a trainer."""

from pathlib import Path

from transformers import TrainerCallback

from rtwi_train.rollout.episode import Group


class Hook(TrainerCallback):
    """A transformers callback with a few more events. Give it to a trainer as any other."""

    runs_the_model = False  # in `on_graded`. Under ZeRO-3 the weights are then gathered even if vLLM samples
    has_chosen_the_result = False  # as the state's best checkpoint, which no later evaluation may then replace

    def on_graded(self, groups: list[Group]) -> None:
        """Before the rewards. Dynamic sampling may repeat it on some ranks, so it must not talk to other ranks."""

    def on_batch(self, groups: list[Group]) -> None:
        """With the groups that the next updates learn from, on all ranks together."""

    def on_load(self, checkpoint: Path | None) -> None:
        """Before training, with the checkpoint that it resumes from."""

    def on_write(self, folder: Path) -> None:
        """On the rank that saves: add files to a model or checkpoint before it gets its name."""

    def checkpoints_to_keep(self) -> list[int]:
        """The steps of those that save_total_limit must spare, beside the best."""
        return []
