"""Times `rtwi vote` beside parsing the same trace file, and reports its peak memory.

python scripts/bench_vote.py [--questions N ...] [--keep DIR]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

TRACES, TOKENS = 32, 1000
PARSE = "import json, sys\nfor line in open(sys.argv[1]): json.loads(line)"


def write_traces(path: Path, questions: int) -> None:
    """In the RTWI authors' format, which has the least to parse. Answers disagree, so that online votes run long."""
    rng = np.random.default_rng(0)
    entropies = [json.dumps(rng.exponential(rng.uniform(0.2, 0.3), TOKENS).round(4).tolist()) for _ in range(500)]
    with path.open("w") as file:
        for qid, idx in np.ndindex(questions, TRACES):
            cut = int(rng.integers(100, TOKENS - 100))
            row = {"qid": qid, "idx": idx, "question": f"Question {qid}", "ground_truth": "A"}
            row |= {"pred_answer": "AABC"[rng.integers(4)], "turn_boundaries": [[0, cut], [cut + 1, TOKENS - 1]]}
            file.write(f'{json.dumps(row)[:-1]}, "entropy": {entropies[rng.integers(len(entropies))]}}}\n')


def measure(*arguments: str | Path) -> tuple[float, float]:
    """Seconds and peak megabytes of a Python process."""
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{arguments} failed")
    return time.perf_counter() - started, usage.ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--questions", type=int, nargs="+", default=[800, 8000])
    parser.add_argument("--keep", type=Path, help="leave the last traces.jsonl in this new folder, for `rtwi report`")
    args = parser.parse_args()
    if args.keep:
        args.keep.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(args.keep or scratch, "traces.jsonl")
        for questions in args.questions:
            write_traces(path, questions)
            parsing, _ = measure("-c", PARSE, path)
            for mode in ("offline", "online"):
                seconds, megabytes = measure("-m", "rtwi_train", "vote", path, "--method", "rtwi", "--mode", mode)
                ratio = f"{seconds / parsing:.2f}x parsing ({parsing:.1f} s)"
                print(f"{questions} questions, {mode}: {seconds:.1f} s, {ratio}, {megabytes:.0f} MB", flush=True)


if __name__ == "__main__":
    main()
