"""Evaluating a model and its adapters on questions."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from rtwi_train.backends import ranks
from rtwi_train.backends.sampling import Sampling, derived_seed
from rtwi_train.core.files import absolute, naming, replacing
from rtwi_train.core.question import Question
from rtwi_train.core.trace import Trace, read_groups, write_traces
from rtwi_train.data import Origin
from rtwi_train.data.fingerprints import questions_digest, weights_digest
from rtwi_train.evaluation.folder import SUMMARY, TRACES, Key, claim, recover, take_in_shards, trace_file
from rtwi_train.grading.judge import Judge
from rtwi_train.metrics.tally import Summary, Tally, model_groups, summarise_models
from rtwi_train.rollout.sampler import Sampler, SamplerOptions
from rtwi_train.rtwi.voting import VoteOptions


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
    """Writes traces as it goes, and the summary at the end. Called again, it samples only what is missing.

    Ranks share out the questions. The first alone gets the summaries.
    """
    adapters, first = [each.adapter for each in candidates if each.adapter], ranks.rank() == 0
    with ExitStack() as stack:
        with ranks.together():
            sampler = Sampler(model, adapters, options)
            # The base model is asked as the first adapter is, so that the two compare.
            settings = {each.name: sampler.settings(each.adapter or next(iter(adapters), None)) for each in candidates}
            done: set[Key] = set()
            if first:
                shared = _describe_run(sampler, questions, vote, options, seed, judge)
                models = {each.name: _describe(each) | asdict(settings[each.name]) for each in candidates}
                stack.enter_context(claim(out, shared, models))
                done = _reopen(out, judge, origin)
        done = ranks.gather(done)[0]
        if sampler.server:
            stack.callback(sampler.use, None)
        for candidate in candidates:
            missing = [question for question in questions if (candidate.name, question.id) not in done]
            if not missing:
                continue
            own, finished = missing[ranks.rank() :: ranks.count()], len(questions) - len(missing)
            with ranks.together(ranks.BRIEFLY):
                sampler.use(candidate.adapter)
                # A continued run draws new numbers.
                torch.manual_seed(derived_seed(seed, finished, ranks.rank()))
                groups = sampler.sample(own, candidate.adapter, settings[candidate.name], vote, candidate.control)
                shown = tqdm(groups, candidate.name, len(own), unit="question", disable=not first)
                _append(trace_file(out, ranks.rank()), candidate.name, shown, judge)
            with ranks.together():
                if first:
                    take_in_shards(out, done)
        if not first:
            return {}
        summaries = _summarise(out / TRACES, vote)
        with replacing(out / SUMMARY) as file:
            json.dump(summaries, file, indent=2)
    return summaries


def _describe_run(
    sampler: Sampler,
    questions: Sequence[Question],
    vote: VoteOptions,
    options: SamplerOptions,
    seed: int,
    judge: Judge | None,
) -> dict[str, Any]:
    return {
        "model": absolute(sampler.model_name),
        "questions": questions_digest(questions),
        "weights": weights_digest(sampler.model_name),
        "dtype": sampler.dtype,
        "vllm_context": sampler.server and sampler.server.context_length,
        "seed": seed,
        "tools": [getattr(tool, "__name__", tool) for tool in options.tools],
        "judge": judge and judge.model,
        **{name: options.overrides.get(name) for name in vars(Sampling())},
        **(asdict(vote) if vote.mode == "online" else {"mode": vote.mode, "budget": vote.budget}),
    }


def _reopen(out: Path, judge: Judge | None, origin: Origin | None) -> set[Key]:
    if origin:
        origin.save(out)
    done, verdicts_owed = recover(out)
    if judge and verdicts_owed:
        _judge_again(out / TRACES, judge)
    return done


def _append(path: Path, name: str, groups: Iterable[list[Trace]], judge: Judge | None) -> None:
    for group in groups:
        if judge:
            judge.grade(group)
        with naming(path), path.open("a", encoding="utf-8") as file:
            write_traces(file, [replace(each, model=name, group_size=len(group)) for each in group])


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
    return {"adapter": adapter and absolute(adapter), "adapter_weights": weights, "control": candidate.control}
