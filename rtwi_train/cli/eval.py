import argparse
from pathlib import Path

from rtwi_train.answers.judge import judge_for
from rtwi_train.cli import command_parser
from rtwi_train.cli.options import DATA_HELP, add_columns, add_model_options, add_vote_options, positive
from rtwi_train.data import Origin, load_questions
from rtwi_train.errors import InputError
from rtwi_train.evaluation import table
from rtwi_train.evaluation.export import export_mixed
from rtwi_train.evaluation.folder import TRACES
from rtwi_train.files import checkpoints_with
from rtwi_train.report import write_report
from rtwi_train.settings import CONTROLS, overridden
from rtwi_train.voting import VoteOptions


def run(argv: list[str]) -> None:
    args = _parser().parse_args(argv)
    adapters = dict.fromkeys([*args.adapter, *(path for run in args.checkpoints for path in _checkpoints(run))])
    if args.export_mixed and (args.export_mixed.exists() or args.export_mixed.suffix != ".jsonl"):
        raise InputError(f"--export-mixed needs a new .jsonl file, not {args.export_mixed}")
    questions = load_questions(args.data, args.columns, args.skip_bad_rows)[: args.limit]
    judge = judge_for(questions, args.judge_url, args.judge_model, "--judge-")
    # torch loads once the input is known to be good.
    from rtwi_train.evaluation.run import Candidate, evaluate
    from rtwi_train.evaluation.sampler import PAPER_BUDGET, SamplerOptions

    models: dict[str, str | None] = {adapter: adapter for adapter in adapters}
    if not args.no_base or not models:
        models = {"base model" if "base" in models else "base": None, **models}
    candidates = [
        Candidate(f"{name} ({control})" if control else name, adapter, control)
        for name, adapter in models.items()
        for control in dict.fromkeys([None, *args.controls])
    ]
    vote = overridden(VoteOptions(budget=PAPER_BUDGET), vars(args))
    options, origin = overridden(SamplerOptions(overrides=vars(args)), vars(args)), Origin.of(args.data, args.columns)
    summaries = evaluate(args.model, candidates, questions, args.out, vote, options, args.seed, judge, origin)
    print(
        table.format_tables(table.model_rows(summaries), table.method_rows(summaries), remarks=table.notes(summaries))
    )
    if args.export_mixed:
        count = export_mixed(args.out / TRACES, name := [*models][-1], questions, args.export_mixed)
        print(f"{count} of {len(questions)} questions have mixed outcomes for {name}: {args.export_mixed}")
    print(f"Report: {write_report(args.out, vote)}")


def _checkpoints(run: Path) -> list[str]:
    found = checkpoints_with(run, "adapter_config.json")
    if not found:
        raise InputError(f"{run} has no checkpoints with adapters")
    return [str(path) for path in found]


def _parser() -> argparse.ArgumentParser:
    parser = command_parser("eval")
    parser.add_argument("--data", required=True, help=DATA_HELP)
    add_columns(parser)
    parser.add_argument("--skip-bad-rows", action="store_true", help="report bad rows and go on without them")
    parser.add_argument("--limit", type=positive, help="use only the first questions")
    parser.add_argument("--out", required=True, type=Path, help="the folder for the results; a run there is continued")
    parser.add_argument("--adapter", nargs="+", action="extend", default=[], help="LoRA adapters")
    parser.add_argument(
        "--checkpoints", nargs="+", type=Path, default=[], metavar="RUN", help="all of a training run's"
    )
    parser.add_argument("--no-base", action="store_true", help="evaluate the adapters without their base model")
    parser.add_argument("--controls", nargs="+", choices=CONTROLS, default=[], help="also evaluate under these")
    parser.add_argument(
        "--judge-url", help="an OpenAI-compatible endpoint that grades free text; none to match by rule"
    )
    parser.add_argument("--judge-model", help="the model that the judge's endpoint serves")
    parser.add_argument("--export-mixed", type=Path, metavar="FILE", help="save the last model's mixed questions")
    add_model_options(parser)
    add_vote_options(parser, "offline", "32")
    return parser
