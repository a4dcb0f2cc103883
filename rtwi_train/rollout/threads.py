"""Running the user's code in threads that cannot keep the process from exiting."""

import asyncio
import inspect
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache
from threading import Lock, Thread
from typing import Any


class TimeLimitError(Exception):
    """The user's code was given up on."""


class DaemonThreads(ThreadPoolExecutor):
    """Starts a daemon thread for each call. At exit, Python waits for an ordinary pool's threads, even hung ones."""

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()

        def run() -> None:
            try:
                future.set_result(function(*args, **kwargs))
            except BaseException as error:
                future.set_exception(error)

        Thread(target=run, daemon=True).start()
        return future


THREADS = DaemonThreads()
_MAKING_LOOP = Lock()


def call_within(seconds: float, function: Callable[[], Any]) -> Any:
    """The result of a plain or async function. At the limit, a coroutine is cancelled and a thread is left to run."""
    result = _result_within(seconds, THREADS.submit(function))
    if inspect.iscoroutine(result):
        with _MAKING_LOOP:
            loop = _event_loop(os.getpid())
        return _result_within(seconds, asyncio.run_coroutine_threadsafe(result, loop))
    return result


def _result_within(seconds: float, future: Future[Any]) -> Any:
    if not wait([future], seconds).done:
        future.cancel()
        raise TimeLimitError(f"no result within {seconds:g} seconds")
    return future.result()


@cache
def _event_loop(process_id: int) -> asyncio.AbstractEventLoop:
    """One for each process, forked ones too, so that an async tool can keep its connections between calls."""
    loop = asyncio.new_event_loop()
    loop.set_default_executor(THREADS)
    THREADS.submit(loop.run_forever)
    return loop
