"""Question files, images and trace files, good and bad."""

import base64
import io
import json

import numpy as np
import pytest
from PIL import Image

from rtwi_train import InputError
from rtwi_train.cli import main
from rtwi_train.core.trace_files import read_groups, read_traces, write_traces
from rtwi_train.data import load_questions
from rtwi_train.data.images import image_size, load_image, question_image
from traces import make_trace

ROW = {"image": "a.png", "question": "Why?", "answer": "B", "options": ["x", "y"], "boxes": [[1, 2, 30, 20]]}
TRACE = {"qid": 0, "idx": 0, "pred_answer": "A", "entropy": [0.1, 0.2], "turn_boundaries": [[0, 1]]}


@pytest.fixture
def write(tmp_path):
    Image.new("RGB", (40, 30), "red").save(tmp_path / "a.png")

    def write_rows(*rows):
        lines = (row if isinstance(row, str) else json.dumps(row) for row in rows)
        (tmp_path / "rows.jsonl").write_text("\n".join(lines), encoding="utf-8")
        return tmp_path / "rows.jsonl"

    return write_rows


def test_a_row_as_the_data_command_prints_it(write, capsys):
    main(["data", str(write(ROW)), "--jsonl"])
    expected = {**ROW, "id": "0", "category": None, "image_size": [40, 30]}
    del expected["image"]
    assert json.loads(capsys.readouterr().out) == expected


def test_untidy_files_read_like_clean_ones(write):
    clean = load_questions(write(ROW, ROW))
    untidy = json.dumps({name.title(): value for name, value in {**ROW, "image": ".\\a.png", "id": None}.items()})
    assert load_questions(write("\ufeff" + untidy + "\r", " ", untidy, "")) == clean


def test_answers_stay_as_typed(write):
    rows = [f'{{"image": "a.png", "question": "?", "answer": {each}}}' for each in ('"007"', "1.50", "0", '"None"')]
    assert [question.answer for question in load_questions(write(*rows))] == ["007", "1.50", "0", "None"]


@pytest.mark.parametrize("prefix", ["", "data:image/png;base64,"])
def test_embedded_images(write, tmp_path, prefix):
    encoded = base64.b64encode((tmp_path / "a.png").read_bytes()).decode()
    [question] = load_questions(write({**ROW, "image": prefix + encoded}))
    assert question_image(question).getpixel((39, 29)) == (255, 0, 0)


def test_every_bad_row_is_named(write):
    bad = {
        "not JSON": "{oops",
        "found a list": "[1]",
        "nested too deeply": "[" * 100_000,
        "no answer": {"image": "a.png", "question": "?"},
        "no image file at": {**ROW, "image": "b.png"},
        "cannot read the image": {**ROW, "image": "rows.jsonl"},
        "neither the letter nor the text": {**ROW, "answer": "C"},
        "options must be a list": {**ROW, "options": "x, y"},
        "boxes must be a list": {**ROW, "boxes": [[1, 2, 3]]},
        "under a pixel": {**ROW, "boxes": [[0.1, 0.1, 0.5, 0.5]]},
        "outside the 40 x 30 image": {**ROW, "boxes": [[50, 0, 60, 9]]},
        "used twice": {**ROW, "id": 0},
    }
    path = write(ROW, *bad.values())
    with pytest.raises(InputError) as caught:
        load_questions(path)
    for number, (cause, line) in enumerate(zip(bad, str(caught.value).splitlines(), strict=True), 2):
        assert line.startswith(f"{path}, line {number}: ")
        assert cause in line


def test_missing_empty_and_foreign_files(write, tmp_path):
    (tmp_path / "wide.jsonl").write_text(json.dumps(ROW), encoding="utf-16")
    for path, cause in (
        (tmp_path / "no.jsonl", "No such file"),
        (write(), "no questions"),
        (tmp_path / "wide.jsonl", "UTF-8"),
    ):
        with pytest.raises(InputError, match=cause):
            load_questions(path)


def saved(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


@pytest.mark.parametrize(
    ("file", "colour"),
    [
        (saved(Image.new("RGBA", (4, 4), (0, 0, 0, 0)), "PNG"), (255, 255, 255)),
        (saved(Image.fromarray(np.full((4, 4), 0x8000, np.uint16)), "PNG"), (128, 128, 128)),
        (saved(Image.new("L", (4, 4), 9), "WEBP", lossless=True), (9, 9, 9)),
        (saved(Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "TIFF"), (255, 0, 0)),
        (saved(Image.fromarray(np.full((4, 4), 0x8000, np.int32)), "TIFF"), (128, 128, 128)),
    ],
    ids=["transparent", "16-bit", "grey", "CMYK", "16 bits in 32"],
)
def test_image_modes(file, colour):
    assert load_image(file).getpixel((0, 0)) == colour


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_rotated_photographs_stand_upright(kind):
    exif = Image.Exif()
    exif[274] = 6
    file = saved(Image.new("RGB", (40, 30)), kind, exif=exif)
    assert image_size(file) == load_image(file).size == (30, 40)


def test_traces_survive_a_round_trip(tmp_path):
    traces = [make_trace([0.1, 1 / 3], [0.5], answer="é\u2028\n", idx=n, rewards={"leap": 0.25}) for n in range(2)]
    with (tmp_path / "t.jsonl").open("w") as file:
        write_traces(file, traces)
    assert list(read_traces(tmp_path / "t.jsonl")) == traces


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"qid": 0}, "line 2: a trace needs idx, pred_answer"),
        ({**TRACE, "version": 2}, "line 2: trace format 2"),
        ({**TRACE, "idx": "1"}, "line 2: idx cannot hold"),
        ({**TRACE, "entropy": [0.1, None]}, "line 2: entropy cannot hold"),
        ({**TRACE, "entropy": [0.1, float("nan")]}, "line 2: entropy cannot hold"),
        ({**TRACE, "turn_boundaries": [[0, 2]]}, "line 2: turn .* within 2 tokens"),
        ({**TRACE, "turn_boundaries": []}, "line 2: turn_boundaries is empty"),
        (json.dumps(TRACE)[:-9], "line 2: not JSON"),
        (TRACE, "two traces with the same idx"),
    ],
)
def test_bad_traces(write, row, cause):
    with pytest.raises(InputError, match=cause):
        list(read_groups(write(TRACE, row)))


def test_commands_report_bad_input_in_one_line(tmp_path, capsys):
    with pytest.raises(SystemExit) as caught:
        main(["vote", str(tmp_path / "absent.jsonl")])
    assert caught.value.code == 2
    assert capsys.readouterr().err == f"rtwi vote: error: {tmp_path / 'absent.jsonl'}: No such file or directory\n"
