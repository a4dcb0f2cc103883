"""The figures of `sample_ahead` and of balancing ranks, without a GPU. The servers are the tests' stand-in.

python scripts/measure_overlap.py speed | balance | learning FOLDER SEED...
"""

import math
import random
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from statistics import fmean, median
from tempfile import TemporaryDirectory
from typing import Any

from transformers import PrinterCallback

from rtwi_train import RTWIConfig, RTWITrainer
from rtwi_train.backends.base import Continuation, Engine
from rtwi_train.backends.shared_prefix.backend import SharedPrefixBackend
from rtwi_train.backends.shared_prefix.packing import split_by_tokens
from rtwi_train.core.sampling import Sampling
from rtwi_train.data import load_questions
from rtwi_train.demo.tiny import tiny_qwen3_vl
from rtwi_train.demo.toy import SETTINGS, Toy
from rtwi_train.models.segment import Segment
from rtwi_train.training.balancing import PASS_OVERHEAD, duration
from rtwi_train.training.passes import BUDGETS

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
from vllm_stand_in import StandIn

QUIET: dict[str, Any] = {"logging_steps": 1, "disable_tqdm": True, "trace_steps": 0, "save_strategy": "no"}
LEARNING_STEPS = 100


class Waiting(StandIn):
    """Its sampling is a wait. It then gives random tokens, as a model that was never trained does."""

    seconds = 0.0

    def load(self, folder: str) -> object:
        return folder

    def chunks(self, request: dict[str, Any], model: object, images: list[Any]) -> Iterator[dict[str, Any]]:
        logprob = {"logprob": -math.log(len(self.processor.tokenizer))}
        drawn = random.choices(range(50, 200), k=request["sampling_params"]["max_tokens"])
        tokens = [{"token_id": token, **logprob, "top_logprobs": [logprob] * 21} for token in drawn]
        yield {"prompt_token_ids": self.read(request, images)[0], "choices": [{"logprobs": {"content": tokens[:1]}}]}
        time.sleep(self.seconds)  # after the first token, for which the group's other traces wait
        yield {"choices": [{"logprobs": {"content": tokens[1:]}}]}


def trained(server: StandIn, local_engine: bool = False, **options: Any) -> RTWITrainer:
    """With `local_engine`, the server's copy of the model samples in batches, which is far faster than its streams."""
    with TemporaryDirectory() as out:
        args = RTWIConfig(out, use_vllm=True, vllm_server_base_url=server.url, **options | QUIET)
        trainer = RTWITrainer(args=args)
        trainer.remove_callback(PrinterCallback)

        def engine(sampling: Sampling, batch_size: int) -> Engine:
            *_, latest = server.models.values()
            return SharedPrefixBackend(latest.eval(), family).engine(sampling, batch_size)

        if local_engine:
            family: Any = trainer.backend.family
            trainer.sampler = replace(trainer.sampler, new_engine=engine)
        trainer.train()
    return trainer


def logged(trainer: RTWITrainer, name: str) -> list[float]:
    return [entry[name] for entry in trainer.state.log_history if name in entry]


def speed() -> None:
    """The wait is as long as a step without one. So a step that overlaps nothing takes twice that."""
    with TemporaryDirectory() as folder:
        model, processor = tiny_qwen3_vl(["What is it?"])
        model.config.text_config.num_hidden_layers, model.config.text_config.intermediate_size = 4, 2048
        model.config.text_config.initializer_range = 0.002
        for part in (type(model)(model.config), processor):
            part.save_pretrained(folder)
        options = {**SETTINGS, "model_name_or_path": folder, "data": "signs:size=640,count=64", "max_steps": 7}
        options |= {"max_turn_tokens": 96, "per_device_train_batch_size": 16, "reward_terms": [odd]}
        server = Waiting(folder)
        server.seconds = median(logged(trained(server, **options), "step_time")[1:])
        in_turn, ahead = (
            median(logged(trained(server, sample_ahead=ahead, **options), "step_time")[1:-1]) for ahead in (False, True)
        )
    print(f"Wait {server.seconds:.2f} s. A step: in turn {in_turn:.2f} s, ahead {ahead:.2f} s, {in_turn / ahead:.2f}x")


def odd(group: list[Any]) -> list[float]:
    return [trace.idx % 2 for trace in group]


def learning(folder: Path, seeds: list[int]) -> None:
    """The demo's task, with a frozen vision tower. Both runs of a seed get the same questions and first weights."""
    toy = Toy("signs", cold_start_steps=400, grpo_steps=LEARNING_STEPS)
    if not folder.exists():
        toy.cold_start(folder, 0)
    server = StandIn(str(folder.resolve()))
    for seed, ahead in ((seed, ahead) for seed in seeds for ahead in (False, True)):
        options = toy.grpo_options(folder.resolve(), seed) | {"train_vision": False, "sample_ahead": ahead}
        trainer = trained(server, local_engine=True, **options)
        sampler = replace(trainer.sampler, new_engine=trainer.backend.engine)
        trainer.model.eval()
        groups = list(sampler.sample(load_questions(toy.test_data(300, seed)), 4))
        for group in groups:
            trainer.reward.assign([row.trace for row in group])
        test = fmean((row.trace.rewards or {})["correctness"] for group in groups for row in group)
        curve, gap = logged(trainer, "rewards/correctness/mean"), fmean(logged(trainer, "sampler_gap/mean"))
        print(
            f"seed {seed}, sample_ahead {ahead}: right in the first 10 steps {fmean(curve[:10]):.1%}, "
            f"in the last 25 {fmean(curve[-25:]):.1%}, on unseen scenes {test:.1%}; sampler gap {gap:.4f}",
            flush=True,
        )


def balance(batches: int = 50) -> None:
    """Counts tokens for the shipped Qwen configs' batch: 4 groups of 16 a rank, and a third without an advantage."""
    rng = random.Random(0)

    def group() -> list[Continuation]:
        prompt, typical = Segment([0] * rng.randint(500, 2000)), rng.lognormvariate(math.log(600), 0.7)
        lengths = [min(round(typical * rng.lognormvariate(0, 0.7)), 8192) for _ in range(16)]
        return [Continuation(prompt, Segment([0] * length)) for length in lengths] if rng.random() > 1 / 3 else []

    def sizes(rows: list[Continuation], budget: float) -> list[int]:
        parts = split_by_tokens(rows, math.ceil(16384 * budget))
        tokens = (sum(map(len, {row.prompt for row in part} | {row.suffix for row in part})) for part in parts)
        return sorted(tokens, reverse=True)

    for count in (2, 8):
        before = after = even = 0.0
        for _ in range(batches):
            ranks = [[row for _ in range(4) for row in group()] for _ in range(count)]
            ways = [[sizes(rows, budget) for rows in ranks] for budget in BUDGETS]
            before += sum(PASS_OVERHEAD + max(passes) for passes in zip_longest(*ways[0], fillvalue=0))
            after += min(map(duration, ways))
            even += sum(PASS_OVERHEAD + size for of_rank in ways[0] for size in of_rank) / count
        print(f"{count} ranks: an update takes {before / even:.2f}x an even share, and balanced {after / even:.2f}x")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["speed"]:
            speed()
        case ["balance"]:
            balance()
        case ["learning", folder, *seeds]:
            learning(Path(folder), [*map(int, seeds)])
        case _:
            sys.exit(__doc__)
