import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import PositiveInt

from rtwi_train.cli.options import (
    DATA_HELP,
    MODEL_SECTIONS,
    ColumnOptions,
    ModelOptions,
    parse,
    vote_options,
)
from rtwi_train.core.errors import InputError
from rtwi_train.core.files import checkpoints_with, json_object
from rtwi_train.core.options import REQUIRED, option, refuse_unused
from rtwi_train.core.sampling import PAPER_BUDGET, SamplerOptions
from rtwi_train.core.settings import CONTROLS, find_settings, overridden
from rtwi_train.data import Origin, load_questions
from rtwi_train.evaluation.export import check_export, export_mixed
from rtwi_train.evaluation.folder import REPORT, TRACES, check_folder
from rtwi_train.grading.graders import GRADER_HELP, grader_for
from rtwi_train.grading.judge import NO_JUDGE, judge_for
from rtwi_train.metrics import table
from rtwi_train.rtwi.voting import VoteOptions


@dataclass
class EvalOptions(ModelOptions, ColumnOptions):
    data: Sequence[str] = option(REQUIRED, f"The questions: {DATA_HELP} Several go to folders in --out.")
    out: Path = option(REQUIRED, "The folder for the results. A run there is continued.", metavar="DIR")
    adapter: Sequence[str] = option((), "LoRA adapters.", action="extend")
    checkpoints: Sequence[Path] = option((), "Evaluate every checkpoint of these training runs.", metavar="RUN")
    no_base: bool = option(False, "Evaluate the adapters without their base model.")
    limit: PositiveInt | None = option(None, "Use only the first questions.")
    skip_bad_rows: bool = option(False, "Report bad rows and go on without them.")
    controls: Sequence[str] = option((), "Also evaluate under these controls.", choices=CONTROLS, metavar="NAME")
    grader: str | None = option(None, GRADER_HELP, metavar="NAME")
    judge_url: str | None = option(None, "An OpenAI-compatible endpoint that grades free text; none to match by rule.")
    judge_model: str | None = option(None, "The model that the judge's endpoint serves.")
    export_mixed: Path | None = option(None, "Save questions that the last model gets only at times.", metavar="FILE")
    dry_run: bool = option(False, "Print the conversation and its limits. No weights are loaded, and no server called.")

    def __post_init__(self) -> None:
        if self.judge_url in (None, "", NO_JUDGE):
            refuse_unused(self, ["judge_model"], "a judge's address as judge_url")
        if not (self.adapter or self.checkpoints):
            refuse_unused(self, ["no_base"], "adapter or checkpoints")
        if self.export_mixed:
            check_export(self.export_mixed, self.out)


def run(argv: list[str]) -> None:
    defaults = VoteOptions(budget=PAPER_BUDGET)
    args, given = parse("eval", EvalOptions, argv, {"voting": vote_options(defaults), **MODEL_SECTIONS})
    vote, options = overridden(defaults, given), overridden(SamplerOptions(overrides=given), given)
    if vote.mode == "offline":
        refuse_unused(options, ["wave"], "mode online")
    adapters = dict.fromkeys([*args.adapter, *(path for run in args.checkpoints for path in _checkpoints(run))])
    folders = _folders(args)
    for out in folders.values():
        check_folder(out)
    sets = {data: load_questions(data, args.columns, args.skip_bad_rows)[: args.limit] for data in folders}
    model = args.model or _start_of_full_runs(args.checkpoints)
    if grader := grader_for(args.grader, adapters or [model], args.judge_url):
        for questions in sets.values():
            grader.check(questions)
    judge_url = NO_JUDGE if grader or args.dry_run else args.judge_url
    judges = {data: judge_for(sets[data], judge_url, args.judge_model, "--judge-") for data in folders}
    # torch loads once the input is known to be good.
    from rtwi_train.backends import ranks
    from rtwi_train.evaluation.model import EvaluatedModel
    from rtwi_train.evaluation.run import Candidate, dry_run, evaluate

    ranks.join()
    models: dict[str, str | None] = {adapter: adapter for adapter in adapters}
    if not args.no_base:
        if options.default_settings and ranks.rank() == 0 and find_settings(first := next(iter(adapters), None)):
            print(f"The base model is asked as {first} is, so default_settings has no effect on it.", file=sys.stderr)
        models = {"base model" if "base" in models else "base": None, **models}
    candidates = [
        Candidate(f"{name} ({control})" if control else name, adapter, control)
        for name, adapter in models.items()
        for control in dict.fromkeys([None, *args.controls])
    ]
    if args.dry_run:
        evaluated = EvaluatedModel(model, list(adapters), options, dry=True)
        for data, questions in sets.items() if ranks.rank() == 0 else ():
            print(f"Data: {data}, {len(questions):,} questions\n{dry_run(evaluated, candidates, questions)}")
        return
    for data, out in folders.items():
        questions, origin = sets[data], Origin.of(data, args.columns)
        summaries = evaluate(
            model, candidates, questions, out, vote, options, args.seed, judges[data], origin, grader=grader
        )
        if not summaries:  # not the first rank
            continue
        shapes_replay = vote.mode == "offline" and bool(given.keys() & {"warmup", "consensus"})
        print(table.format_evaluation(summaries, online_too=shapes_replay))
        if args.export_mixed:
            count = export_mixed(out / TRACES, name := [*models][-1], questions, args.export_mixed)
            print(f"{count} of {len(questions)} questions have mixed outcomes for {name}: {args.export_mixed}")
        print(f"Report: {out / REPORT}")


def _folders(args: EvalOptions) -> dict[str, Path]:
    """Each of several data sets gets a folder of its own."""
    if len(args.data) == 1:
        return {args.data[0]: args.out}
    folders = {data: args.out / Path(data.partition(":")[0]).stem.lower() for data in args.data}
    if len(set(folders.values())) < len(args.data) or args.export_mixed:
        raise InputError("several data sets need different names, and cannot go with --export-mixed")
    return folders


def _checkpoints(run: Path) -> list[str]:
    found = checkpoints_with(run, "adapter_config.json") or checkpoints_with(run, "config.json")
    if not found:
        raise InputError(f"{run} has no checkpoints")
    return [str(path) for path in found]


def _start_of_full_runs(runs: Sequence[Path]) -> str | None:
    """The model that fully fine-tuned runs started from, if their records agree on one."""
    records = (json_object(path / "rtwi_run.json") for run in runs for path in checkpoints_with(run, "config.json"))
    names = {record.get("options", {}).get("model_name_or_path") for record in records}
    return names.pop() if len(names) == 1 else None
