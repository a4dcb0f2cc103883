"""The hook for what follows an answer. Its one use is think-answer cycles, which any settings may ask for."""

import random
from collections.abc import Callable
from dataclasses import dataclass

from rtwi_train.core.settings import Settings
from rtwi_train.core.trace import Trace
from rtwi_train.grading import extract_answer

AGAIN, OOPS = "<again>", "Oops.\n"
INSTRUCTION = f"If you are unsure of your answer, write {AGAIN} after it, and you may think again."
FOLLOW_UP = "Check your answer, and give it again."


class Dialogue:
    """As it stands, the first turn without a call ends the trace."""

    @property
    def instruction(self) -> str:
        """Added to the system prompt."""
        return ""

    def follow_up(self, trace: Trace, reply: str) -> str | None:
        """The user's message after a reply that made no call; None to end the trace."""
        return None

    def aborts(self, trace: Trace, reply: str) -> bool:
        """Whether a trace that would get a follow-up is cut off instead."""
        return False

    def demonstration(self, replies: list[str], guess: Callable[[], str], rng: random.Random) -> list[str]:
        """What a cold start teaches, given the replies that lead straight to the right answer."""
        return replies


@dataclass(frozen=True)
class Cycles(Dialogue):
    """A cycle is the turns up to one without a call, which may ask for another cycle."""

    min_cycles: int
    max_cycles: int

    @property
    def instruction(self) -> str:
        return INSTRUCTION if self.max_cycles > self.min_cycles else ""

    def follow_up(self, trace: Trace, reply: str) -> str | None:
        asks = reply.rstrip().endswith(AGAIN) and extract_answer(reply)
        return FOLLOW_UP if trace.cycles < max(self.min_cycles, self.max_cycles if asks else 1) else None

    def demonstration(self, replies: list[str], guess: Callable[[], str], rng: random.Random) -> list[str]:
        """Up to two cycles come first. Each is a guess, or the right replies once more."""
        earlier, opening = [], ""
        for _ in range(rng.randrange(min(self.max_cycles, 3))):
            guessed = guess()
            cycle = [guessed] if rng.random() < 0.5 else replies
            earlier += [opening + cycle[0], *cycle[1:]]
            earlier[-1] += AGAIN
            opening = "" if cycle[-1] == replies[-1] else OOPS
        return [*earlier, opening + replies[0], *replies[1:]]


def dialogue_for(settings: Settings) -> Dialogue:
    cycles = settings.min_cycles, settings.max_cycles
    return Cycles(*cycles) if max(cycles) > 1 else Dialogue()
