"""Comparing formulas with math-verify, in a process of its own: a response can make sympy run for ever."""

import atexit
import json
import logging
import select
import subprocess
import sys
import threading
from contextlib import suppress
from functools import lru_cache

SECONDS_TO_COMPARE = 3
SECONDS_TO_START = 120
MEMORY_BYTES = 4 * 2**30


class _Worker:
    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        atexit.register(self._stop)

    def compare(self, truth: str, answer: str) -> bool:
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                self._start()
            reply = self._ask(truth, answer, SECONDS_TO_COMPARE)
            if not reply:
                self._stop()
            return reply == b"1"

    def _start(self) -> None:
        pipe = subprocess.PIPE
        # -P keeps this folder, and the user's, off the import path.
        self._process = subprocess.Popen([sys.executable, "-P", __file__], bufsize=0, stdin=pipe, stdout=pipe)
        if self._ask(r"\sqrt{4}", "2", SECONDS_TO_START) != b"1":
            self._stop()
            raise RuntimeError("math-verify did not start, so formulas cannot be graded")

    def _ask(self, truth: str, answer: str, seconds: float) -> bytes:
        assert self._process and self._process.stdin and self._process.stdout
        self._process.stdin.write(json.dumps([truth, answer]).encode() + b"\n")
        ready, _, _ = select.select([self._process.stdout], [], [], seconds)
        return self._process.stdout.read(1) if ready else b""

    def _stop(self) -> None:
        if self._process:
            self._process.kill()
            self._process.communicate()
            self._process = None


_WORKER = _Worker()


@lru_cache(maxsize=65536)
def equivalent(truth: str, answer: str) -> bool:
    """False also when the comparison runs out of time or memory."""
    return _WORKER.compare(truth, answer)


def _serve() -> None:
    import resource
    import signal

    from math_verify import LatexExtractionConfig, parse, verify

    logging.disable()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with suppress(ValueError):  # a lower limit may be set already
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    for line in sys.stdin:
        signal.alarm(SECONDS_TO_START)  # ends this process if its parent was killed in mid-comparison
        # Only the LaTeX parser: the plain-expression one hands its text to Python's eval.
        truth, answer = (
            parse(f"\\boxed{{{text}}}", [LatexExtractionConfig()], "no_fallback", "first_match", parsing_timeout=None)
            for text in json.loads(line)
        )
        print(int(verify(truth, answer, timeout_seconds=None)), end="", flush=True)
        signal.alarm(0)


if __name__ == "__main__":
    _serve()
