"""python -m pretend_gpu.cases LEARNER MODELS [CASE ...]: runs each case, and writes what it saw to results.json.

LEARNER is the folder of the `learner` fixture, and MODELS holds those of `folders`.
"""

# ruff: noqa: E402
from pretend_gpu.patches import install

install()

import json
import sys
import traceback
from collections import Counter
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
from peft import LoraConfig, get_peft_model
from torch.nn.modules.module import register_module_forward_pre_hook
from transformers import AutoModelForImageTextToText

import tiny
from pretend_gpu.tensors import counting
from rtwi_train import ColdStartConfig, ColdStartTrainer, Reasoner, RTAPConfig, RTAPTrainer, RTWIConfig, RTWITrainer
from rtwi_train.backends.shared_prefix.decoding import Decoder, Mode
from rtwi_train.backends.shared_prefix.paged_attention import FlashAttention
from rtwi_train.cli import main
from rtwi_train.core.trace_files import read_traces
from rtwi_train.models.loading import load_family, load_model

LEARNER, MODELS = map(Path, sys.argv[1:3])
MODEL, QUESTIONS = str(LEARNER / "model"), str(LEARNER / "questions.jsonl")
# The device, precision, optimizer and checkpointing are left to their defaults.
RUN = {"data": QUESTIONS, "max_steps": 1, "logging_steps": 1, "save_strategy": "no", "disable_tqdm": True}
GROUP = {"num_generations": 4, "per_device_train_batch_size": 4}


def train(trainer):
    before = tiny.trainable(trainer.model)
    trainer.train()
    trainer.save_model()
    return {
        "device": trainer.model.device.type,
        "changed": any(not value.equal(before[name]) for name, value in tiny.trainable(trainer.model).items()),
        "log": {name: value for entry in trainer.state.log_history for name, value in entry.items()},
    }


def grpo(out, model=MODEL, **options):
    return train(RTWITrainer(model, RTWIConfig(output_dir=out, **RUN | GROUP | options), reward_terms=[tiny.variety]))


def other_family(name, out):
    return grpo(out, str(MODELS / name), **tiny.SETTINGS, max_turn_tokens=4)


def users_model(out):
    """Loaded on the CPU with transformers' defaults. Its kernels would be fetched once it is on the GPU."""
    return grpo(out, AutoModelForImageTextToText.from_pretrained(MODEL, dtype="bfloat16"))


def users_kernelised_peft_model(out):
    """Loaded onto the GPU while online, so that each layer that has a Hub kernel got one."""

    def download(repository, layer):
        return type("Kernel", (torch.nn.Module,), {"forward": layer.forward})

    with patch("kernels._internals.layer.layer._get_layer_memoize", download):
        model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype="bfloat16", device_map="cuda")
    assert any("forward" in vars(module) for module in model.modules())
    return grpo(out, get_peft_model(model, LoraConfig(target_modules=["q_proj", "v_proj"])))


def cold_start(out):
    return train(ColdStartTrainer(MODEL, ColdStartConfig(output_dir=out, **RUN, per_device_train_batch_size=2)))


def rtap(out):
    args = RTAPConfig(output_dir=out, **RUN, **GROUP, confidence_pretraining_steps=1)
    return train(RTAPTrainer(MODEL, args, reward_terms=[tiny.variety]))


def evaluate(out):
    """Of the adapter that the first case trained."""
    main(["eval", "--adapter", "lora", "--data", QUESTIONS, "--limit", "1", "--budget", "4", "--out", out])
    traces = read_traces(Path(out, "traces.jsonl"))
    return {"traces": [{"turns": len(trace.turns), "answer": trace.answer} for trace in traces]}


def ask(out):
    answer = Reasoner(MODEL, budget=4, warmup=2).ask(LEARNER / "q0.png", "What is it?")
    return {"answer": answer.answer}


def decoding(out):
    """Four rows decode 160 tokens each, on the default path and then on the reference path."""
    family = load_family(MODEL)
    environment = tiny.Environment.load(family, None, (), {"max_turn_tokens": 200, "max_completion_length": 200})
    backend = tiny.SharedPrefixBackend(load_model(MODEL, "bfloat16").to("cuda").requires_grad_(False), family)
    run, bursts = Decoder.run, []

    def counted(decoder, burst):
        with counting() as counts:
            tokens, measures = run(decoder, burst)
        bursts.append({"steps": len(tokens), **{name: kinds.total() for name, kinds in vars(counts).items()}})
        return tokens, measures

    def logprobs():
        with tiny.forced(family, lambda idx: [(f"{idx}z" * 80)[:159]]), counting() as counts:
            groups = tiny.sample(backend, environment, tiny.questions(2), 2)
        return [value for group in groups for row in group for value in row.trace.logprob], counts.transfers.total()

    with patch.object(Decoder, "run", counted):
        fast, elsewhere = logprobs()
    failed = list(map(str, backend.failed_modes))
    backend.failed_modes |= {Mode(FlashAttention, compiled) for compiled in (False, True)}
    return {"bursts": bursts, "elsewhere": elsewhere, "failed": failed, "fast": fast, "reference": logprobs()[0]}


def recurrent_turns(out):
    """Qwen3.5's states under a graph, over turns that end inside a burst; then the update's view of the same tokens."""
    args = RTWIConfig(output_dir=out, **RUN | GROUP | tiny.SETTINGS)
    trainer = RTWITrainer(str(MODELS / "qwen35"), args, reward_terms=[tiny.variety])
    with tiny.forced(trainer.environment.family):
        return train(trainer)


def planted_bug(out):
    """A layer multiplies by a tensor that is left on the CPU, which no test on a CPU would notice."""
    model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype="bfloat16")
    norm, gain = model.model.visual.merger.norm, torch.ones(model.config.vision_config.hidden_size)
    norm.register_forward_hook(lambda module, inputs, output: output * gain)
    return grpo(out, model)


def known_counts(out):
    matrix = torch.ones(2, 2).to("cuda")
    return {"values": (matrix @ matrix.T + 1 + 1).view(-1).tolist()}


CASES = {
    "lora": partial(grpo, beta=0.1, eval_data=QUESTIONS, eval_limit=1, eval_budget=2, save_strategy="steps"),
    "full": partial(grpo, use_peft=False, train_vision=True),
    "reference_model": partial(grpo, use_peft=False, beta=0.1),
    "users_model": users_model,
    "users_kernelised_peft_model": users_kernelised_peft_model,
    "qwen25": partial(other_family, "qwen25"),
    "smol": partial(other_family, "smol"),
    "qwen35": recurrent_turns,
    "cold_start": cold_start,
    "rtap": rtap,
    "eval": evaluate,
    "ask": ask,
    "decoding": decoding,
    "planted_bug": planted_bug,
    "known_counts": known_counts,
}


def observe(name):
    """The case's result or error, with its operations, its transfers, and how often each class of module was called."""
    calls = Counter()
    torch.backends.cuda.enable_cudnn_sdp(True)  # torch's default
    count_calls = register_module_forward_pre_hook(lambda module, _: calls.update([type(module).__name__]))
    with counting() as counts, count_calls:
        try:
            result = CASES[name](name)
        except (Exception, SystemExit):
            result = {"error": traceback.format_exc()}
    return {**result, **vars(counts), "calls": calls, "cudnn_attention": torch.backends.cuda.cudnn_sdp_enabled()}


if __name__ == "__main__":
    Path("results.json").write_text(json.dumps({name: observe(name) for name in sys.argv[3:] or CASES}))
