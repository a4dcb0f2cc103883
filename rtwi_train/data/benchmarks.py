"""Benchmarks and training sets by name, from the Hub or from a local copy in the same layout."""

import hashlib
import random
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from string import ascii_uppercase

from rtwi_train.core.errors import InputError
from rtwi_train.core.files import read_json
from rtwi_train.core.question import lettered
from rtwi_train.data.columns import Columns
from rtwi_train.data.images import Encoded
from rtwi_train.data.rows import Reading, as_list
from rtwi_train.data.tables import Row, Table, read_table

Convert = Callable[[Row, Path], Row]  # a native row and its file, to a row of ours


@dataclass(frozen=True)
class Layout:
    pattern: str
    convert: Convert
    read: Callable[[Path], Table] = read_table


@dataclass(frozen=True)
class Benchmark:
    repository: str
    layouts: Sequence[Layout]  # the first whose files exist is read
    rows: int | None  # as published, where that is known
    download: Sequence[str] | None = None  # None: the whole repository

    def read(self, name: str, folder: Path | None, reading: Reading) -> None:
        folder, columns = folder or self._download(name), Columns()
        columns.answer_kind = "answer_letter"  # as in every published set
        columns.required = ("image", "question", "answer")
        for layout in self.layouts:
            if paths := sorted(folder.glob(layout.pattern)):
                for path in paths:
                    reading.add(_converted(layout.read(path), layout.convert, path), path.parent, columns)
                return
        patterns = " or ".join(layout.pattern for layout in self.layouts)
        raise InputError(f"{folder} is not a copy of {name}: it has no {patterns}")

    def _download(self, name: str) -> Path:
        from huggingface_hub import snapshot_download

        patterns = list(self.download) if self.download else None
        try:
            return Path(snapshot_download(self.repository, repo_type="dataset", allow_patterns=patterns))
        except Exception as error:  # the Hub's errors have several base classes
            reason = str(error).strip().partition("\n")[0]
            raise InputError(
                f"cannot download {self.repository} ({reason}). For a local copy, write {name}:FOLDER"
            ) from None


def _converted(table: Table, convert: Convert, path: Path) -> Table:
    for place, row in table:
        try:
            yield place, row if isinstance(row, ValueError) else convert(row, path)
        except KeyError as error:
            yield place, ValueError(f"no column {error}")
        except (ValueError, TypeError, IndexError) as error:
            yield place, ValueError(str(error))


def split_options(text: str, marker: str) -> tuple[str, list[str]]:
    """The text before option A, and the options. `marker` is a pattern with `{}` for the letter."""
    bounds: list[tuple[int, int]] = []
    for letter in ascii_uppercase:
        # A letter that starts a line is the better sign: an option's text may itself hold "B. ".
        patterns = (re.compile(start + marker.format(letter), re.MULTILINE) for start in (r"^[ \t]*", r"(?<!\S)"))
        found = next(filter(None, (each.search(text, bounds[-1][1] if bounds else 0) for each in patterns)), None)
        if not found:
            break
        bounds.append(found.span())
    starts = [start for start, _ in bounds] + [len(text)]
    return text[: starts[0]].strip(), [
        text[end:stop].strip() for (_, end), stop in zip(bounds, starts[1:], strict=True)
    ]


def _vstar_boxes(annotation: Row) -> list[list[float]]:
    return [[x, y, x + width, y + height] for x, y, width, height in annotation.get("bbox", [])]


def _vstar_listed(row: Row, path: Path) -> Row:
    """The benchmark's own option order, with the boxes from the file beside the image."""
    question, options = split_options(row["text"], r"\({}\) ?")
    beside = (path.parent / row["image"]).with_suffix(".json") if isinstance(row["image"], str) else None
    return {
        "id": row["question_id"],
        "image": row["image"],
        "question": question,
        "options": [option.partition("\n")[0] for option in options],  # an instruction follows the last
        "answer": row["label"],
        "category": row["category"],
        "boxes": _vstar_boxes(read_json(beside)) if beside and beside.is_file() else [],
    }


def _vstar_annotation(row: Row, path: Path) -> Row:
    """These files list the right option first, so the options are shuffled, the same way every time."""
    name = f"{path.parent.name}/{path.stem}"
    order = random.Random(name).sample(range(len(row["options"])), len(row["options"]))
    images = [each for each in path.parent.glob(f"{path.stem}.*") if each.stem == path.stem and each != path]
    return {
        "id": name,
        "image": min(images).absolute() if images else path.stem,
        "question": row["question"],
        "options": [row["options"][index] for index in order],
        "answer": ascii_uppercase[order.index(0)],
        "category": path.parent.name,
        "boxes": _vstar_boxes(row),
    }


def _one_row(path: Path) -> Table:
    yield str(path), read_json(path)


def _with_shared_images(path: Path) -> Table:
    """In these tables, a short image cell holds the index of the row that has the image."""

    def rows() -> Iterator[Row]:
        return (row for _, row in read_table(path) if not isinstance(row, ValueError))

    def short(row: Row) -> bool:
        return isinstance(row.get("image"), str) and len(row["image"]) <= 64

    wanted = {row["image"] for row in rows() if short(row)}
    images = {str(row["index"]): row["image"] for row in rows() if str(row.get("index")) in wanted} if wanted else {}
    for place, row in read_table(path):
        if not isinstance(row, ValueError) and short(row):
            row["image"] = images.get(row["image"], row["image"])
        yield place, row


