"""SIGTERM as a request that the run meets where it safely can."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rtwi_train.core.errors import Terminated


class Termination:
    def __init__(self) -> None:
        self.requested = self._at_once = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():  # only that one gets signals
            yield
            return
        earlier = signal.signal(signal.SIGTERM, self._request)
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, earlier)

    @contextmanager
    def at_once(self) -> Iterator[None]:
        """For long work that changes no weights and runs no collectives: a request interrupts it."""
        self._at_once = True
        try:
            if self.requested:
                raise Terminated
            yield
        finally:
            self._at_once = False

    def _request(self, *_: Any) -> None:
        self.requested = True
        if self._at_once:
            self._at_once = False
            raise Terminated
