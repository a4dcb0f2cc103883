"""Starts `rtwi serve`, and times the same requests one at a time and several at once.

python scripts/bench_serve.py --data SOURCE [--requests N] [--at-once N] [options of rtwi serve]
"""

import argparse
import base64
import json
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO
from itertools import cycle, islice
from statistics import median

import httpx

from rtwi_train.cli.options import positive
from rtwi_train.core.question import Question
from rtwi_train.data import load_questions
from rtwi_train.data.images import question_image


def request_body(question: Question, seed: int) -> str:
    """The seed makes both ways sample the same traces."""
    question_image(question).save(file := BytesIO(), "JPEG", quality=95)
    image = {"url": "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()}
    content = [{"type": "image_url", "image_url": image}, {"type": "text", "text": question.question}]
    messages = [{"role": "user", "content": content}]
    return json.dumps({"model": "rtwi", "messages": messages, "options": list(question.options), "seed": seed})


def measure(client: httpx.Client, bodies: list[str], at_once: int) -> float:
    """Requests a second."""

    def sampled_tokens(body: str) -> int:
        return client.post("chat/completions", content=body).raise_for_status().json()["usage"]["completion_tokens"]

    started = time.perf_counter()
    with ThreadPoolExecutor(at_once) as pool:
        tokens = sum(pool.map(sampled_tokens, bodies))
    rate = len(bodies) / (time.perf_counter() - started)
    print(f"{at_once:3} at once: {rate:.2f} requests a second, {tokens:,} tokens in all", flush=True)
    return rate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--data", required=True)
    parser.add_argument("--requests", type=positive, default=64)
    parser.add_argument("--at-once", type=positive, default=16)
    parser.add_argument("--rounds", type=positive, default=3)
    args, options = parser.parse_known_args()
    questions = islice(cycle(load_questions(args.data, unlabelled=True)), args.requests)
    bodies = [request_body(question, seed) for seed, question in enumerate(questions)]
    command = [sys.executable, "-m", "rtwi_train", "serve", *options, "--port", "0"]
    with subprocess.Popen(command, env=os.environ | {"RTWI_API_KEY": ""}, stdout=subprocess.PIPE, text=True) as server:
        try:
            if not server.stdout or not (url := re.search(r"http://\S+/v1", server.stdout.readline())):
                raise SystemExit("the server did not start")
            ThreadPoolExecutor(1).submit(server.stdout.read)  # its log of requests would fill the pipe
            headers = {"Content-Type": "application/json"}
            with httpx.Client(base_url=url[0], headers=headers, timeout=None, trust_env=False) as client:
                print("Warming up")
                measure(client, bodies[: args.at_once], args.at_once)
                print("Measuring")
                rates = [
                    (measure(client, bodies, 1), measure(client, bodies, args.at_once)) for _ in range(args.rounds)
                ]
            print(f"Median gain: {median(together / alone for alone, together in rates):.1f}x")
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
