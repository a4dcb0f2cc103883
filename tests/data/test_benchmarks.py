"""Each benchmark's loader, on made-up rows in its published layout."""

import base64
import csv
import io
import json
from collections import Counter

import datasets
import pytest
from PIL import Image

from rtwi_train import InputError, grade
from rtwi_train.data import load_questions
from rtwi_train.data.images import question_image
from rtwi_train.grading import needs_judge


def jpeg(width=40):
    Image.new("RGB", (width, 30)).save(buffer := io.BytesIO(), "JPEG")
    return buffer.getvalue()


def text_of(image):
    return base64.b64encode(image).decode()


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")

    def write_and_load(name, files):
        for relative, content in files.items():
            path = tmp_path / "copy" / relative
            path.parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, bytes):
                path.write_bytes(content)
            elif path.suffix == ".parquet":
                datasets.Dataset.from_list(content).to_parquet(path)
            elif path.suffix == ".tsv":
                with path.open("w", newline="") as file:
                    csv.writer(file, delimiter="\t").writerows([content[0], *(row.values() for row in content)])
            else:
                path.write_text("\n".join(map(json.dumps, content)) if path.suffix == ".jsonl" else json.dumps(content))
        return load_questions(f"{name}:{tmp_path / 'copy'}")

    return write_and_load


ANNOTATION = {"question": "Colour?", "options": ["red", "blue", "green", "grey"], "bbox": [[5, 6, 10, 20]]}
LISTED = {
    "image": "direct_attributes/sa_1.webp",
    "text": "Is (B) red?\n(A) blue\n(B) red\nAnswer with a letter.",
    "category": "direct_attributes",
    "question_id": "0",
    "label": "B",
}


def test_vstar_uses_the_listed_order_and_the_boxes_beside_the_image(load):
    files = {"test_questions.jsonl": [LISTED], "direct_attributes/sa_1.json": ANNOTATION, LISTED["image"]: jpeg()}
    [question] = load("vstar", files)
    assert (question.text, question.answer) == ("Is (B) red?\nA. blue\nB. red", "B")
    assert question.boxes == [[5, 6, 15, 26]]


def test_vstar_as_parquet(load):
    [question] = load("vstar", {"data/test-0.parquet": [{**LISTED, "image": {"bytes": jpeg(), "path": None}}]})
    assert (question.options, question.boxes) == (["blue", "red"], [])


def test_vstar_annotations_alone_are_shuffled_the_same_way_every_time(load):
    files = {
        f"relative_position/sa_{n}.{kind}": each
        for n in range(40)
        for kind, each in (("json", ANNOTATION), ("JPG", jpeg()))
    }
    questions = load("vstar", files)
    assert all(grade("\\boxed{red}", each.answer, each.options) for each in questions)
    assert max(Counter(each.answer for each in questions).values()) < 20
    assert load("vstar", {}) == questions


@pytest.mark.parametrize("kind", ["tsv", "parquet"])
def test_hr_bench(load, kind):
    row = {"question": "Which\none?", "A": "None", "B": "NA", "C": "007", "D": "x", "answer": "A", "category": "cross"}
    images = [text_of(jpeg()), "0", text_of(jpeg(50))]
    questions = load(
        "hrbench-8k", {f"hr_bench_8k.{kind}": [{"index": n, **row, "image": i} for n, i in enumerate(images)]}
    )
    assert questions[1].options == ["None", "NA", "007", "x"]
    assert [question_image(each).width for each in questions] == [40, 40, 50]
    assert questions[0].cluster == questions[1].cluster != questions[2].cluster


def test_tree_bench(load):
    row = {"image": text_of(jpeg()), "question": "Where?", "answer": "C", "A": "", "category": "Reasoning/Ordering"}
    spellings = [
        "A. left\nB. A big box\nC. right",
        "A. left B. A big box C. right",
        "A. left\nB A big box\nC. right",
        "",
    ]
    rows = [
        {"index": n, **row, "multi-choice options": s, "target_instances": "[[1, 2, 30, 20]]"}
        for n, s in enumerate(spellings)
    ]
    questions = load("treebench", {"TreeBench.tsv": rows})
    assert [each.options for each in questions] == [["left", "A big box", "right"]] * 3 + [[]]
    assert (questions[3].text, questions[3].boxes) == ("Where?", [[1, 2, 30, 20]])


