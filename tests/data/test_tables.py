"""Users' tables in every format read alike."""

import base64
import csv
import io
import json

import datasets
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from rtwi_train import InputError, grade
from rtwi_train.cli import main
from rtwi_train.data import load_questions
from rtwi_train.data.images import Encoded, question_image
from rtwi_train.data.tables import read_table

ROWS = [
    {"id": "007", "image": "pictures/a.png", "question": 'Say "why";\nor, not?', "answer": "NA", "options": []},
    {"id": "NA", "image": "pictures/a.png", "question": "Größe?", "answer": "None", "options": ["None", "1.50"]},
]
EXPECTED = [(row["id"], row["question"], row["answer"], row["options"], (255, 0, 0)) for row in ROWS]


@pytest.fixture(autouse=True)
def picture(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    (tmp_path / "pictures").mkdir()
    Image.new("RGB", (40, 30), "red").save(tmp_path / "pictures/a.png")
    return tmp_path / "pictures/a.png"


def read(source, *columns):
    questions = load_questions(source, columns)
    return [(q.id, q.question, q.answer, q.options, question_image(q).getpixel((0, 0))) for q in questions]


def table(rows, delimiter=",", spell=json.dumps):
    text = io.StringIO()
    writer = csv.DictWriter(text, rows[0], delimiter=delimiter)
    writer.writeheader()
    writer.writerows(
        {name: spell(cell) if isinstance(cell, list) else cell for name, cell in row.items()} for row in rows
    )
    return text.getvalue()


FILES = {
    "list.json": json.dumps(ROWS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "keyed.json": json.dumps({row["id"]: {k: v for k, v in row.items() if k != "id"} for row in ROWS}),
    "choices.json": json.dumps(ROWS).replace('"options"', '"Choices"'),
    "plain.csv": table(ROWS),
    "python.csv": table(ROWS, spell=repr),
    "tabs.TSV": table(ROWS, "\t"),
    "excel.csv": "\ufeffMy questions;;\r\n;;\r\n"
    + table([{k.upper(): v for k, v in r.items()} for r in ROWS], ";")
    + ";;\r\n",
    "windows.csv": table([{**row, "image": "C:\\Users\\me\\pictures\\a.png"} for row in ROWS]),
    "letters.csv": table(
        [{**r, "options": "", **dict(zip("ABC", [*r["options"], "", "", ""], strict=False))} for r in ROWS]
    ),
}


@pytest.mark.parametrize("name", FILES)
def test_text_formats(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name].encode())
    assert read(tmp_path / name) == EXPECTED


def test_columns_can_be_mapped(tmp_path):
    rows = [{**row, "Prompt": row["question"], "question": "unused"} for row in ROWS]
    (tmp_path / "q.csv").write_text(table(rows), encoding="utf-8")
    assert read(tmp_path / "q.csv", "question=prompt") == EXPECTED
    with pytest.raises(InputError, match="no row has the mapped column 'choises'"):
        read(tmp_path / "q.csv", "options=choises")
    with pytest.raises(InputError, match="FIELD=COLUMN"):
        read(tmp_path / "q.csv", "prompt=question")


def test_arrow_sources_keep_their_images_on_disk(tmp_path, picture):
    rows = [{**row, "image": {"bytes": picture.read_bytes(), "path": None}} for row in ROWS]
    dataset = datasets.Dataset.from_list(rows).cast_column("image", datasets.Image())
    (tmp_path / "set[1]").mkdir()
    (tmp_path / "repo").mkdir()
    for name in ("set[1]/q.parquet", "repo/train.parquet", "repo/test.parquet"):
        with (tmp_path / name).open("wb") as file:
            dataset.to_parquet(file)
    for source in (tmp_path / "set[1]/q.parquet", f"hub:{tmp_path / 'repo'},split=test", dataset):
        assert read(source) == EXPECTED
        assert all(isinstance(question.image, Encoded) for question in load_questions(source))
    with pytest.raises(InputError, match="has the splits train, test; choose one"):
        read(f"hub:{tmp_path / 'repo'}")


def test_large_embedded_cells_are_stored_once(tmp_path):
    Image.effect_noise((600, 600), 90).save(buffer := io.BytesIO(), "PNG")
    rows = [{**row, "image": base64.b64encode(buffer.getvalue()).decode()} for row in ROWS]
    (tmp_path / "q.tsv").write_text(table(rows, "\t"), encoding="utf-8")
    first, second = load_questions(tmp_path / "q.tsv")
    assert first.image == second.image
    assert first.image.read() == buffer.getvalue()


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("q.csv", "picture;query;label\na;b;c", "--columns image=picture question=query answer=label"),
        ("q.csv", "image,question,answer\npictures/a.png,Red, or blue?,red", "line 2: more cells than the 3 columns"),
        ("q.csv", 'image,question,answer\npictures/a.png,"Why?,red\na,b,c', "line 2: its quotation marks"),
        ("q.csv", "image,question,answer,answer\n", "two columns are named answer"),
        ("q.csv", "image,question,answer,Answer\npictures/a.png,?,x,y", "but for letter case"),
        ("q.csv", "image,question,answer,A,B,C\npictures/a.png,?,A,x,,z", "A, C have a gap"),
        ("q.csv", "image,question,answer,A,B,C,D,E\npictures/a.png,?,A,cat,dog,,,bird", "A, B, E have a gap. Fill"),
        ("q.csv", "image,question,answer,A,B,C,D,E\npictures/a.png,?,C,,,fish,bird,", "C, D have a gap"),
        ("q.jsonl", '{"image": "pictures/a.png", "question": "?", "answer": "C", "C": 1, "D": 2}', "C, D have a gap"),
        ("q.csv", 'image,question,answer\na.png,"Exit?,left\na.png,15",yes', "line 2.*join 2 lines.*double it"),
        ("q.csv", "image,question,answer,options\npictures/a.png,?,A,['x' 'y']", "options must be a list"),
        ("q.json", '{"a": 1}\n{"a": 2}', "line 2.*name it .jsonl"),
        ("q.json", '{"train": [{}], "test": [{}]}', "expected one list of rows"),
        ("q.csv", "image,question,answer,option_a\npictures/a.png,?,A,x", "options seem to be in option_a"),
        ("q.parquet", "text", "cannot be loaded"),
        ("q.xlsx", "", "ends in one of"),
    ],
)
def test_unreadable_tables_say_why(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=cause):
        read(tmp_path / name)


