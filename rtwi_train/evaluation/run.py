"""Evaluating a model and its adapters on questions."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch
from tqdm import tqdm

from rtwi_train.backends import ranks
from rtwi_train.backends.sampling import derived_seed
from rtwi_train.core.errors import InputError
from rtwi_train.core.files import absolute, naming, replacing, write_json
from rtwi_train.core.plugins import source_digest
from rtwi_train.core.question import Question
from rtwi_train.core.sampling import SamplerOptions, Sampling
from rtwi_train.core.trace import Trace
from rtwi_train.core.trace_files import read_groups, write_traces
from rtwi_train.data.fingerprints import model_identity, weights_digest
from rtwi_train.data.sources import MAX_PROBLEMS_SHOWN, Origin
from rtwi_train.evaluation import folder
from rtwi_train.evaluation.model import EvaluatedModel
from rtwi_train.evaluation.report import render_report
from rtwi_train.evaluation.results import Results
from rtwi_train.grading.graders import GRADERS, Grader
from rtwi_train.grading.judge import Judge, JudgeError
from rtwi_train.metrics.tally import Summary, require_graded
from rtwi_train.rollout.environment import Environment
from rtwi_train.rollout.preview import preview
from rtwi_train.rtwi.voting import VoteOptions


@dataclass(frozen=True)
class Candidate:
    """One row of the results: the base model, an adapter or a fully fine-tuned checkpoint, perhaps under a control."""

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
    report: bool = True,
    grader: Grader | None = None,
) -> dict[str, Summary]:
    """Writes traces as it goes, and the summary and the report at the end. Called again, it does only what is missing.

    If questions could not be asked, or the judge still owes verdicts, it fails once everything else is written.
    Ranks share out the questions. The first alone gets the summaries.
    """
    with ranks.together():
        folder.check_folder(out)
        evaluated = EvaluatedModel(model, [candidate.adapter for candidate in candidates if candidate.adapter], options)
    with sampled(evaluated, candidates, questions, out, vote, options, seed, judge, origin, grader):
        summaries = _finish(out, questions, vote, judge, report) if ranks.rank() == 0 else {}
    with ranks.together():
        require_graded(summaries)
    return summaries


@contextmanager
def sampled(
    evaluated: EvaluatedModel,
    candidates: Sequence[Candidate],
    questions: Sequence[Question],
    out: Path,
    vote: VoteOptions,
    options: SamplerOptions,
    seed: int = 0,
    judge: Judge | None = None,
    origin: Origin | None = None,
    grader: Grader | None = None,
    salvage: Callable[[], None] | None = None,
) -> Iterator[None]:
    """Samples the traces that `out` lacks, and holds that folder while the block reads them.

    After the block, it fails if any questions could not be asked.
    If sampling fails or is interrupted, the first rank calls `salvage` instead of running the block.
    """
    first = ranks.rank() == 0
    with ExitStack() as stack:
        with ranks.together():
            candidates = _distinct(candidates, out)
            evaluated.family.check_questions(questions)
            environments = _environments(evaluated, candidates)
            done: set[folder.Key] = set()
            if first:
                shared = _describe_run(evaluated, vote, options) | {"seed": seed, "judge": judge and judge.model}
                shared["grader"] = grader and grader.name
                if grader and grader.name not in GRADERS:
                    shared["the grader's code"] = source_digest(grader.function)
                models = {c.name: _describe(c) | asdict(environments[c.name].settings) for c in candidates}
                done = stack.enter_context(folder.claim(out, shared, models, questions))
                if origin:
                    origin.save(out)
        done = ranks.gather(done)[0]
        if evaluated.server:
            stack.callback(evaluated.use, None)
        problems: list[str] = []

        def skip(error: InputError) -> None:
            problems.append(str(error))  # not the error itself, whose traceback holds images

        try:
            for candidate in candidates:
                name, adapter = candidate.name, candidate.adapter
                missing = [question for question in questions if (name, question.id) not in done]
                if not missing:
                    continue
                share, finished = missing[ranks.rank() :: ranks.count()], len(questions) - len(missing)
                with ranks.together(ranks.BRIEFLY):
                    evaluated.use(adapter)
                    torch.manual_seed(derived_seed(seed, finished, ranks.rank()))  # new numbers if continued
                    groups = evaluated.sample(share, environments[name], vote, skip)
                    shown = tqdm(groups, name, len(share), unit="question", disable=not first)
                    _append(folder.trace_file(out, ranks.rank()), name, shown, grader or judge)
                with ranks.together():
                    if first:
                        folder.take_in_shards(out, done)
        except BaseException:
            if first and salvage:
                salvage()
            raise
        unasked = [*dict.fromkeys(problem for of_rank in ranks.gather(problems) for problem in of_rank)]
        with ranks.together():
            yield
            if unasked:
                heading = f"{len(unasked)} questions could not be asked. Mend them and run again; the rest are kept:"
                raise InputError("\n".join([heading, *unasked[:MAX_PROBLEMS_SHOWN]]))


def dry_run(evaluated: EvaluatedModel, candidates: Sequence[Candidate], questions: Sequence[Question]) -> str:
    """How the first question would be asked, once for all candidates that are asked alike."""
    evaluated.family.check_questions(questions)
    names: dict[str, list[str]] = {}
    for name, environment in _environments(evaluated, candidates).items():
        sampling = ", ".join(f"{option} {value}" for option, value in vars(evaluated.sampling(environment)).items())
        names.setdefault(f"Sampling: {sampling}\n{preview(environment, questions[0])}", []).append(name)
    return "\n".join(f"For {', '.join(alike)}\n{shown}\n" for shown, alike in names.items())


def _environments(evaluated: EvaluatedModel, candidates: Sequence[Candidate]) -> dict[str, Environment]:
    """By name. The base model is asked as the first adapter is, so that the two compare."""
    first = next((candidate.adapter for candidate in candidates if candidate.adapter), None)
    return {c.name: replace(evaluated.environment(c.adapter or first), control=c.control) for c in candidates}


def _distinct(candidates: Sequence[Candidate], out: Path) -> list[Candidate]:
    """An adapter is one model, however its path is spelt here or in an earlier command."""
    distinct: dict[tuple[str | None, str | None], Candidate] = {}
    for candidate in candidates:
        adapter, control = candidate.adapter, candidate.control
        name = folder.stored_name(out, candidate.name, adapter, control)
        distinct.setdefault((adapter and absolute(adapter), control), replace(candidate, name=name))
    return list(distinct.values())


def _describe_run(evaluated: EvaluatedModel, vote: VoteOptions, options: SamplerOptions) -> folder.Json:
    return {
        "model": absolute(evaluated.name),
        "weights": weights_digest(evaluated.name),
        **model_identity(evaluated.name),
        "dtype": evaluated.dtype,
        "vllm_context": evaluated.server and evaluated.server.context_length,
        "tools": [getattr(tool, "__name__", tool) for tool in options.tools],
        **{name: options.overrides.get(name) for name in vars(Sampling())},
        **(asdict(vote) if vote.mode == "online" else {"mode": vote.mode, "budget": vote.budget}),
    }


def _describe(candidate: Candidate) -> folder.Json:
    adapter = candidate.adapter
    return {
        "adapter": adapter and absolute(adapter),
        "adapter_weights": adapter and weights_digest(adapter),
        **(model_identity(adapter) if adapter else {}),
        "control": candidate.control,
    }


def _append(path: Path, name: str, groups: Iterable[list[Trace]], grader: Grader | Judge | None) -> None:
    for group in groups:
        if grader:
            grader.grade(group)
        for trace in group:
            trace.provenance.model, trace.provenance.group_size = name, len(group)
        with naming(path), path.open("a", encoding="utf-8") as file:
            write_traces(file, group)


def _finish(
    out: Path, questions: Sequence[Question], vote: VoteOptions, judge: Judge | None, report: bool
) -> dict[str, Summary]:
    """Ask again for the verdicts that failed, then write the summary and the report."""
    traces = out / folder.TRACES
    if not traces.stat().st_size:
        return {}
    results = Results(traces, vote)
    if judge and any(summary["ungraded"] for summary in results.summaries.values()):
        with suppress(JudgeError):
            judge.check()  # one that is still down would cost all its retries for every question
            _judge_again(traces, judge)
            results = Results(traces, vote)
    summaries = {
        name: summary | ({"online": results.by_mode["online"][name]} if vote.mode == "offline" else {})
        for name, summary in results.summaries.items()
    }
    folder.check_folder(out)  # hours may have passed
    write_json(out / folder.SUMMARY, summaries)
    if report:
        render_report(out, results, {question.id: question for question in questions})
    return summaries


def _judge_again(path: Path, judge: Judge) -> None:
    with replacing(path) as file:
        for group in read_groups(path):
            judge.grade(trace for trace in group if trace.verdict == "failed")
            write_traces(file, group)
