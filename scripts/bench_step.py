#!/usr/bin/env python
"""Times whole optimizer steps, rollout included, beside stock trl's, and checks that the two updates agree.

Each side runs in a fresh process, on a GPU if there is one. docs/performance.md explains the method.
"""

import argparse
import json
import multiprocessing
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import fields
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from bench.server import MEMORY_SHARE, serving, why_not_colocated
from rtwi_train.backends.vllm.command import free_port
from rtwi_train.cli.options import positive

if TYPE_CHECKING:
    from bench.workload import Workload

WORKS = {"grpo": "grpo", "sft": "sft", "eval": "evaluation"}
NO_FLOORS = ("qwen3_5", "qwen3_5_moe", "qwen3_vl_moe")  # the floors count dense layers with full attention
TOLERANCES = {"float32": 1e-3, "bfloat16": 0.1}  # of the relative difference between the two sides' results


def main() -> None:
    parser = option_parser()
    args = parser.parse_args()
    prepare_processes(args.ranks)
    if args.vllm and (args.work != "grpo" or args.ranks > 1 or args.ours_only):
        parser.error("--vllm compares GRPO steps in one process, so it cannot go with --work, --ranks or --ours-only")
    if args.vllm == "colocate" and (reason := why_not_colocated()):
        parser.error(f"{reason}. To use a server, pass --vllm the Python of vLLM's environment")
    if args.vllm and not find_spec("requests"):
        parser.error("trl's vLLM client needs requests: pip install requests")
    if args.vllm not in (None, "colocate") and not shutil.which(args.vllm):
        parser.error(f"--vllm must be colocate or the Python of vLLM's environment, not {args.vllm}")
    from bench.workload import dtype_name

    agreed = True
    with tempfile.TemporaryDirectory() as root:
        works = [workload(args, side, Path(root)) for side in args.sides]
        server: AbstractContextManager[str | None] = nullcontext()
        if args.vllm not in (None, "colocate"):
            server = serving(args.vllm, works[0].model, dtype_name(), max(work.longest_trace for work in works))
        with server as url:
            for work in works:
                line = {"side": work.side, **measure(work, args, url)}
                agreed &= line.get("agree", True)
                print(json.dumps(line) if args.jsonl else _describe(line), flush=True)
    if not agreed:
        sys.exit("The two sides' results differ, so their times do not compare.")


