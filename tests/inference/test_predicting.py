"""`rtwi predict`, `ask_many`, and the forms that an image may take."""

import csv
import json
import os
import shutil
import signal
from io import BytesIO, StringIO
from pathlib import Path

import numpy as np
import pytest
import torch

import tiny
from launching import launch
from rtwi_train import InputError, Question, Reasoner
from rtwi_train.backends.shared_prefix.cache import bytes_a_token
from rtwi_train.cli import main
from rtwi_train.core.trace_files import read_groups
from rtwi_train.data.images import as_source, load_image
from rtwi_train.evaluation import run
from rtwi_train.inference.answer import Answer
from rtwi_train.inference.predictions import run_folder, write_predictions
from rtwi_train.rtwi.voting import VoteOptions
from traces import make_trace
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

    main(command)
    Path("out.jsonl").write_text(edited := Path("out.jsonl").read_text().replace("What is it?", "Checked"))
    assert "out.jsonl was edited" in refusal(command, capsys) and Path("out.jsonl").read_text() == edited


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stop", "error"),
    [(None, RuntimeError), (signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)],
)
def test_a_run_that_stops_writes_the_finished_rows_of_all_ranks(command, monkeypatch, request, stop, error):
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    command += ["--out", "out.jsonl"]
    write, finished, handler = run.write_traces, [], signal.getsignal(signal.SIGTERM)

    def stopping(file, group):
        if len(finished) == 2:
            write(file, group[:1])
            if stop:
                signal.raise_signal(stop)
            raise RuntimeError
        with TRACES.with_name("traces.rank-1.part").open("a") as shard:
            write(shard if finished else file, group)
        finished.append(group[0].qid)

    with monkeypatch.context() as patch, pytest.raises(error):
        patch.setattr(run, "write_traces", stopping)
        main(command)
    saved = rows()
    assert [row["id"] for row in saved] == sorted(finished) and signal.getsignal(signal.SIGTERM) == handler
    main(command)
    assert len(rows()) == 4 and all(row in rows() for row in saved)


@pytest.mark.slow
@pytest.mark.parametrize("page_tokens", [8, 64])
def test_a_small_cache_ends_long_traces_and_skips_long_prompts(folders, tmp_path, monkeypatch, page_tokens):
    monkeypatch.setattr("rtwi_train.backends.shared_prefix.cpu.PAGE_TOKENS", page_tokens)
    family, out = tiny.load_family(folders["qwen"]), tmp_path / "out.jsonl"
    options = {**tiny.SETTINGS, "max_turn_tokens": 999, "max_completion_length": 999, "budget": 2}
    cache_gb = 257 * bytes_a_token(family.config, torch.float32) / 0.8e9
    data = [{"image": tiny.noise(64, 64), "question": text} for text in ("Why? " * 300, "Why?")]
    with (
        tiny.forced(family, lambda idx: [["\\boxed{A}", "so x " * 400][idx]]),
        pytest.warns(match="ends as token_limit"),
        pytest.raises(InputError, match=r"'0': its prompt.*cache_gb"),
    ):
        Reasoner(folders["qwen"], cache_gb=cache_gb, **options).ask_many(data, out=out)
    [group] = read_groups(run_folder(out) / "traces.jsonl")
    assert [trace.stop_reason for trace in group] == ["answer", "token_limit"] and len(group[1].entropy) < 256
    assert [(row["id"], row["answer"]) for row in rows(out)] == [("1", "A")]


def test_evidence_is_one_box_a_place_by_how_many_backers_went_there():
    looks = [
        ("5", [[0, 0, 20, 20]] * 5 + [[100, 100, 200, 204]]),
        ("5 m", [[100, 100, 200, 202]]),
        ("5 m", [[100, 100, 200, 200], [100, 100, 200, 200]]),
        ("5 cm", [[50, 50, 60, 60]]),  # it equals the winner's spelling, but counts for another answer
    ]
    traces = [make_trace([0.1], [0.1], idx=idx, answer=answer) for idx, (answer, _) in enumerate(looks)]
    for trace, (_, boxes) in zip(traces, looks, strict=True):
        trace.turns[0].boxes = boxes
    traces[2].turns[0].box_images = [0, 1]
    answer = Answer.of(traces[0].asked, traces, VoteOptions())
    assert (answer.answer, answer.share, answer.box_images) == ("5", 0.75, [0, 0, 1])
    assert answer.boxes == [[100, 100, 200, 202], [0, 0, 20, 20], [100, 100, 200, 200]]
    assert Answer.of(traces[0].asked, [make_trace([0.1])], VoteOptions()).boxes == []


@pytest.mark.slow
def test_a_reasoner_honours_its_seed_and_refuses_what_it_would_ignore(learner):
    def tokens(seed):
        answer = Reasoner(learner / "model", seed=seed, budget=6, temperature=2).ask(learner / "q0.png", "What is it?")
        return [trace.token_ids for trace in answer.traces]

    assert tokens(1) == tokens(1) != tokens(2)
    with pytest.raises(InputError, match="warmup needs mode online"):
        Reasoner(learner / "model", mode="offline", warmup=3)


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
    changed += ["12 Mar 2024", "May 5", "March 3, 2020", "10:30 AM", "$1.50", "5 €", "(555)", "True", "FALSE"]
    kept = ["red", "May", "3 marbles", "true blue", "3 apples", "-5", "0.25", "42", 'a,"b"\n=c', "红色", "B"]
    questions = [Question(text, None, text, "") for text in changed + kept]
    answers = [Answer(q.id, None, 0.5, [[1, 2, 3, 4]], [0], 9, 0, 0, [], None, q) for q in questions]
    run_folder(tmp_path / "out.csv").mkdir()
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
