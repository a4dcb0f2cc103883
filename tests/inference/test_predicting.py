"""`rtwi predict`, `ask_many`, and the forms that an image may take."""

import csv
import json
import os
import shutil
from io import BytesIO, StringIO
from pathlib import Path

import numpy as np
import pytest
import torch

import tiny
from launching import launch
from rtwi_train import InputError, Question, Reasoner
from rtwi_train.cli import main
from rtwi_train.core.trace_files import read_groups
from rtwi_train.data.images import as_source, load_image
from rtwi_train.inference.answer import Answer
from rtwi_train.inference.predictions import write_predictions
from vllm_stand_in import StandIn

TRACES = Path("out.jsonl.run/traces.jsonl")


@pytest.fixture
def command(learner, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number in range(4):
        shutil.copy(learner / f"q{number}.png", ".")
    Path("work.csv").write_text("image,question\n" + "".join(f"q{n}.png,What is it?\n" for n in range(4)))
    return ["predict", "--model", str(learner / "model"), "--data", "work.csv", "--budget", "6", "--warmup", "3"]


def rows(path="out.jsonl"):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def refusal(arguments, capsys):
    with pytest.raises(SystemExit):
        main(arguments)
    return capsys.readouterr().err


@pytest.mark.slow
def test_predictions_are_the_votes_of_their_traces_and_continue_after_a_kill(command, capsys):
    command += ["--out", "out.jsonl"]
    main(command)
    assert "4/4" in capsys.readouterr().err
    first = rows()
    assert [(row["id"], row["images"]) for row in first] == [
        (str(n), [str(Path.cwd() / f"q{n}.png")]) for n in range(4)
    ]
    main(["vote", str(TRACES), "--jsonl"])
    voted = sorted(map(json.loads, capsys.readouterr().out.splitlines()), key=lambda row: row["qid"])
    assert [(row["answer"], row["tokens"]) for row in first] == [(row["answer"], row["tokens"]) for row in voted]
    groups = list(read_groups(TRACES))
    for group in groups:
        row = first[int(group[0].qid)]
        looked = [box for trace in group if trace.answer == row["answer"] for box in trace.turns[0].boxes]
        assert row["boxes"] and all(box in looked for box in row["boxes"]) and group[0].live["warmup"] == 3

    kept = b"".join(TRACES.read_bytes().splitlines(keepends=True)[: len(groups[0]) + len(groups[1])])
    os.truncate(TRACES, len(kept) + 100)
    os.remove("out.jsonl")
    main(command)
    assert "2/2" in capsys.readouterr().err and TRACES.read_bytes().startswith(kept)
    assert [row["id"] for row in rows()] == list("0123")
    assert all(first[int(group[0].qid)] in rows() for group in groups[:2])
    assert "budget was 6 and is now 7" in refusal([*command, "--budget", "7"], capsys)


@pytest.mark.slow
def test_a_damaged_image_costs_only_its_own_row(command, learner, capsys):
    os.truncate("q1.png", 200)
    assert "q1.png" in refusal([*command, "--out", "out.csv"], capsys)
    assert [line[:3] for line in Path("out.csv").read_text().splitlines()[1:]] == ['"0"', '"2"', '"3"']
    shutil.copy(learner / "q1.png", ".")
    main([*command, "--out", "out.csv"])
    assert len(Path("out.csv").read_text().splitlines()) == 5


@pytest.mark.parametrize(("out", "message"), [("work.csv", "did not write it"), ("out.xlsx", ".jsonl or .csv")])
def test_a_bad_output_is_refused_before_anything_is_read(tmp_path, monkeypatch, capsys, out, message):
    monkeypatch.chdir(tmp_path)
    Path("work.csv").write_text("mine")
    assert message in refusal(["predict", "--data", "work.csv", "--out", out], capsys)
    assert os.listdir() == ["work.csv"] and Path("work.csv").read_text() == "mine"


def test_text_in_a_csv_stays_text(tmp_path):
    changed = ["=1+1", " =A1", "+SUM(A1)", "-2+3", "@cmd", "\tx", "007", "3/4", "1e5", "10:30", "1.50", "1" * 16, "'a"]
    kept = ["red", "3 apples", "-5", "0.25", "42", 'a,"b"\n=c', "红色", "B"]
    questions = [Question(text, None, text, "") for text in changed + kept]
    answers = [Answer(q.id, None, 0.5, [[1, 2, 3, 4]], [0], 9, 0, 0, [], None, q) for q in questions]
    write_predictions(tmp_path / "out.csv", questions, reversed(answers))
    assert (tmp_path / "out.csv").read_bytes().startswith(b"\xef\xbb\xbfid,")
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        read = list(csv.DictReader(file))
    for column in ("id", "question", "answer"):
        assert [row[column] for row in read] == [f"'{text}" for text in changed] + kept
    assert (json.loads(read[0]["boxes"]), read[0]["share"], read[0]["option"]) == ([[1, 2, 3, 4]], "0.5", "")


@pytest.mark.slow
@pytest.mark.distributed
def test_ranks_share_out_the_predictions(command):
    command += ["--top-k", "1", "--limit", "3", "--out"]
    assert launch("ddp", "-m", "rtwi_train", *command, "two.jsonl").count("3 predictions") == 1
    main([*command, "out.jsonl"])
    assert rows("two.jsonl") == rows() and len(rows()) == 3


@pytest.mark.slow
def test_predicting_on_vllm(command, learner):
    command += ["--limit", "2", "--budget", "2", "--out", "out.jsonl"]
    with StandIn(str(learner / "model")) as server:
        main([*command, "--vllm-url", server.url])
        server.shutdown()
    assert len(rows()) == 2 and len(server.requests) == sum(len(t.turns) for g in read_groups(TRACES) for t in g)


@pytest.mark.slow
def test_asking_many_gives_what_asking_each_does(learner, tmp_path):
    reasoner, images = Reasoner(learner / "model", top_k=1, budget=2), [tiny.noise(128, 64 * n, n) for n in (1, 2, 3)]
    images[1].save(file := BytesIO(), "PNG")
    given = [np.asarray(images[0]), file, images[2]]
    data = [{"image": image, "question": "What is it?"} for image in given]
    alone = [reasoner.ask(image, "What is it?") for image in given]
    for answers in (reasoner.ask_many(data), reasoner.ask_many(data, out=tmp_path / "out.jsonl")):
        assert [answer.record() for answer in answers] == [answer.record() for answer in alone]
        for answer, image in zip(answers, images, strict=True):
            assert answer.crops[0].tobytes() == image.crop(answer.boxes[0]).tobytes()
    assert [row["boxes"] for row in rows(tmp_path / "out.jsonl")] == [answer.boxes for answer in alone]


def test_every_form_of_an_image_gives_the_same_pixels():
    image = tiny.noise(7, 5)
    image.save(file := BytesIO(), "PNG")
    pixels = np.array(image)
    opaque, tensor = np.array(image.convert("RGBA")), torch.from_numpy(pixels).permute(2, 0, 1)
    forms = [
        file,
        file,
        file.getvalue(),
        file.getbuffer(),
        pixels,
        opaque,
        pixels * np.uint16(257),
        tensor,
        tensor / 255,
    ]
    for form in forms:
        assert np.array_equal(load_image(as_source(form)), pixels)
    for grey in (pixels[..., 0], pixels[..., :1], tensor[:1]):
        assert np.array_equal(load_image(as_source(grey)), pixels[..., [0, 0, 0]])


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (np.full((5, 5, 3), 200.0), "no known range"),
        (np.full((5, 5), np.nan), "no known range"),
        (np.zeros((2, 5, 5, 3), np.uint8), "not one image"),
        (np.zeros((0, 5), np.uint8), "not one image"),
        (StringIO("text"), "binary mode"),
        (7, "not 7"),
    ],
)
def test_what_is_no_image_is_refused(image, message):
    with pytest.raises(InputError, match=message):
        as_source(image)
