"""Other trainers' files, folders and shards read as they are."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import datasets
import pytest
from PIL import Image

from rtwi_train import InputError
from rtwi_train.cli import main
from rtwi_train.core.trace_files import read_traces, save_traces
from rtwi_train.data import Origin, load_questions, read_source
from rtwi_train.data.fingerprints import question_digest, questions_digest, rows_digest
from rtwi_train.data.images import question_image
from rtwi_train.grading import is_correct
from traces import make_trace

ROW = {"image": "a.png", "question": "Total?", "answer": "9.78"}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("layouts"), tmp_path / "files"))


def write(*rows, name="rows.jsonl"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def said(*turns):
    return [{"role": role, "content": content} for role, content in turns]


def pixels(question):
    return [question_image(question, index).tobytes() for index in range(len(question.images))]


def pixels_of(*names):
    return [Image.open(name).convert("RGB").tobytes() for name in names]


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("trl.jsonl", "trl"),
        ("ms-swift.jsonl", "ms-swift"),
        ("llava.json", "LLaVA"),
        ("verl.parquet", "verl"),
        ("easyr1.parquet", "EasyR1"),
        ("several-answers.jsonl", "plain"),
        ("trajectory.jsonl", "ms-swift"),
    ],
)
def test_every_layout_gives_the_same_question(name, layout, capsys):
    [question] = load_questions(name)
    assert (question.text, question.answer, pixels(question)) == ("What is the total?", "9.78", pixels_of("a.png"))
    assert load_questions([question]) == [question]
    main(["data", name])
    assert f"Layout: {layout}" in capsys.readouterr().out


def test_other_columns_stay_and_nested_ones_can_be_mapped():
    [question] = load_questions("verl.parquet", ["category=Extra_Info.shop", "id=prompt.0.role"])
    assert (question.category, question.id) == ("Corner Shop", "user")
    assert question.other_columns["extra_info"] == {"index": 0, "shop": "Corner Shop"}
    [question] = load_questions(write({**ROW, "Weight": 0.1, "system": "nervous", "prompt": "unused"}))
    assert question.other_columns == {"Weight": 0.1, "system": "nervous", "prompt": "unused"}
    assert question.turns == [("user", "<image>Total?")]


def test_earlier_turns_keep_their_images_and_lose_their_reasoning():
    first = [{"type": "text", "text": "See "}, {"type": "image_url", "image_url": {"url": "b.png"}}]
    last = [{"type": "image", "image": "a.png"}, {"type": "text", "text": "And now?"}]
    messages = said(("user", first), ("assistant", "<think>Hm.</think> Yes."), ("user", last), ("assistant", "No"))
    first, second = load_questions(write(*[{"id": 1, "system": "Be brief.", "messages": messages}] * 2))
    turns = [("system", "Be brief."), ("user", "See <image>"), ("assistant", "Yes."), ("user", "<image>And now?")]
    assert (first.turns, first.answer, pixels(first)) == (turns, "No", pixels_of("b.png", "a.png"))
    assert (first.id, second.id) == ("1", "1#1")


@pytest.mark.parametrize(
    ("call", "box", "index"),
    [
        (
            '<grounding>{"bbox_2d": [0.1, 0.2, 0.5, 1.0], "source": "observation_1"}</grounding>',
            [100, 200, 500, 1000],
            1,
        ),
        (
            '<tool_call>{"name": "crop_image", "arguments": {"bbox_2d": [32, 60, 160, 240], '
            '"target_image": 1}}</tool_call>',
            [100, 250, 500, 1000],
            0,
        ),
    ],
    ids=["Mini-o3", "Pixel-Reasoner"],
)
def test_other_trainers_zooms_become_ours(call, box, index):
    turns = [("system", f"Zoom with {call}"), ("human", "<image>\nTotal?"), ("gpt", f"<think>Small.</think>{call}")]
    turns += [("Human ", "The crop: <image>. Go on."), ("gpt", "<answer> 9.78 </answer>")]
    chat = json.dumps([{"from": role, "value": text} for role, text in turns])
    [question] = load_questions(write({"conversations": chat, "images": ["a.png", "b.png"]}))
    assert (question.turns, question.answer) == ([("user", "<image>Total?")], "9.78")
    assert question.written_turns[0][:3] == ("Small.", "", [("image_zoom_in_tool", {"bbox_2d": box, "img_idx": index})])


def test_any_accepted_answer_is_right_also_from_a_trace_file():
    answers = [{"answer": text} for text in ("ten", "red", "red")]
    [question] = load_questions(write({"image": "a.png", "question": "?", "answers": answers}))
    assert question.answers == ["red", "red", "ten"]
    Path("q.csv").write_text('Image,Question,Answers\na.png,?,"[""ten"", ""red"", ""red""]"')
    assert load_questions("q.csv")[0].answers == question.answers
    traces = [replace(make_trace([0.1], answer=text), asked=question) for text in ("ten", "red", "blue")]
    save_traces(Path("t.jsonl"), traces)
    assert [is_correct(trace) for trace in read_traces(Path("t.jsonl"))] == [True, True, False]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"image": "a.png", "question": "?"}, "no answer; the row has image, question"),
        ({**ROW, "question": "<image> or <image>?"}, "it has 2 <image> markers for 1 images"),
        ({**ROW, "options": ["x", "y"], "answer": ["A", "B"]}, "a list of answers is ambiguous"),
        ({"messages": said(("narrator", "?")), "answer": 1}, "a message needs a role"),
        ({"messages": said(("user", [{"type": "video"}])), "answer": 1}, "only text and images"),
        ({"messages": said(("user", "?"), ("assistant", "<tool_call>{</tool_call>"))}, "a tool call is not JSON"),
        ({"messages": said(("user", "?"), ("gpt", '<grounding>{"bbox_2d": [0, 0, 9, 9]}</grounding>'))}, "0 to 1000"),
    ],
)
def test_bad_rows_say_why(row, cause):
    with pytest.raises(InputError, match=f"^rows.jsonl, line 2: .*{cause}"):
        load_questions(write(ROW, row))


def test_one_mismatch_is_one_message_whose_advice_works():
    path = write(*[{"photo": "a.png", "questionId": 1, "query": "Total?", "meta": {"gold": "9.78"}}] * 30)
    with pytest.raises(InputError) as caught:
        load_questions(path)
    assert "\n" not in str(caught.value)
    advice = str(caught.value).partition("--columns ")[2].partition(",")[0].split()
    assert {(question.text, question.answer) for question in load_questions(path, advice)} == {("Total?", "9.78")}


def test_a_saved_data_set_with_several_images_and_none():
    images = [[{"bytes": Path(name).read_bytes()} for name in names] for names in (["b.png", "a.png"], [])]
    rows = [{"images": of_row, "prompt": said(("user", "Total?")), "solution": "007"} for of_row in images]
    dataset = datasets.Dataset.from_list(rows).cast_column("images", datasets.List(datasets.Image()))
    datasets.DatasetDict(train=dataset, test=dataset.select([1])).save_to_disk("saved")
    for source in ("saved/train", "saved,split=train", dataset):
        read = [(question.answer, pixels(question)) for question in load_questions(source)]
        assert read == [("007", pixels_of("b.png", "a.png")), ("007", [])]
    with pytest.raises(InputError, match="has the splits train, test; choose one"):
        load_questions("saved")


def test_image_folders_shards_and_several_sources():
    for split in ("train", "test"):
        Path("folder", split).mkdir(parents=True)
        shutil.copy("a.png", f"folder/{split}")
        Path(f"folder/{split}/metadata.csv").write_text(f"file_name,question,answer\na.png,{split},007\n")
        for number in (1, 0):
            write({**ROW, "image": "../a.png", "answer": f"{split}{number}"}, name=f"shards/{split}-{number}.jsonl")
    for source in ("folder/test", "folder,split=test"):
        assert [(q.text, q.answer, pixels(q)) for q in load_questions(source)] == [("test", "007", pixels_of("a.png"))]
    for source in ("shards/train-*.jsonl", "shards,split=train"):
        assert [(q.id, q.answer) for q in load_questions(source)] == [("0", "train0"), ("1", "train1")]
    for source in ("folder", "shards"):
        with pytest.raises(InputError, match="has the splits train, test"):
            load_questions(source)
    sources = ["trl.jsonl", "shards,split=test"]
    assert [question.id for question in load_questions(sources)] == ["0", "2/0", "2/1"]
    Origin.of(sources).save(Path())
    assert list(Origin.load(Path()).questions().values()) == load_questions(sources)


def test_later_rows_are_still_checked_for_files_that_are_no_images(monkeypatch):
    monkeypatch.setattr("rtwi_train.data.rows.HEADERS_READ", 0)
    reading = read_source(write(ROW, {**ROW, "image": "llava.json"}, {**ROW, "boxes": [400, 0, 500, 9]}))
    assert len(reading.questions) == 1 and "it is none of" in reading.problems[0] and "outside" in reading.problems[1]


def test_stored_digests_hold_and_new_fields_count():
    questions = load_questions(write({**ROW, "shop": "x", "boxes": [1, 2, 30, 40]}, {**ROW, "options": ["9.78", "1"]}))
    digests = rows_digest(questions), questions_digest(questions), question_digest(first := questions[0])
    assert digests == ("584b3b9a3009cac3", "1ca8e430fe6de2e5", "05ed29abcc359631")
    changes = {"image": (first.image,) * 2, "other_answers": ["1"], "earlier_turns": said(("system", "Hi"))}
    for name, value in changes.items():
        changed = replace(first, **{name: value})
        assert rows_digest([changed]) != rows_digest([first]) and question_digest(changed) != digests[2]


@pytest.mark.parametrize("column", ["prompt", "problem"])
def test_without_answers_the_question_column_is_asked_unless_another_layout_has_one(column):
    row = {"image": "a.png", "question": "Total?", column: "Other?"}
    assert load_questions(write(row), unlabelled=True)[0].question == "Total?"
    for answer in ({"solution": "7"}, {"ground_truth": "7"}, {"reward_model": {"ground_truth": "7"}}):
        [question] = load_questions(write(row | answer), unlabelled=True)
        assert (question.question, question.answer) == ("Other?", "7")
