"""rtwi-train's side. Only the choice of tokens is forced: they are still drawn and measured."""

import json
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from bench.meter import Meter, grpo_options, lora_model, now, peak_megabytes, shared_options
from bench.workload import Workload
from rtwi_train import ColdStartConfig, ColdStartTrainer, RTWIConfig, RTWITrainer
from rtwi_train.backends.base import Request, Watch
from rtwi_train.cli import main
from rtwi_train.core.trace_files import read_traces
from rtwi_train.rollout.episode import Episode


def grpo(work: Workload, **options: Any) -> dict[str, Any]:
    _force_scripts(work)
    size = work.questions * work.group_size
    options = grpo_options(work) | vars(work.settings) | options
    args = RTWIConfig(**options, per_device_train_batch_size=size, shaping="none")
    meter = Meter(work, model := lora_model(work))
    trainer: Any = RTWITrainer(model, args, work.asked())
    trainer.sample_groups = meter.as_rollout(trainer.sample_groups)
    result = meter.run(trainer)
    gaps = [entry["sampler_gap/mean"] for entry in trainer.state.log_history if "sampler_gap/mean" in entry]
    return {**result, "sampler_gap": gaps[-1]}


def sft(work: Workload) -> dict[str, Any]:
    options = {**shared_options(work), **vars(work.settings), "max_steps": 1 + work.repeats}
    args = ColdStartConfig(**options, per_device_train_batch_size=work.questions)
    args.train_sampling_strategy = "sequential"
    model = lora_model(work)
    return Meter(work, model).run(ColdStartTrainer(model, args, work.asked()))


def evaluation(work: Workload) -> dict[str, Any]:
    """The whole command, from loading the model to writing the report."""
    _force_scripts(work)
    rows = [json.dumps({**vars(each), "image": str(each.image)}) for each in work.asked()[work.batch : -work.batch]]
    (work.folder / "questions.jsonl").write_text("\n".join(rows))
    settings = {**vars(work.settings), "budget": work.group_size, "model": work.model}
    (work.folder / "eval.yaml").write_text(json.dumps(settings))
    started = now()
    main(
        [
            "eval",
            str(work.folder / "eval.yaml"),
            "--data",
            str(work.folder / "questions.jsonl"),
            "--out",
            str(work.folder / "out"),
        ]
    )
    seconds = {"total": (now() - started) / work.repeats}
    traces = sorted(read_traces(work.folder / "out/traces.jsonl"), key=lambda trace: (int(trace.qid), trace.idx))
    return {"seconds": seconds, "peak_mb": peak_megabytes(), "check": np.concatenate([each.logprob for each in traces])}


def _force_scripts(work: Workload) -> None:
    request, script = Episode.request, cache(work.script)

    def forced(episode: Episode, watch: Watch | None = None) -> Request:
        trace = episode.trace
        return replace(request(episode, watch), script=script(int(trace.qid), trace.idx)[len(trace.turns)])

    Episode.request = forced  # type: ignore[method-assign, assignment]
