"""Evaluating formulas in a process of its own, since a response can make sympy run for ever.

It is a plain subprocess: multiprocessing would import the user's script again, or fork a process that holds a GPU.
"""

import atexit
import re
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from functools import cache, lru_cache
from random import Random

CPU_SECONDS = 3  # not wall time, so that a busy machine gives the same verdicts
MEMORY_BYTES = 4 * 2**30
DIGITS = 50
SCALES = (1, -1, 1000, -1000)  # of the values that variables take, so that |x| and |5 - x| differ from x and 5 - x

_COMMAND = r"\\(?:frac|sqrt|binom|div|pi|theta|alpha|beta|lambda|omega|phi|rho|sigma|infty|[lg]e|ln|log|sin|cos|tan)"

_OPERATION = re.compile(r"[*^=<>!]|.\+|[a-z][-/]\d|\d[a-z]?[-/][a-z]\b|^-?\d*[a-z][-/][a-z]$")
# Other signs, a word, a telephone number, a code, and what the parser would drop: the base of 101_2, a transpose.
_NOT_ALGEBRA = re.compile(r"[^a-zA-Z0-9 .+*/^(){}\[\]|!=<>_-]|[a-zA-Z]{3}|\d \d|(?<![\d.])0\d|\d_|\^\{?T|^[a-zA-Z]+!$")
_LOCK = threading.Lock()


def is_formula(text: str) -> bool:
    """The parser reads anything as algebra, B12 as 12B and 3-1 as 2-0, so it may only see what is plainly a formula."""
    bare = re.sub(_COMMAND + "(?![a-z])", "*", text)
    return bool(_OPERATION.search(bare)) and not _NOT_ALGEBRA.search(bare)


@lru_cache(maxsize=65536)
def evaluate(latex: str) -> str | None:
    """A formula's value to 50 digits, or its values at fixed points: equivalent formulas give the same text.

    None if it cannot be read, or takes too much time or memory.
    """
    with _LOCK:
        if _worker().poll() is not None:
            _worker.cache_clear()
        worker = _worker()
        assert worker.stdin and worker.stdout
        print(latex, file=worker.stdin, flush=True)
        for reply in worker.stdout:
            asked, _, value = reply.rpartition("\t")
            if asked == latex:  # else it is the reply to a call that Ctrl-C interrupted
                return value.strip() or None
        worker.communicate()  # its timer ended it
        return None


@cache
def _worker() -> subprocess.Popen[str]:
    # -P keeps this folder, and the user's, off the import path.
    worker = subprocess.Popen(
        [sys.executable, "-P", __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )
    atexit.register(worker.kill)
    if not worker.stdout or worker.stdout.readline() != "ready\n":
        raise RuntimeError("math-verify's parser did not start, so formulas cannot be graded")
    return worker


def _values(latex: str) -> str:
    import sympy
    from latex2sympy2_extended.latex2sympy2 import ConversionConfig, latex2sympy

    # The parser adds two numbers that stand side by side, so 2(3) would be 5. Only a mixed number is a sum.
    latex = re.sub(r"(?<![\d.^_])(\d+) ?(\\frac\{\d+\}\{\d+\})", r"(\1+\2)", latex)
    latex = re.sub(r"((?<![_^])\d|\)) ?(?=\(|\\frac)", r"\1*", latex)
    formula = latex2sympy(latex, conversion_config=ConversionConfig(lowercase_symbols=False))
    relation = getattr(formula, "rel_op", "")
    if relation:
        larger_first = relation.startswith(">")
        formula = formula.rhs - formula.lhs if larger_first else formula.lhs - formula.rhs
    formula = formula.xreplace({number: sympy.Rational(str(number)) for number in formula.atoms(sympy.Float)})
    values = [
        formula.xreplace({x: scale * sympy.Rational(Random(f"{x}{scale}").random()) for x in formula.free_symbols})
        for scale in (SCALES if formula.free_symbols else [1])
    ]
    if relation:  # it stays the same when multiplied by a number; an inequality, by a positive one
        values = [value / (values[0] if relation == "==" else abs(values[0])) for value in values[1:]]
    parts = [part for value in values for part in sympy.N(value, DIGITS + 10).as_real_imag()]
    if not parts or not all(part.is_Number and part is not sympy.nan for part in parts):
        return ""
    # A zero that comes from cancellation has no significant digit, which sympy calls not comparable.
    digits = [str(sympy.N(part, DIGITS) if part.is_comparable else 0) for part in parts]
    return " ".join([*digits, relation.replace(">", "<")])


def _serve() -> None:
    import resource

    for stop in (signal.SIGINT, signal.SIGTERM):  # the parent may finish its step; this ends when its input does
        signal.signal(stop, signal.SIG_IGN)
    _values(r"\sqrt{4}")
    with suppress(ValueError):  # a lower limit may be set already
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    print("ready", flush=True)
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)  # its signal ends this process
        latex, value = line.removesuffix("\n"), ""
        with suppress(Exception):  # the parser raises plain exceptions
            value = _values(latex)
        print(latex, value, sep="\t", flush=True)


if __name__ == "__main__":
    _serve()
