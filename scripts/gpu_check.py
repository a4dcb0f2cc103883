"""Checks accuracy, memory and speed on one GPU, and prints a table for docs/performance.md.

The models have random weights, and take 23 GB in the temporary folder (TMPDIR). The exit status is 1 if a check fails.
"""

import argparse
import multiprocessing
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from bench.server import why_not_colocated
from bench_step import TOLERANCES, in_fresh_process, measure, option_parser, prepare_processes, workload

if TYPE_CHECKING:
    from bench.workload import Workload

TINY = "--model tiny --sides 96 --crop 64 --group-size 2 --turn-tokens 30 --micro-batch 2"
LONG_TRACES = "--questions 4 --turns 1 --turn-tokens 512"
PASSED, FAILED, MISSED, SKIPPED = "ok", "FAILED", "below target", "skipped"


class Row(NamedTuple):
    name: str
    measured: str
    wanted: str
    result: str


class Check(NamedTuple):
    name: str
    rows: Callable[["Workload", argparse.Namespace], list[Row]]
    options: str  # of bench_step.py
    seconds: float  # it is stopped after this long, and what earlier checks have left of theirs


def accuracy(work: "Workload", args: argparse.Namespace) -> list[Row]:
    """Rounding sets the limits: three times the error of a plain pass in the same precision."""
    errors = in_fresh_process("plain.errors", work)

    def row(name: str, error: float, plain_error: float) -> Row:
        limit = max(3 * plain_error, 1e-4)
        return Row(name, f"{error:.1e}", f"at most {limit:.1e}", PASSED if error <= limit else FAILED)

    return [
        row("sampler's log-probabilities against a plain pass", errors["logprobs"], errors["plain_logprobs"]),
        row("trainer's log-probabilities against the sampler's", errors["sampler_gap"], errors["plain_logprobs"]),
        row("gradient against a plain pass", errors["gradient"], errors["plain_gradient"]),
    ]


def memory(work: "Workload", args: argparse.Namespace) -> list[Row]:
    peak = measure(work, args)["ours"]["peak_mb"] / 1000
    return [Row("peak of a step", f"{peak:.1f} GB", "at most 80 GB", PASSED if peak <= 80 else FAILED)]


def speed(work: "Workload", args: argparse.Namespace) -> list[Row]:
    return _step_rows(measure(work, args), "stock trl's", 4)


def against_vllm(work: "Workload", args: argparse.Namespace) -> list[Row]:
    """Its traces are long and their prompts short, so nearly all sampling is decoding."""
    step, decoding = "trl's with colocated vLLM", "decoding against vLLM's"
    if reason := why_not_colocated():
        return [Row(f"a step against {step}", reason, "2x", SKIPPED), Row(decoding, reason, "70%", SKIPPED)]
    line = measure(work, args)
    ours, vllm = (line["tokens_a_second"][side] for side in ("ours", "vllm"))
    measured = f"{ours / vllm:.0%} ({ours:,.0f} tokens a second against {vllm:,.0f})"
    return [*_step_rows(line, step, 2), Row(decoding, measured, "70%", PASSED if ours >= 0.7 * vllm else MISSED)]


def _step_rows(line: dict[str, Any], baseline: str, target: int) -> list[Row]:
    ours, stock = (line[side]["seconds"]["total"] for side in ("ours", "stock"))
    measured = f"{line['speedup']:.1f}x ({ours:.1f} s against {stock:.1f} s); update {line['update_speedup']:.1f}x"
    tolerance = f"at most {TOLERANCES[line['dtype']]:.1e}"
    return [
        Row(f"a step against {baseline}", measured, f"{target}x", PASSED if line["speedup"] >= target else MISSED),
        Row(
            f"gradient against {baseline}", f"{line['difference']:.1e}", tolerance, PASSED if line["agree"] else FAILED
        ),
    ]


# The time limits add up to less than ten minutes.
CHECKS = [
    Check("Accuracy", accuracy, "--model 2b --sides 1024 --group-size 4 --turns 3 --turn-tokens 64 --uneven", 110),
    Check("Memory", memory, "--model 8b --sides 2048 --group-size 16 --turns 4 --ours-only", 150),
    Check("Speed", speed, "--model 2b --sides 2048", 160),
    Check("vLLM", against_vllm, f"--model 2b --sides 1024 {LONG_TRACES} --micro-batch 8 --vllm colocate", 150),
]


def main() -> None:
    parser = argparse.ArgumentParser(prog="gpu_check.sh", description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="try the script itself on a tiny model, GPU or not")
    tiny = parser.parse_args().tiny
    prepare_processes(ranks=1)
    on_gpu = torch.cuda.is_available()
    if not tiny and not (on_gpu and torch.cuda.is_bf16_supported(including_emulation=False)):
        parser.error("torch sees no CUDA GPU with bfloat16. To try the script without one, pass --tiny")
    from bench.workload import dtype_name

    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "trl", "peft"))
    heading = f"{torch.cuda.get_device_name() if on_gpu else 'CPU'}, {dtype_name()}; {versions}"
    rows, deadline = [], time.monotonic()
    with tempfile.TemporaryDirectory() as root:
        for check in CHECKS:
            deadline = max(deadline, time.monotonic()) + check.seconds
            rows += run_check(check._replace(seconds=round(deadline - time.monotonic(), 1)), tiny, Path(root))
    print(f"{heading}\n\n{markdown(rows)}")
    sys.exit(any(row.result == FAILED for row in rows))


def run_check(check: Check, tiny: bool, root: Path) -> list[Row]:
    """Its work runs in other processes, so an error, a crash or a hang costs only this check's rows."""
    args = option_parser().parse_args(f"{check.options} --no-floors {TINY if tiny else ''}".split())
    title = f"{check.name} ({args.model}, {args.sides[0]} px, G = {args.group_size}, {args.turns} turns)"
    print(f"{title}: up to {check.seconds:g} s", file=sys.stderr)
    try:
        with time_limit(check.seconds):
            rows = check.rows(workload(args, args.sides[0], root), args)
    except Exception as error:
        traceback.print_exc()
        reason = " ".join(f"{type(error).__name__}: {error}".replace("|", " ").split())
        return [Row(title, reason[:120], "", FAILED)]
    return [row._replace(name=f"{title}: {row.name}") for row in rows]


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """When the time is up, kill this process's workers, which frees the GPU, and raise TimeoutError."""

    def stop(*_: object) -> None:
        for worker in multiprocessing.active_children():
            worker.kill()
        raise TimeoutError(f"stopped after {seconds:g} s")

    previous = signal.signal(signal.SIGALRM, stop)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def markdown(rows: list[Row]) -> str:
    lines = [("Check", "Measured", "Wanted", "Result"), ("---",) * 4, *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


if __name__ == "__main__":
    main()
