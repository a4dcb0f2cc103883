"""Faults that show only over several batches. Every rank sees the same figures, so all stop together."""

import warnings
from collections import Counter
from collections.abc import Mapping

from rtwi_train.core.errors import InputError

PATIENCE = 5  # batches in a row
MAX_SERVER_GAP = 0.5  # nats a token. Rounding gives hundredths


class Watchdog:
    def __init__(self, has_tools: bool) -> None:
        self._has_tools = has_tools
        self._streaks: Counter[str] = Counter()

    def see(self, metrics: Mapping[str, float]) -> None:
        if self._lasts("judge", metrics.get("judge/failure_rate") == 1):
            raise InputError(f"the judge gave no verdict for {PATIENCE} batches. Restore it, then resume")
        if self._lasts("images", metrics["skipped_questions"] == 1):
            raise InputError(
                f"no question of the last {PATIENCE} batches could be asked. Restore the images, then resume"
            )
        if self._lasts("tools", self._has_tools and metrics.get("tools/rate") == 0):
            warnings.warn(
                f"no trace of the last {PATIENCE} batches got a crop. A model that never zooms cannot learn to: "
                "see tools/errors, give it a cold start, or raise tool_weight",
                stacklevel=1,
            )

    def _lasts(self, name: str, happens: bool) -> bool:
        self._streaks[name] = self._streaks[name] + 1 if happens else 0
        return self._streaks[name] == PATIENCE


def check_server_gap(gap: float) -> None:
    if gap > MAX_SERVER_GAP:
        raise InputError(
            f"the vLLM server's log-probabilities differ from the trainer's by {gap:.2f} a token, so it is not "
            "sampling from this model. Were the weights changed after it started?"
        )
