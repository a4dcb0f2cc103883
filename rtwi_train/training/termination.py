"""SIGTERM and Ctrl-C as a request to stop, which the run meets where it safely can."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from rtwi_train.core.errors import Terminated

ECHO_SECONDS = 2.0  # a launcher repeats the signal that the terminal has already sent; that is no second Ctrl-C


class Termination:
    """Whether this process was asked to stop."""

    def __init__(self) -> None:
        self.requested = self._at_once = False
        self._signal, self._time = int(signal.SIGTERM), 0.0

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Inside, the signals set `requested`. A later Ctrl-C raises KeyboardInterrupt."""
        self.requested = False
        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():  # no other thread may set handlers
                for number in (signal.SIGTERM, signal.SIGINT):
                    stack.callback(signal.signal, number, signal.signal(number, self._request))
            try:
                yield
            except Terminated as stop:
                stop.code = 128 + self._signal
                raise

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

    def _request(self, number: int, _: object) -> None:
        if not self.requested:
            self.requested, self._signal, self._time = True, number, time.monotonic()
            if number == signal.SIGINT:  # print() is not safe in a signal handler
                os.write(2, b"\nSaving the last finished step. Press Ctrl-C again to exit without it.\n")
        elif number == signal.SIGINT and time.monotonic() - self._time > ECHO_SECONDS:
            raise KeyboardInterrupt
        if self._at_once:
            self._at_once = False
            raise Terminated
