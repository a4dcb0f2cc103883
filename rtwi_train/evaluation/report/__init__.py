"""report.html: one file that works offline."""

import base64
import hashlib
import math
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from rtwi_train.core.errors import InputError, refuse_changes
from rtwi_train.core.files import refuse_foreign, replacing
from rtwi_train.core.question import Question
from rtwi_train.core.settings import overridden
from rtwi_train.data import ORIGIN_FILE, Origin
from rtwi_train.data.images import Spool
from rtwi_train.evaluation.entries import Entry
from rtwi_train.evaluation.folder import REPORT, TRACES, Json, is_ours, read_manifest
from rtwi_train.evaluation.report.assets import SCRIPT, STYLE, TEMPLATES
from rtwi_train.evaluation.report.charts import checkpoint_charts, model_charts, training_charts
from rtwi_train.evaluation.report.details import Details
from rtwi_train.evaluation.results import Results
from rtwi_train.metrics import table
from rtwi_train.metrics.tally import model_groups, require_graded
from rtwi_train.rtwi.voting import VoteOptions

DETAIL_BYTES = 48 * 2**20  # keeps the page quick to open; beside an evaluation, training's groups may take a quarter


def write_report(folder: Path, voting: Json, origin: Origin | None = None, first: Sequence[str] = ()) -> Path:
    """Tally a folder's traces with the vote options given, and write its report. It then fails if verdicts are owed."""
    refuse_foreign(folder / REPORT, is_ours)
    results = Results(folder / TRACES if (folder / TRACES).exists() else None, overridden(VoteOptions(), voting))
    if voting and not results.models:
        raise InputError(f"--{min(voting)} needs an evaluation's traces, and {folder} has none")
    for model in results.models.values():
        refuse_changes(vars(model.options), voting, f"{folder} holds a live run, which can only vote as it did")
    render_report(folder, results, _questions(folder, origin) if results.models else {}, origin, first)
    require_graded(results.summaries)
    return folder / REPORT


def render_report(
    folder: Path,
    results: Results,
    questions: Mapping[str, Question],
    origin: Origin | None = None,
    first: Sequence[str] = (),
) -> None:
    """`first` names questions that get their details whatever the size."""
    runs = _training_runs(folder)
    saved = {run: entries for run, name in runs.items() if (entries := _saved_groups(run, f"training: {name}"))}
    training = {name: charts for run, name in runs.items() if any(charts := training_charts(run))}
    entries = [*results.entries, *(entry for of_run in saved.values() for entry in of_run)]
    if not (entries or training):
        raise InputError(f"{folder} holds neither {TRACES} nor a training run")
    if unknown := set(first) - {entry.qid for entry in entries}:
        raise InputError(f"{folder} has no traces of the question {min(unknown)!r}")

    details, leading = Details(), table.leading(results.summaries)
    for count, (run, of_run) in enumerate(saved.items(), 1):
        trained_on = _questions(run / "traces", origin if run == folder else None)
        limit = DETAIL_BYTES * count / len(saved) / (4 if results.models else 1)
        details.fill(([entry] for entry in of_run if entry.qid in first), trained_on, math.inf)
        details.fill(([entry] for entry in reversed(of_run)), trained_on, limit)
    details.fill(_by_question(entry for entry in results.entries if entry.qid in first), questions, math.inf)
    # The models that the page leads with come before the other checkpoints.
    for models in (leading, results.models.keys() - leading):
        groups = _by_question(entry for entry in results.entries if entry.model in models)
        details.fill(sorted(groups, key=lambda group: _interest(group, results)), questions, DETAIL_BYTES)

    page = TEMPLATES.get_template("page.html").generate(
        title=folder.resolve().name,
        table=table,
        results=results,
        leading=leading,
        checkpoints=checkpoint_charts(results.summaries),
        charts={name: model_charts(model) for name, model in results.models.items()},
        training=training,
        entries=list(map(details.listing, entries)),
        blobs=details.blobs,
        style=STYLE,
        script=SCRIPT,
        script_hash=base64.b64encode(hashlib.sha256(SCRIPT.encode()).digest()).decode(),
    )
    with replacing(folder / REPORT) as file:
        file.writelines(page)


def _by_question(entries: Iterable[Entry]) -> list[list[Entry]]:
    groups = defaultdict(list)
    for entry in entries:
        groups[entry.qid].append(entry)
    return list(groups.values())


def _interest(group: list[Entry], results: Results) -> tuple[bool, bool]:
    """Sorts questions: those that the last model broke, those that it fixed, wrong for all, and right for all."""
    outcomes = [bool(entry.correct) for entry in group if not results.models[entry.model].control] or [True]
    return len(set(outcomes)) == 1, outcomes[-1]


def _training_runs(folder: Path) -> dict[Path, str]:
    """The folder itself, and the runs that an evaluation's model and adapters came from, with distinct names."""
    paths = [folder]
    if manifest := read_manifest(folder):
        names = [manifest["shared"]["model"], *(model["adapter"] for model in manifest["models"].values())]
        paths += [Path(name) for name in names if name]
    runs = dict.fromkeys(path.parent if path.name.startswith("checkpoint-") else path for path in paths)
    names = [run.resolve().name for run in runs]
    return {run: name if names.count(name) == 1 else str(run) for run, name in zip(runs, names, strict=True)}


def _saved_groups(run: Path, label: str) -> list[Entry]:
    spool = Spool()
    return [
        Entry.of(label, group, None, spool, step=int(path.stem.removeprefix("step-")))
        for path in sorted(run.glob("traces/step-*.jsonl"))
        if path.stem.removeprefix("step-").isdecimal()
        for _, group in model_groups(path)
    ]


def _questions(folder: Path, origin: Origin | None) -> Mapping[str, Question]:
    origin = origin or (Origin.load(folder) if is_ours(folder / ORIGIN_FILE) else None)
    try:
        return origin.questions() if origin else {}
    except (InputError, OSError) as error:
        print(
            f"The report will lack some images ({error}). Name their source with `rtwi report --data`.", file=sys.stderr
        )
        return {}
