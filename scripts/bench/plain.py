"""Our log-probabilities and gradient beside those of a plain pass: transformers' own forward, one trace at a time."""

import numpy as np
import torch
from torch import nn

from bench import ours
from bench.meter import lora_model
from bench.stock import stock_inputs, stock_processor
from bench.workload import Workload, dtype_name
from rtwi_train.core.trace_files import read_traces


def errors(work: Workload) -> dict[str, float]:
    """How far our GRPO step is from a plain pass in float32, and how far a plain pass in our precision is.

    Errors of log-probabilities are means over tokens, and those of gradients are relative. A batch is one question.
    """
    step = ours.grpo(work, learning_rate=1e-30, trace_steps=1)  # the warm-up step must not move the weights
    traces = sorted(read_traces(work.folder / "run/traces/step-000001.jsonl"), key=lambda trace: trace.idx)
    advantages = [trace.advantage or 0.0 for trace in traces]
    model = lora_model(work).to("cuda" if torch.cuda.is_available() else "cpu")
    plain_logprobs, plain_gradient = _plain_pass(work, model, advantages, dtype_name() == "bfloat16")
    exact_logprobs, exact_gradient = _plain_pass(work, model.float(), advantages, False)
    return {
        "logprobs": float(np.abs(np.concatenate([trace.logprob for trace in traces]) - exact_logprobs).mean()),
        "plain_logprobs": float(np.abs(plain_logprobs - exact_logprobs).mean()),
        "sampler_gap": step["sampler_gap"],
        "gradient": float(np.linalg.norm(step["check"] - exact_gradient) / np.linalg.norm(exact_gradient)),
        "plain_gradient": float(np.linalg.norm(plain_gradient - exact_gradient) / np.linalg.norm(exact_gradient)),
    }


def _plain_pass(work: Workload, model: nn.Module, advantages: list[float], bf16: bool) -> tuple[np.ndarray, np.ndarray]:
    """The sampled tokens' log-probabilities, and the gradient of the policy loss averaged over those tokens."""
    processor, episodes, device = stock_processor(work), work.episodes(work.batch), next(model.parameters()).device
    token_count, logprobs = sum(len(episode.sampled) for episode in episodes), []
    model.zero_grad()
    for episode, advantage in zip(episodes, advantages, strict=True):
        inputs = {name: value.to(device) for name, value in stock_inputs(processor, [episode], "right").items()}
        sampled = torch.tensor(episode.sampled, device=device) + len(episode.prompt)
        with torch.autocast(device.type, torch.bfloat16, enabled=bf16):
            logits = model(**inputs, use_cache=False).logits[0, sampled - 1]  # [sampled tokens, vocabulary]
        chosen = logits.float().log_softmax(-1).gather(-1, inputs["input_ids"][0, sampled, None])[:, 0]
        (-advantage * chosen.sum() / token_count).backward()
        logprobs.append(chosen.detach())
    gradient = [parameter.grad.flatten().float() for parameter in model.parameters() if parameter.grad is not None]
    return torch.cat(logprobs).cpu().numpy(), torch.cat(gradient).cpu().numpy()