def prepare_processes(ranks: int) -> None:
    """Call this once, before CUDA is used."""
    os.environ |= {"TRL_EXPERIMENTAL_SILENCE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    if ranks == 1:
        os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    # Each process is forked from one that has only imported, which finds `bench` through the environment alone.
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
    multiprocessing.set_forkserver_preload(["bench.floors", "bench.ours", "bench.plain", "bench.stock_vllm"])


def workload(args: argparse.Namespace, side: int, root: Path) -> "Workload":
    """Writes its images under `root`, and its random model unless that is there already."""
    from bench.workload import SHAPES, Workload

    model = str(root / args.model) if args.model in SHAPES else args.model
    if args.model in SHAPES and not Path(model, "tokenizer.json").exists():  # which is written after the weights
        in_fresh_process("workload.save_random_model", args.model, Path(model))
    chosen = {"model": model, "folder": Path(tempfile.mkdtemp(dir=root)), "side": side}
    given: dict[str, Any] = vars(args) | chosen | {"source_side": args.source_side or side}
    work = Workload(**{item.name: given[item.name] for item in fields(Workload)})
    work.save_images()
    return work


def measure(work: "Workload", args: argparse.Namespace, url: str | None = None) -> dict[str, Any]:
    """Runs each side. The result is a line of --jsonl. `url` is that of the baseline's vLLM server, if it has one."""
    from bench.workload import dtype_name

    dtype, name = dtype_name(), WORKS[args.work]
    ours = in_fresh_process(f"ours.{name}", work, ranks=work.ranks)
    ours_result, line = ours.pop("check"), {"dtype": dtype, "ours": ours}
    is_simple = not (work.beta or work.train_vision or work.iterations > 1 or work.ranks > 1)
    if args.floors and name == "grpo" and is_simple and work.family.config.model_type not in NO_FLOORS:
        ours["floor_seconds"] = in_fresh_process("floors.floor_seconds", work)
    if args.ours_only:
        return line
    size = args.micro_batch or work.questions
    if name == "grpo" and not args.micro_batch:
        size = in_fresh_process("stock.best_micro_batch", work, 1 - MEMORY_SHARE if args.vllm else 1.0)
    if args.vllm:
        stock = in_fresh_process("stock_vllm.grpo", work, size, url)
        line["tokens_a_second"] = sampling_speeds(work.sampled_tokens, ours["seconds"], stock["vllm_seconds"])
    else:
        stock = in_fresh_process(f"stock.{name}", work, size, ranks=work.ranks)
    if name != "evaluation":
        stock["micro_batch"] = size
    agreed = agreement(ours_result, stock.pop("check"), dtype)
    return {**speedups(ours["seconds"], stock["seconds"], name == "grpo"), **line, "stock": stock, **agreed}


def speedups(ours: dict[str, float], stock: dict[str, float], has_rollout: bool) -> dict[str, float]:
    """From each side's seconds by phase."""
    ratios = {"speedup": stock["total"] / ours["total"]}
    if has_rollout:
        # With rollouts on a server, our update has to encode the images itself.
        update = ours["update"] + (ours["update_vision"] or ours["rollout_vision"])
        ratios["update_speedup"] = (stock["update"] + stock["update_vision"]) / update
    return ratios


def sampling_speeds(tokens: float, ours: dict[str, float], vllm_seconds: float) -> dict[str, float]:
    """Tokens a second, with images and prefill. We are charged our whole rollout, and vLLM only its own calls."""
    return {"ours": tokens / (ours["rollout_vision"] + ours["rollout"]), "vllm": tokens / vllm_seconds}


def agreement(ours: np.ndarray, stock: np.ndarray, dtype: str) -> dict[str, float]:
    """Of the two sides' gradients or log-probabilities."""
    difference = float(np.linalg.norm(ours - stock) / np.linalg.norm(stock))
    return {"difference": difference, "agree": difference < TOLERANCES[dtype]}


def _describe(line: dict[str, Any]) -> str:
    rows = [f"{line['side']} px, {line['dtype']}"]
    if "stock" in line:
        update = f"; the update alone {line['update_speedup']:.1f}x" if "update_speedup" in line else ""
        rows[0] += f": {line['speedup']:.1f}x{update}. The results differ by {line['difference']:.0e}"
    for name in ("ours", "stock"):
        if side := line.get(name):
            batch = f", micro-batch {side['micro_batch']}" if "micro_batch" in side else ""
            rows.append(f"  {name}: {_phases(side['seconds'])}; peak {side['peak_mb']:,} MB{batch}")
    if speeds := line.get("tokens_a_second"):
        rows.append(f"  tokens a second: ours {speeds['ours']:,.0f}, vLLM {speeds['vllm']:,.0f}")
    floors = line["ours"].get("floor_seconds")
    return "\n".join(rows + ([f"  floor: {_phases(floors)}"] if floors else []))


def _phases(seconds: dict[str, float]) -> str:
    return ", ".join(f"{phase} {value:.2f} s" for phase, value in seconds.items() if value)


def in_fresh_process(function: str, *arguments: Any, ranks: int = 1) -> Any:
    """What a function of `bench` returns on the first of `ranks` fresh processes."""
    port = free_port()
    # Importing the libraries touches CUDA, which a fork cannot inherit.
    with ProcessPoolExecutor(
        ranks, multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
    ) as pool:
        futures = [pool.submit(_as_rank, function, arguments, rank, ranks, port) for rank in range(ranks)]
        first, *_ = (each.result() for each in futures)
    return first


def _as_rank(function: str, arguments: tuple[Any, ...], rank: int, ranks: int, port: int) -> Any:
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # libraries print, and standard output is for the results
    if ranks > 1:
        places = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, "MASTER_PORT": port}
        os.environ |= {name: str(value) for name, value in places.items()} | {"MASTER_ADDR": "127.0.0.1"}
        torch.set_num_threads(threads := max(torch.get_num_threads() // ranks, 1))
        os.environ["OMP_NUM_THREADS"] = str(threads)
    module, name = function.split(".")
    call: Callable[..., Any] = getattr(import_module(f"bench.{module}"), name)
    return call(*arguments)


def option_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--sides", nargs="+", type=positive, default=[512, 1024, 2048], help="of the overview")
    parser.add_argument("--jsonl", action="store_true", help="print a line of JSON for each side")
    parser.add_argument("--work", choices=WORKS, default="grpo", help="a training step, or `rtwi eval`")
    models = "a random Qwen3-VL (tiny, deep, 2b, 8b), tiny-qwen3.5, a folder or a Hub id"
    parser.add_argument("--model", default="tiny", help=models)
    parser.add_argument("--image", type=Path, help="a photograph, in place of noise")
    for flag, default, text in (
        ("--repeats", 1, "timed batches, after one that warms up"),
        ("--group-size", 8, "traces a question"),
        ("--questions", 1, "in a batch, on each rank"),
        ("--turns", 2, "in a trace; all but the last bring a crop"),
        ("--turn-tokens", 128, "sampled in a turn"),
        ("--crop", 512, "a crop's side"),
        ("--source-side", None, "of the image file, if it is larger than the overview"),
        ("--iterations", 1, "updates on each batch"),
        ("--ranks", 1, "processes, under DDP"),
        ("--micro-batch", None, "the baseline's, in place of a search for its best"),
    ):
        parser.add_argument(flag, type=positive, default=default, help=text)
    lengths = parser.add_mutually_exclusive_group()
    lengths.add_argument("--uneven", action="store_true", help="turns have from a tenth to all of --turn-tokens")
    lengths.add_argument("--long-tail", action="store_true", help="log-normal lengths, with the median --turn-tokens")
    parser.add_argument("--vllm", metavar="HOW", help="trl samples with vLLM: colocate, or the Python to serve it with")
    parser.add_argument("--beta", type=float, default=0.0, help="the KL term's weight")
    parser.add_argument("--train-vision", action="store_true", help="LoRA on the vision tower too")
    parser.add_argument("--checkpointing", action=argparse.BooleanOptionalAction, default=True, help="of activations")
    parser.add_argument("--floors", action=argparse.BooleanOptionalAction, default=True, help="each phase's least time")
    parser.add_argument("--ours-only", action="store_true", help="leave out the baseline")
    return parser


if __name__ == "__main__":
    main()