def test_stray_quotation_marks_in_a_tsv_are_text(tmp_path):
    rows = [('"Exit is on which door?', "left"), ("What colour?", "red"), ('Screen size 15"', "yes")]
    rows += [('"Stop" is on which sign?', '"A'), ("How wide?", '3"'), ('"Why?', "so")]
    quoted = 'pictures/a.png\t"Two\n\t""lines""\t"\tyes\n'
    lines = [f"pictures/a.png\t{question}\t{answer}\r\n" for question, answer in rows]
    (tmp_path / "q.tsv").write_text("".join(["image\tquestion\tanswer\n", quoted, *lines]))
    assert [row[1:3] for row in read(tmp_path / "q.tsv")] == [('Two\n\t"lines"', "yes"), *rows]
    (tmp_path / "text.tsv").write_text("question\tanswer\n" + "".join("\t".join(row) + "\n" for row in rows))
    assert [(q.question, q.answer) for q in load_questions(tmp_path / "text.tsv", ["image=none"])] == rows


@given(st.lists(st.text('a ,;\t"\n', max_size=8), min_size=1, max_size=3), st.sampled_from(",;\t"))
def test_whatever_a_csv_writer_quotes_is_read_back(tmp_path_factory, texts, delimiter):
    rows = [{"image": "a.png", "question": f"{text}?", "answer": f"!{text}"} for text in texts]
    (path := tmp_path_factory.getbasetemp() / "written.csv").write_bytes(table(rows, delimiter).encode())
    assert [row["answer"] for _, row in read_table(path)] == [row["answer"] for row in rows]


@pytest.mark.parametrize(
    ("options", "answer", "keys"),
    [
        (["C", "A", "D", "B"], "C", {"letter": "C", "text": "A"}),
        (["O", "A", "B", "AB"], "(a)", {"letter": "A", "text": "B"}),
        (["1", "2", "3", "4"], 2, {"index": "C", "text": "B"}),
    ],
)
def test_an_answer_that_can_name_two_options_must_be_settled(picture, options, answer, keys):
    rows = [{"image": picture, "question": "Which?", "options": options, "answer": answer}]
    with pytest.raises(InputError, match=r"is ambiguous.*answer_text=answer"):
        load_questions(rows)
    for kind, key in keys.items():
        [question] = load_questions(load_questions(rows, [f"answer_{kind}=answer"]))
        assert [letter for letter in "ABCD" if grade(f"\\boxed{{{letter}}}", question.answer, options)] == [key]


def test_plain_answers_and_other_columns_need_no_settling(picture):
    rows = [{"options": list("ABC"), "answer": "B"}, {"options": [1, 2, 3], "answer": 2}]
    rows += [{"options": list("OAB"), "answer": "B. A"}, {"A": "y", "B": "x", "answer": "x", "h": 9, "x": 4}]
    questions = load_questions([{"image": picture, "question": "Which?", **row} for row in rows])
    assert [grade("\\boxed{B}", question.answer, question.options) for question in questions] == [True] * 4


def test_no_bad_row_goes_unmentioned(tmp_path, capsys):
    (tmp_path / "q.csv").write_text("image,question,answer\n" + "gone.png,?,1\n" * 30 + "pictures/a.png,?,1\n")
    with pytest.raises(SystemExit):
        main(["data", str(tmp_path / "q.csv")])
    assert capsys.readouterr().err.count("no image file") == 30
    assert [question.id for question in load_questions(tmp_path / "q.csv", skip_bad_rows=True)] == ["30"]
    assert "Leaving out 30 bad rows" in capsys.readouterr().err