def _hr_bench(row: Row, path: Path) -> Row:
    image = row["image"].read() if isinstance(row["image"], Encoded) else row["image"].encode()
    return {
        **{name: row[name] for name in ("image", "question", "answer", "category", "A", "B", "C", "D")},
        "id": row["index"],
        # Each question comes in four option orders, and different questions share their wording.
        "cluster": hashlib.sha256(row["question"].encode() + image).hexdigest()[:16],
    }


def _tree_bench(row: Row, path: Path) -> Row:
    """The options come from their one string, since the lettered columns lose some."""
    text = row["multi-choice options"] or ""
    _, options = split_options(text, r"{}(?:\.\s*|(?<![^\n].) )")
    usable = len(options) > 1 and all(options) and row["answer"].strip() in ascii_uppercase[: len(options)]
    return {
        **{name: row[name] for name in ("image", "answer", "category")},
        "id": row["index"],
        "question": row["question"] if usable else f"{row['question']}\n{text}",
        "options": options if usable else [],
        "boxes": as_list("target_instances", row["target_instances"] or []),
    }


def _without_markers(text: str) -> str:
    return re.sub(r"<image\d*>", "", text).strip()


def _math_vision(row: Row, path: Path) -> Row:
    options = lettered(row["options"] or []).items()
    return {
        "id": row["id"],
        "image": row.get("decoded_image") or (path.parent.parent / row["image"]).absolute(),
        "question": _without_markers(row["question"]),
        "options": [_without_markers(option) or letter for letter, option in options],
        "answer": row["answer"].replace("\f", "\\f"),  # one \frac was saved as a form feed
        "category": row["subject"],
        "free_text": False,
    }


def _logic_vista(row: Row, path: Path) -> Row:
    skill = row.get("skill")
    return {
        "id": row.get("id"),
        "image": row.get("image") or f"images/{row['imagename']}",
        "question": row["question"],
        "answer": row["answer"],
        "category": skill[0] if skill and isinstance(skill, list) else skill or None,
        "free_text": False,
    }


def _visual_probe(row: Row, path: Path) -> Row:
    return {
        "id": row["doc_id"],
        "image": [image.partition("/")[2] for image in row["images"]],  # paths start with the repository's name
        "question": _without_markers(row["problem"]),
        "answer": row["solution"],
        "category": row["data_source"].removeprefix("visual_probe_"),
        "free_text": True,
    }


def _deep_eyes(row: Row, path: Path) -> Row:
    """The prompt holds another system's tool instructions, so only option lines are taken from it."""
    question = _without_markers(row["extra_info"]["question"])
    options = re.findall(r"^\(?[A-Z][.)] .*$", row["prompt"][-1]["content"], re.MULTILINE)
    return {
        "image": row["images"],
        "question": "\n".join([question, *(line for line in options if line.strip() not in question)]),
        "answer": row["reward_model"]["ground_truth"],
        "category": row["data_source"],
        "free_text": True,
    }


def _hr_bench_of(size: str) -> Benchmark:
    files = [f"hr_bench_{size}.parquet", f"hr_bench_{size}.tsv"]
    return Benchmark(
        "DreamMr/HR-Bench", [Layout(each, _hr_bench, _with_shared_images) for each in files], 800, files[1:]
    )


def _math_vision_of(split: str, rows: int) -> Benchmark:
    files = [f"data/{split}.jsonl", f"data/{split}-*.parquet"]
    return Benchmark("MathLLMs/MathVision", [Layout(each, _math_vision) for each in files], rows, files[1:])


def _visual_probe_of(part: str, file: str, rows: int | None) -> Benchmark:
    layouts = map(partial(Layout, convert=_visual_probe), [f"VisualProbe_{part}/{file}", file])
    return Benchmark(f"Mini-o3/VisualProbe_{part}", list(layouts), rows)


_VSTAR_LAYOUTS = [
    Layout("test_questions.jsonl", _vstar_listed),
    Layout("**/test*.parquet", _vstar_listed),
    Layout("[dr]*_[ap]*/*.json", _vstar_annotation, _one_row),  # direct_attributes and relative_position
]
_LOGIC_VISTA_LAYOUTS = [Layout(each, _logic_vista) for each in ("**/dataset.json", "**/test*.parquet")]
_PROBES = {"Easy": 141, "Medium": 268, "Hard": 106}

BENCHMARKS: dict[str, list[Benchmark]] = {
    "vstar": [Benchmark("craigwu/vstar_bench", _VSTAR_LAYOUTS, 191)],
    "hrbench-4k": [_hr_bench_of("4k")],
    "hrbench-8k": [_hr_bench_of("8k")],
    "treebench": [Benchmark("HaochenWang/TreeBench", [Layout("TreeBench.tsv", _tree_bench, _with_shared_images)], 405)],
    "mathvision": [_math_vision_of("test", 3040)],
    "mathvision-mini": [_math_vision_of("testmini", 304)],
    "logicvista": [Benchmark("lscpku/LogicVista", _LOGIC_VISTA_LAYOUTS, 448)],
    "visualprobe": [_visual_probe_of(part, "val.json", rows) for part, rows in _PROBES.items()],
    **{f"visualprobe-{part.lower()}": [_visual_probe_of(part, "val.json", rows)] for part, rows in _PROBES.items()},
    "visualprobe-train": [_visual_probe_of("train", "train.json", None)],
    "deepeyes-47k": [Benchmark("ChenShawn/DeepEyes-Datasets-47k", [Layout("data_*.parquet", _deep_eyes)], None)],
}
