"""Sampling traces from a model and its adapters, and voting on them."""

import json
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from tqdm import tqdm

from rtwi_train.errors import InputError
from rtwi_train.evaluation.metrics import Result, Summary, summarise
from rtwi_train.models.loading import base_model_of, has_fast_bfloat16, load_model, load_processor
from rtwi_train.models.policy import Policy
from rtwi_train.plugins import Function
from rtwi_train.question import Question
from rtwi_train.rollout.episode import Environment
from rtwi_train.rollout.loop import roll_out
from rtwi_train.rollout.sampling import Sampling
from rtwi_train.rollout.tools import Toolbox
from rtwi_train.settings import Settings, load_settings
from rtwi_train.trace import write_traces
from rtwi_train.voting import VoteOptions

# The RTWI paper's, from its Table 7.
THINKING_SAMPLING, INSTRUCT_SAMPLING = Sampling(temperature=0.6, top_k=20, top_p=0.95), Sampling()


@dataclass(frozen=True)
class Candidate:
    """One row of the results: the base model or an adapter."""

    name: str
    adapter: str | None = None
    withhold_crops: bool = False


@dataclass(frozen=True)
class EvalOptions:
    budget: int = 32  # traces a question
    batch_size: int = 64
    seed: int = 0
    dtype: str | None = None
    tools: Sequence[str | Function] = ()
    vote: VoteOptions = field(default_factory=VoteOptions)
    overrides: object = None  # its attributes replace the settings and sampling options of the same names


def evaluate(
    model: str | None, candidates: Sequence[Candidate], questions: Sequence[Question], out: Path, options: EvalOptions
) -> dict[str, Summary]:
    """Writes `traces.jsonl` as it goes and `summary.json` at the end. The base model is loaded once."""
    trace_path = out / "traces.jsonl"
    if trace_path.exists() and trace_path.stat().st_size:
        raise InputError(f"{trace_path} already exists; choose another folder")
    adapters = list(dict.fromkeys(candidate.adapter for candidate in candidates if candidate.adapter))
    bases = {base_model_of(adapter) for adapter in adapters}
    if model is None and len(bases) != 1:
        raise InputError("name the model with --model, or give adapters of one base model with --adapter")
    model = model or bases.pop()
    toolbox = Toolbox(options.tools)
    # The base model is asked as the first adapter is, so that the two compare.
    sources = [candidate.adapter or next(iter(adapters), None) for candidate in candidates]
    settings = [load_settings(s, model, tool_names=toolbox.names).updated_from(options.overrides) for s in sources]
    out.mkdir(parents=True, exist_ok=True)

    policy = _load_policy(model, adapters, options.dtype)
    summaries = {}
    for candidate, own_settings in zip(candidates, settings, strict=True):
        with _activate(policy.model, adapters, candidate.adapter):
            summaries[candidate.name] = _run(policy, own_settings, toolbox, candidate, questions, trace_path, options)
    (out / "summary.json").write_text(json.dumps(summaries, indent=2) + "\n", encoding="utf-8")
    return summaries


def _load_policy(name: str, adapters: list[str], dtype: str | None) -> Policy:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = load_model(name, dtype or ("bfloat16" if has_fast_bfloat16() else "float32"), device_map=device)
    for index, adapter in enumerate(adapters):
        if index:
            model.load_adapter(adapter, f"adapter{index}")
        else:
            model = PeftModel.from_pretrained(model, adapter, "adapter0")
    return Policy(model.requires_grad_(False).eval(), load_processor(model))


def _activate(model: Any, adapters: list[str], adapter: str | None) -> AbstractContextManager[Any]:
    if adapter:
        model.set_adapter(f"adapter{adapters.index(adapter)}")
    return model.disable_adapter() if adapters and not adapter else nullcontext()


def _run(
    policy: Policy,
    settings: Settings,
    toolbox: Toolbox,
    candidate: Candidate,
    questions: Sequence[Question],
    trace_path: Path,
    options: EvalOptions,
) -> Summary:
    environment = Environment(policy.family, settings, toolbox, candidate.withhold_crops)
    sampling = THINKING_SAMPLING if policy.family.thinking else INSTRUCT_SAMPLING
    given = {name: getattr(options.overrides, name, None) for name in vars(sampling)}
    changes: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    sampling = replace(sampling, **changes)
    torch.manual_seed(options.seed)
    groups = roll_out(policy, environment, questions, options.budget, sampling, options.batch_size)
    results = []
    with trace_path.open("a", encoding="utf-8") as file:
        for group in tqdm(groups, candidate.name, len(questions), unit="question"):
            traces = [replace(episode.trace, model=candidate.name) for episode in group]
            write_traces(file, traces)
            results.append(Result.of(traces, options.vote))
    method = {"seed": options.seed, "withhold_crops": candidate.withhold_crops, **asdict(options.vote)}
    return {**summarise(results), "settings": {**asdict(settings), **asdict(sampling), **method}}
