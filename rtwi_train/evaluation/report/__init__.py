"""report.html: one file that works offline."""

import base64
import hashlib
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

from rtwi_train.core.errors import InputError
from rtwi_train.core.files import refuse_foreign, replacing
from rtwi_train.core.question import Question
from rtwi_train.data import ORIGIN_FILE, Origin
from rtwi_train.evaluation.folder import REPORT, TRACES, is_ours, read_manifest
from rtwi_train.evaluation.report.charts import TEMPLATES, model_charts, training_charts
from rtwi_train.evaluation.report.details import Details
from rtwi_train.evaluation.results import Entry, Results, entry_for
from rtwi_train.metrics import table
from rtwi_train.metrics.tally import model_groups, require_graded
from rtwi_train.rtwi.voting import VoteOptions, vote

DETAIL_BYTES = 48 * 2**20  # keeps the page quick to open; training's saved groups may take a quarter


class Source(NamedTuple):
    """A trace file, and the questions that its images come from."""

    path: Path
    questions: Mapping[str, Question]
    label: str | None = None  # for training's groups, which are not voted on


def write_report(folder: Path, options: VoteOptions, origin: Origin | None = None, first: Sequence[str] = ()) -> Path:
    """Tally a folder's traces and write its report. If the judge owes verdicts, it then fails."""
    refuse_foreign(folder / REPORT, is_ours)
    results = Results(folder / TRACES if (folder / TRACES).exists() else None, options)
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
    """`first` names questions that get their details before the wrong ones, and those before the right ones."""
    runs = _training_runs(folder)
    evaluated = [Source(folder / TRACES, questions)] if results.models else []
    saved = [source for run in runs for source in _saved_groups(run, origin if run == folder else None)]
    training = {run: charts for run in runs if (charts := training_charts(run))}
    if not (evaluated or saved or training):
        raise InputError(f"{folder} holds neither {TRACES} nor a training run")
    entries, details = dict(results.entries), Details()
    for source in saved:
        for name, group in model_groups(source.path):
            entries[source.label or name, group.first.qid] = entry_for(source.label or name, group, None)

    def fill(sources: list[Source], wanted: Callable[[Entry], bool], limit: int) -> None:
        for source in sources:
            for name, group in model_groups(source.path):
                if details.size >= limit:
                    return
                entry = entries[source.label or name, group.first.qid]
                if "detail" not in entry and wanted(entry):
                    result = None if source.label else vote("rtwi", group.ballots, results.models[name].options)
                    entry["detail"] = details.add(group, result, source.questions)

    fill(saved[::-1], lambda entry: True, DETAIL_BYTES // 4 if evaluated else DETAIL_BYTES)
    if first:
        fill(evaluated, lambda entry: str(entry["qid"]) in first, DETAIL_BYTES)
    fill(evaluated, lambda entry: not entry["correct"], DETAIL_BYTES)
    fill(evaluated, lambda entry: True, DETAIL_BYTES)
    script = files(__name__).joinpath("page.js").read_text("utf-8")
    page = TEMPLATES.get_template("page.html").generate(
        title=folder.resolve().name,
        table=table,
        results=results,
        charts={name: model_charts(model) for name, model in results.models.items()},
        training=training,
        entries=list(entries.values()),
        blobs=details.blobs,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    with replacing(folder / REPORT) as file:
        file.writelines(page)


def _training_runs(folder: Path) -> list[Path]:
    """The folder itself, and the runs that an evaluation's model and adapters came from."""
    paths = [folder]
    if manifest := read_manifest(folder):
        names = [manifest["shared"]["model"], *(model["adapter"] for model in manifest["models"].values())]
        paths += [Path(name) for name in names if name]
    return list(dict.fromkeys(path.parent if path.name.startswith("checkpoint-") else path for path in paths))


def _saved_groups(run: Path, origin: Origin | None) -> list[Source]:
    paths = sorted(run.glob("traces/step-*.jsonl"))
    questions = _questions(run / "traces", origin) if paths else {}
    return [Source(path, questions, f"training {run.resolve().name}, {path.stem}") for path in paths]


def _questions(folder: Path, origin: Origin | None) -> Mapping[str, Question]:
    origin = origin or (Origin.load(folder) if is_ours(folder / ORIGIN_FILE) else None)
    try:
        return origin.questions() if origin else {}
    except (InputError, OSError) as error:
        print(
            f"The report will lack some images ({error}). Name their source with `rtwi report --data`.", file=sys.stderr
        )
        return {}
