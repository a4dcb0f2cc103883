"""What the turn loop needs from whatever samples the tokens."""

from typing import Protocol

from rtwi_train.backends.sampling import Sample, Watch
from rtwi_train.rollout.episode import Episode


class Engine(Protocol):
    """A turn ends with a stop token, at its episode's limit, or when its watch says so."""

    batch_size: int

    @property
    def room(self) -> int:
        """How many more traces can start now."""

    def submit(self, episode: Episode, watch: Watch | None) -> None:
        """Start the episode's next turn. An episode that is not submitted again before the next `collect` is over."""

    def collect(self) -> list[tuple[Episode, Sample]]:
        """Wait until a turn ends, and return all that have."""

    def close(self) -> None:
        """Abandon whatever is still running."""
