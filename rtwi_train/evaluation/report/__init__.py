"""report.html: one file that works offline."""

import base64
import hashlib
import json
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

from rtwi_train.core.errors import InputError
from rtwi_train.core.files import read_json, replacing
from rtwi_train.core.question import Question
from rtwi_train.data import Origin
from rtwi_train.evaluation.folder import MANIFEST, TRACES
from rtwi_train.evaluation.report.details import Details
from rtwi_train.evaluation.report.overview import ModelOverview, results_section, training_section
from rtwi_train.metrics.measures import Group
from rtwi_train.metrics.tally import model_groups
from rtwi_train.rtwi.voting import VoteOptions, vote

DETAIL_BYTES = 48 * 2**20  # keeps the page quick to open; training's saved groups may take a quarter

Entry = dict[str, Any]  # a line in the page's list of questions


@dataclass
class Source:
    """A trace file, and the questions that its images come from."""

    path: Path
    questions: Mapping[str, Question]
    label: str | None = None  # for training's groups, which are not voted on

    def groups(self) -> Iterator[tuple[tuple[str, str | int], Group]]:
        return (((self.label or name, group.first.qid), group) for name, group in model_groups(self.path))


def write_report(folder: Path, options: VoteOptions, origin: Origin | None = None, first: Sequence[str] = ()) -> Path:
    """`first` names questions that get their details before the wrong ones, and those before the right ones."""
    runs = _training_runs(folder)
    evaluated = (
        [Source(folder / TRACES, _questions(origin or Origin.load(folder)))] if (folder / TRACES).exists() else []
    )
    saved = [source for run in runs for source in _saved_groups(run, origin if run == folder else None)]
    training = training_section(runs)
    if not (evaluated or saved or training):
        raise InputError(f"{folder} holds neither {TRACES} nor a training run")

    models: dict[str, ModelOverview] = {}
    entries: dict[tuple[str, str | int], Entry] = {}
    for source in evaluated + saved:
        for key, group in source.groups():
            if not source.label:
                models[key[0]] = models.get(key[0]) or ModelOverview(group, options)
                models[key[0]].add(group)
            entries[key] = _entry(key, group, None if source.label else options)

    details = Details()

    def fill(sources: list[Source], wanted: Callable[[Entry], bool], limit: int) -> None:
        for source in sources:
            for key, group in source.groups():
                if details.size >= limit:
                    return
                entry = entries[key]
                if "detail" not in entry and wanted(entry):
                    result = None if source.label else vote("rtwi", group.ballots, group.live or options)
                    entry["detail"] = details.add(group, result, source.questions)

    fill(saved[::-1], lambda entry: True, DETAIL_BYTES // 4 if evaluated else DETAIL_BYTES)
    if first:
        fill(evaluated, lambda entry: str(entry["qid"]) in first, DETAIL_BYTES)
    fill(evaluated, lambda entry: not entry["correct"], DETAIL_BYTES)
    fill(evaluated, lambda entry: True, DETAIL_BYTES)
    with replacing(folder / "report.html") as file:
        file.write(_page(folder, results_section(models) + training, list(entries.values()), details))
    return folder / "report.html"


def _entry(key: tuple[str, str | int], group: Group, options: VoteOptions | None) -> Entry:
    result = options and vote("rtwi", group.ballots, group.live or options)
    return {
        "model": key[0],
        "qid": key[1],
        "question": str(group.first.question)[:200],
        "category": group.first.category,
        "truth": group.first.ground_truth,
        "answer": result and result.answer,
        "correct": result and group.is_right(result),
        "right": sum(bool(ballot.correct) for ballot in group.ballots),
        "traces": len(group.ballots),
    }


def _training_runs(folder: Path) -> list[Path]:
    """The folder itself, and the runs that an evaluation's model and adapters came from."""
    paths = [folder]
    if (folder / MANIFEST).exists():
        manifest = read_json(folder / MANIFEST)
        names = [manifest["shared"]["model"], *(each["adapter"] for each in manifest["models"].values())]
        paths += [Path(name) for name in names if name]
    return list(dict.fromkeys(path.parent if path.name.startswith("checkpoint-") else path for path in paths))


def _saved_groups(run: Path, origin: Origin | None) -> list[Source]:
    paths = sorted(run.glob("traces/step-*.jsonl"))
    questions = _questions(origin or Origin.load(run / "traces")) if paths else {}
    return [Source(path, questions, f"training {run.resolve().name}, {path.stem}") for path in paths]


def _questions(origin: Origin | None) -> Mapping[str, Question]:
    try:
        return origin.questions() if origin else {}
    except (InputError, OSError) as error:
        print(
            f"The report will lack some images ({error}). Name their source with `rtwi report --data`.", file=sys.stderr
        )
        return {}


def _page(folder: Path, overview: str, entries: list[Entry], details: Details) -> str:
    page, style, script = (
        files(__name__).joinpath(f"page.{kind}").read_text("utf-8") for kind in ("html", "css", "js")
    )
    blobs = (f'<script type="text/plain" id="{name}">{blob}</script>' for name, blob in details.blobs.items())
    return Template(page).substitute(
        title=escape(folder.resolve().name),
        style=style,
        overview=overview,
        entries=json.dumps(entries).replace("<", "\\u003c"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        blobs="\n".join(blobs),
    )