@pytest.mark.parametrize("on_hub", [False, True])
def test_math_vision(load, on_hub):
    row = {"question": "Sum? <image1>\n<image2>", "subject": "algebra", "image": "images/1.jpg"}
    row |= {"decoded_image": {"bytes": jpeg(), "path": None}} if on_hub else {}
    rows = [
        {**row, "id": "1", "options": [], "answer": "\frac{36}{13}"},
        {**row, "id": "2", "options": ["None", "<image3>"], "answer": "A"},
        {**row, "id": "3", "options": [], "answer": "C"},
    ]
    files = {"data/test-00000.parquet": rows} if on_hub else {"data/test.jsonl": rows, "images/1.jpg": jpeg()}
    fraction, choice, letter = load("mathvision", files)
    assert grade("\\boxed{36/13}", fraction.answer)
    assert (choice.text, letter.answer) == ("Sum?\nA. None\nB. B", "C")


def test_logic_vista_reports_its_empty_row(load, capsys):
    row = {"imagename": "a.png", "question": "Which?", "answer": "A, C", "skill": ["inductive"]}
    entries = {"v1_1": row, "v1_382": {**row, "question": "", "answer": ""}}
    [question] = load("logicvista", {"data/dataset.json": entries, "data/images/a.png": jpeg()})
    assert (question.id, question.answer, question.category) == ("v1_1", "A, C", "inductive")
    error = capsys.readouterr().err
    assert "row 2: no question and no answer" in error and "the published one has 448" in error


def test_a_broken_copy_is_an_error(load):
    row = {"imagename": "gone.png", "question": "Which?", "answer": "A"}
    with pytest.raises(InputError, match="no image file"):
        load("logicvista", {"data/dataset.json": {"a": row, "b": row}})
    with pytest.raises(InputError, match=r"not a copy of treebench: it has no TreeBench\.tsv"):
        load("treebench", {})


def test_visual_probe(load):
    files = {}
    for part in ("Easy", "Medium", "Hard"):
        row = {
            "doc_id": part,
            "problem": "<image>\nWhat?",
            "solution": "a cat",
            "data_source": f"visual_probe_{part.lower()}",
        }
        files[f"VisualProbe_{part}/val.json"] = [{**row, "images": [f"VisualProbe_{part}/data/1.jpg"]}]
        files[f"VisualProbe_{part}/data/1.jpg"] = jpeg()
    questions = load("visualprobe", files)
    assert [(each.category, each.text, needs_judge(each)) for each in questions] == [
        (part, "What?", True) for part in ("easy", "medium", "hard")
    ]


def test_deep_eyes(load):
    row = {
        "prompt": [
            {"role": "system", "content": "Tools"},
            {"role": "user", "content": "<image>\nMost?\nA. x\nB. y\nThink."},
        ],
        "images": [{"bytes": jpeg(8), "path": None}],
        "data_source": "chart",
        "reward_model": {"ground_truth": "B", "style": "model"},
        "extra_info": {"question": "Most?", "index": "0"},
    }
    first, second = load(
        "deepeyes-47k", {"data_v0.8_visual_toolbox_v2.parquet": [row], "data_thinklite.parquet": [row]}
    )
    assert (first.text, needs_judge(first), question_image(first).width) == ("Most?\nA. x\nB. y", True, 8)
    assert first.id != second.id


def test_a_name_alone_reads_the_hubs_snapshot(load, tmp_path, monkeypatch):
    local, asked = load("vstar", {"test_questions.jsonl": [LISTED], LISTED["image"]: jpeg()}), []

    def snapshot(repository, repo_type, allow_patterns):
        asked.append((repository, repo_type))
        return tmp_path / "copy"

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot)
    assert load_questions("vstar") == local
    assert asked == [("craigwu/vstar_bench", "dataset")]
