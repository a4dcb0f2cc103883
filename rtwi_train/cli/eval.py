import argparse
from pathlib import Path

from rtwi_train.cli import command_parser
from rtwi_train.cli.options import DATA_HELP, add_columns, add_model_options, add_vote_options, positive
from rtwi_train.core.config_files import take_config
from rtwi_train.core.errors import InputError
from rtwi_train.core.files import checkpoints_with
from rtwi_train.core.settings import CONTROLS, overridden
from rtwi_train.data import Origin, load_questions
from rtwi_train.evaluation.export import export_mixed
from rtwi_train.evaluation.folder import TRACES
from rtwi_train.evaluation.report import write_report
from rtwi_train.grading.judge import judge_for
from rtwi_train.metrics import table
from rtwi_train.rtwi.voting import VoteOptions


def run(argv: list[str]) -> None:
    args = _parse(argv)
    adapters = dict.fromkeys([*args.adapter, *(path for run in args.checkpoints for path in _checkpoints(run))])
    if args.export_mixed and (args.export_mixed.exists() or args.export_mixed.suffix != ".jsonl"):
        raise InputError(f"--export-mixed needs a new .jsonl file, not {args.export_mixed}")
    folders = _folders(args)
    sets = {data: load_questions(data, args.columns, args.skip_bad_rows)[: args.limit] for data in folders}
    judges = {data: judge_for(sets[data], args.judge_url, args.judge_model, "--judge-") for data in folders}
    # torch loads once the input is known to be good.
    from rtwi_train.backends import ranks
    from rtwi_train.evaluation.run import Candidate, evaluate
    from rtwi_train.rollout.sampler import PAPER_BUDGET, SamplerOptions

    ranks.join()
    models: dict[str, str | None] = {adapter: adapter for adapter in adapters}
    if not args.no_base or not models:
        models = {"base model" if "base" in models else "base": None, **models}
    candidates = [
        Candidate(f"{name} ({control})" if control else name, adapter, control)
        for name, adapter in models.items()
        for control in dict.fromkeys([None, *args.controls])
    ]
    vote = overridden(VoteOptions(budget=PAPER_BUDGET), vars(args))
    options = overridden(SamplerOptions(overrides=vars(args)), vars(args))
    for data, out in folders.items():
        questions, origin = sets[data], Origin.of(data, args.columns)
        summaries = evaluate(args.model, candidates, questions, out, vote, options, args.seed, judges[data], origin)
        if not summaries:  # not the first rank
            continue
        rows = table.model_rows(summaries), table.method_rows(summaries)
        print(table.format_tables(*rows, remarks=table.notes(summaries)))
        if args.export_mixed:
            count = export_mixed(out / TRACES, name := [*models][-1], questions, args.export_mixed)
            print(f"{count} of {len(questions)} questions have mixed outcomes for {name}: {args.export_mixed}")
        print(f"Report: {write_report(out, vote)}")


def _parse(argv: list[str]) -> argparse.Namespace:
    """A config's keys are the options. The command line replaces what it names."""
    parser = _parser()
    defaults = vars(parser.parse_args([]))
    path, values = take_config(argv, defaults.keys() - {"config"})
    parser.parse_args(argv)  # so that an error below is the file's
    named = {word.partition("=")[0].removeprefix("--").replace("-", "_") for word in argv if word.startswith("--")}
    words = [word for key, value in values.items() if key not in named for word in _as_flags(key, value, defaults[key])]
    try:
        parser.exit_on_error = False
        args = parser.parse_args([*words, *argv])
    except argparse.ArgumentError as error:
        raise InputError(f"{path}: {error}") from None
    if not args.data or not args.out:
        parser.error("--data and --out are required")
    return args


def _as_flags(key: str, value: object, default: object) -> list[str]:
    flag = key.replace("_", "-")
    if isinstance(value, list):
        return [f"--{flag}", *map(str, value)] if value else []
    if isinstance(value, bool):
        return [] if value is default else [f"--{flag}" if value else f"--no-{flag}"]
    return [] if value is None else [f"--{flag}={value}"]


def _folders(args: argparse.Namespace) -> dict[str, Path]:
    """Each of several data sets gets a folder of its own."""
    if len(args.data) == 1:
        return {args.data[0]: args.out}
    folders = {data: args.out / Path(data.partition(":")[0]).stem.lower() for data in args.data}
    if len(set(folders.values())) < len(args.data) or args.export_mixed:
        raise InputError("several data sets need different names, and cannot go with --export-mixed")
    return folders


def _checkpoints(run: Path) -> list[str]:
    found = checkpoints_with(run, "adapter_config.json")
    if not found:
        raise InputError(f"{run} has no checkpoints with adapters")
    return [str(path) for path in found]


def _parser() -> argparse.ArgumentParser:
    parser = command_parser("eval")
    parser.add_argument("--config", help="a YAML file of these options, with _ for -")
    parser.add_argument("--data", nargs="+", help=DATA_HELP + "; several go to folders in --out")
    add_columns(parser)
    parser.add_argument("--skip-bad-rows", action="store_true", help="report bad rows and go on without them")
    parser.add_argument("--limit", type=positive, help="use only the first questions")
    parser.add_argument("--out", type=Path, help="the folder for the results; a run there is continued")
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
