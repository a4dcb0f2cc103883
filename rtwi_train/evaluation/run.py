"""Evaluating a model and its adapters on questions."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from rtwi_train.answers.judge import Judge
from rtwi_train.data import Origin
from rtwi_train.evaluation.fingerprints import questions_digest, weights_digest
from rtwi_train.evaluation.folder import SUMMARY, TRACES, claim, recover
from rtwi_train.evaluation.sampler import INSTRUCT_SAMPLING, Sampler, SamplerOptions
from rtwi_train.evaluation.tally import Summary, Tally, model_groups, summarise_models
from rtwi_train.files import replacing
from rtwi_train.question import Question
from rtwi_train.trace import read_groups, write_traces
from rtwi_train.voting import VoteOptions


@dataclass(frozen=True)
class Candidate:
    """One row of the results: the base model or an adapter, perhaps under a control."""

    name: str
    adapter: str | None = None
    control: str | None = None


def evaluate(
    model: str | None,
    candidates: Sequence[Candidate],
    questions: Sequence[Question],
    out: Path,
    vote: VoteOptions,
    options: SamplerOptions,
    seed: int = 0,
    judge: Judge | None = None,
    origin: Origin | None = None,
) -> dict[str, Summary]:
    """Writes traces as it goes, and the summary at the end. Called again, it samples only what is missing."""
    adapters = [candidate.adapter for candidate in candidates if candidate.adapter]
    sampler = Sampler(model, adapters, options)
    # The base model is asked as the first adapter is, so that the two compare.
    settings = {each.name: sampler.settings(each.adapter or next(iter(adapters), None)) for each in candidates}
    shared = {
        "model": _absolute(sampler.model_name),
        "questions": questions_digest(questions),
        "weights": weights_digest(sampler.model_name),
        "dtype": sampler.dtype,
        "seed": seed,
        "tools": [getattr(tool, "__name__", tool) for tool in options.tools],
        "judge": judge and judge.model,
        **{name: options.overrides.get(name) for name in vars(INSTRUCT_SAMPLING)},
        **(asdict(vote) if vote.mode == "online" else {"mode": vote.mode, "budget": vote.budget}),
    }
    with claim(out, shared, {each.name: _describe(each) | asdict(settings[each.name]) for each in candidates}):
        if origin:
            origin.save(out)
        done, verdicts_owed = recover(out / TRACES)
        if judge and verdicts_owed:
            _judge_again(out / TRACES, judge)
        for candidate in candidates:
            missing = [question for question in questions if (candidate.name, question.id) not in done]
            if not missing:
                continue
            sampler.use(candidate.adapter)
            finished = len(questions) - len(missing)
            torch.manual_seed(seed + 1_000_003 * finished)  # a continued run draws new numbers
            groups = sampler.sample(missing, candidate.adapter, settings[candidate.name], vote, candidate.control)
            with (out / TRACES).open("a", encoding="utf-8") as file:
                for group in tqdm(groups, candidate.name, len(questions), initial=finished, unit="question"):
                    if judge:
                        judge.grade(group)
                    write_traces(file, [replace(each, model=candidate.name, group_size=len(group)) for each in group])
        summaries = _summarise(out / TRACES, vote)
        with replacing(out / SUMMARY) as file:
            json.dump(summaries, file, indent=2)
    return summaries


def _summarise(path: Path, vote: VoteOptions) -> dict[str, Summary]:
    """Whole traces also tell what each method would have done online."""
    tallies: dict[str, Tally] = defaultdict(partial(Tally, vote))
    replays: dict[str, Tally] = defaultdict(partial(Tally, replace(vote, mode="online")))
    for name, group in model_groups(path):
        tallies[name].add(group)
        if vote.mode == "offline":
            replays[name].add(group)
    summaries = summarise_models(tallies)
    for name, replay in replays.items():
        summaries[name]["online"] = replay.summary()
    return summaries


def _judge_again(path: Path, judge: Judge) -> None:
    with replacing(path) as file:
        for group in read_groups(path):
            judge.grade(trace for trace in group if trace.verdict == "failed")
            write_traces(file, group)


def _describe(candidate: Candidate) -> dict[str, Any]:
    adapter = candidate.adapter
    weights = adapter and weights_digest(adapter)
    return {"adapter": adapter and _absolute(adapter), "adapter_weights": weights, "control": candidate.control}


def _absolute(name: str) -> str:
    return str(Path(name).resolve()) if Path(name).is_dir() else name
