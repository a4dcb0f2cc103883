"""The settings that word a conversation, wherever a model is asked."""

import json
import subprocess
import sys
from dataclasses import replace
from importlib.metadata import PackageNotFoundError
from pathlib import Path
from unittest import mock

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

import conversations
import other_models
import tiny
from launching import ROOT
from rtwi_train import InputError
from rtwi_train.cli import main
from rtwi_train.core.config_files import read_config
from rtwi_train.core.question import ZOOM_TOOL, Question, WrittenTurn
from rtwi_train.core.settings import FILE_NAME, Settings
from rtwi_train.rollout.environment import Environment, _worded_turns
from rtwi_train.rollout.episode import Episode
from rtwi_train.training.demonstrations import Demonstrations, Script
from vllm_stand_in import StandIn

slow = pytest.mark.slow
STORED = json.loads((ROOT / "tests/stored/v3/conversations.json").read_text())
SCHEMA = {
    "name": ZOOM_TOOL,
    "description": "Peer closer.",
    "parameters": {"type": "object", "properties": {"label": {}, "bbox_2d": {}}, "required": ["bbox_2d", "label"]},
}
WORDING = {
    "system_prompt": "Put it in \\boxed{}.",
    "question_template": "Q: {question}\n<tool_call> or \\boxed{0}",
    "options_template": "\nPick {one}:\n{options}\nA letter.",
    "zoom_schema": SCHEMA,
    "after_results": " Now <tool_call> or {answer}.",
}


def environment_of(folder, **settings):
    options = tiny.SETTINGS | {"describe_tools": True, "max_completion_length": 2000} | settings
    return Environment.load(tiny.load_family(folder), None, (), options)


@pytest.fixture
def folder_of(folders, tmp_path):
    return lambda name: folders.get(name) or tiny.save_models({name: other_models.BUILDERS[name]}, tmp_path)[name]


def played(environment, question, *replies):
    episode, family = Episode(environment.prompt(question), 0), environment.family
    for reply in replies:
        tiny.say(episode, family, family.write_reply(reply))
    return episode


def message_of(question, **settings):
    _, parts = _worded_turns(question, Settings(**settings))[-1]
    return "".join("".join(part) if part else "[]" for part in parts)


@given(st.lists(st.sampled_from(["{question}", "{options}", "{", "}", "{0}", "\\1", "\\boxed{}", " ", "%s", "{{1}}"])))
def test_braces_in_questions_options_and_templates_stay_as_they_are(pieces):
    text = "".join(pieces)
    words = text.replace("{question}", "").replace("{options}", "")
    settings = {"question_template": words + "{question}!" + words, "options_template": words + "{options}" + words}
    shown = message_of(Question("q", None, f"a{text}", "A", [text]), **settings)
    assert shown == f"{words}a{text}{words}A. {text}{words}!{words}"


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        ("Why?", "[][]Q: Why? Go."),
        ("<image>\n<image>\nWhy?", "[]\n[]\nQ: Why? Go."),
        ("Is <image> like <image>", "Q: Is [] like [] Go."),
        ("<image><image>", "[][]Q:  Go."),
    ],
)
def test_the_template_goes_around_the_words_and_images_keep_their_places(question, expected):
    assert message_of(Question("q", ["a", "b"], question, ""), question_template="Q: {question} Go.") == expected


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("question_template: Answer.", "line 1: question_template: it must hold {question} once"),
        ("question_template: '{question} {options}'", "no other placeholder"),
        ("question_template: <image>{question}", "Images come first"),
        ("options_template: '{options}{options}'", "must hold {options} once"),
        ("zoom_schema: qwen_agent", "neither qwen-agent nor a schema in JSON"),
        ("zoom_schema: '[1]'", "must describe image_zoom_in_tool"),
        (f"zoom_schema: {json.dumps(SCHEMA).replace(ZOOM_TOOL, 'crop')}", "must describe image_zoom_in_tool"),
        (f"zoom_schema: {json.dumps(SCHEMA).replace('label', 'scale')}", "at most label and img_idx"),
        ('system_prompt: "Use \\boxed{}"', "line 1: in double quotes"),
        ("system_prompt: !file absent.txt", "absent.txt: No such file"),
        ("default_settings: !config prompt.yaml", "not valid YAML"),
        ("default_settings: {max_turn: 3}", "unexpected keyword argument 'max_turn'"),
        ("zoom_schema: qwen-agent", "pip install -e '.[qwen-agent]'"),
    ],
)
def test_a_bad_file_is_refused_before_the_data_is_read(tmp_path, capsys, monkeypatch, line, cause):
    monkeypatch.setattr("rtwi_train.core.conversation.distribution", mock.Mock(side_effect=PackageNotFoundError))
    (path := tmp_path / "prompt.yaml").write_text(line)
    with pytest.raises(SystemExit):
        main(["eval", "--config", str(path), "--data", "absent.jsonl", "--out", str(tmp_path / "out")])
    error = capsys.readouterr().err
    assert cause in error


def test_a_config_takes_a_text_from_a_file_beside_it(tmp_path):
    (tmp_path / "words.txt").write_bytes("\ufeff\r\n é: \\boxed{} # {0}\r\n\r\n".encode())
    (tmp_path / "prompt.yaml").write_text("system_prompt: !file words.txt")
    assert read_config(tmp_path / "prompt.yaml")["system_prompt"].value == "\n é: \\boxed{} # {0}\n"
    for content in (b"", "é".encode("utf-16")):
        (tmp_path / "words.txt").write_bytes(content)
        with pytest.raises(InputError, match=r"words\.txt is empty, or is not UTF-8"):
            read_config(tmp_path / "prompt.yaml")


@slow
@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("qwen", {"after_results": "<|image_pad|>"}, "shows 2 of 1 images"),
        ("qwen", {"zoom_schema": SCHEMA, "describe_tools": False}, "zoom_schema would be ignored"),
        ("qwen", {"zoom_schema": SCHEMA, "zoom": False}, "zoom_schema would be ignored"),
        ("text", {"after_results": "Go on."}, "after_results would be ignored"),
    ],
)
def test_what_the_model_could_not_be_shown_is_refused(folders, name, settings, cause):
    with pytest.raises(InputError, match=cause):
        environment_of(folders[name], **settings)


@slow
def test_the_tokens_are_those_of_the_models_own_template_and_processor(folders):
    """So the settings' `<tool_call>` is one token, as it was in training."""
    environment = environment_of(folders["qwen"], **WORDING)
    call = tiny.call(environment.family, bbox_2d=[0, 0, 500, 500])
    episode = played(environment, replace(tiny.questions(1)[0], options=["yes", "no"]), call, "\\boxed{A}")
    asked = "Q: What is it?\nPick {one}:\nA. yes\nB. no\nA letter.\n<tool_call> or \\boxed{0}"
    messages = [
        {"role": "system", "content": "Put it in \\boxed{}."},
        {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": asked}]},
        {"role": "assistant", "content": call},
        {"role": "tool", "content": [{"type": "image"}, {"type": "text", "text": " Now <tool_call> or {answer}."}]},
        {"role": "assistant", "content": "\\boxed{A}"},
    ]
    processor = environment.family.processor
    text = processor.apply_chat_template(messages, tools=[{"type": "function", "function": SCHEMA}]).removesuffix("\n")
    images = [picture.image for picture in episode.prompt.pictures + episode.suffix.pictures]
    expected = processor(text=[text], images=[images], do_resize=False)["input_ids"][0]
    assert episode.prompt.ids + episode.suffix.ids == expected

    spelling = environment.prompt(replace(tiny.questions(1)[0], question="<tool_call>", options=["<tool_call>"]))
    special = environment.family.tokens.special["<tool_call>"]
    assert spelling.tokens.ids.count(special) == episode.prompt.ids.count(special)


@slow
@pytest.mark.parametrize("name", ["qwen25", "smol", "gemma3", "glm4v", "qwen35"])
def test_other_families_read_all_of_the_wording(folder_of, name):
    environment = environment_of(folder_of(name), **WORDING)
    episode = played(environment, tiny.questions(1)[0], environment.write_zooms([[0, 0, 50, 50]] * 2))
    text = conversations.text_of(environment, episode)
    assert len(episode.suffix.pictures) == 2 and "Reason inside" not in text
    for words in ("Peer closer.", "Q: What is it?\n<tool_call> or \\boxed{0}", "Now <tool_call> or {answer}."):
        assert text.count(words) == 1


@pytest.fixture(scope="module")
def function():
    """The zoom as Qwen-Agent gives it to a model. In another process, for the package takes over signals."""
    program = "import json, qwen_agent.tools as t; print(json.dumps(t.ImageZoomInToolQwen3VL().function))"
    return json.loads(subprocess.check_output([sys.executable, "-c", program]))


@slow
@pytest.mark.parametrize("name", ["qwen", "thinking", "qwen25", "qwen35"])
def test_qwen_agents_schema_is_shown_and_its_calls_work_and_are_taught(folder_of, function, name):
    environment = environment_of(folder_of(name), zoom_schema="qwen-agent")
    assert "qwen_agent" not in sys.modules
    family, question = environment.family, tiny.questions(1)[0]
    first = {"bbox_2d": [0, 0.0, 50.5, 50], "label": "the {red} car", "img_idx": 0}
    calls = [first, {**first, "img_idx": 1.0}]
    for arguments in calls:
        jsonschema.validate(arguments, function["parameters"])
    episode = played(environment, question, *(tiny.call(family, **arguments) for arguments in calls))
    assert json.dumps({"type": "function", "function": function}) in conversations.text_of(environment, episode)
    assert [(len(turn.boxes), turn.errors) for turn in episode.trace.turns] == [(1, [])] * 2

    zoom = WrittenTurn("", "", [(ZOOM_TOOL, {"bbox_2d": [0, 0, 500, 500]})], [])
    for taught in Demonstrations(
        environment, [Script(question), Script(question, written=[zoom, zoom._replace(calls=[])])]
    ):
        [call] = family.read_calls(family.read_reply(taught.trace.turns[0].text), environment.toolbox.schemas)
        jsonschema.validate(call.arguments, function["parameters"])


@slow
def test_a_taught_zoom_names_its_image_even_if_the_schema_cannot(folders):
    environment = environment_of(folders["qwen"], zoom_schema=SCHEMA)
    written = environment.write_calls([(ZOOM_TOOL, {"bbox_2d": [0, 0, 9, 9], "img_idx": index}) for index in (0, 1)])
    shown = {"label": "detail", "bbox_2d": [0, 0, 9, 9]}
    assert [call.arguments for call in environment.family.read_calls(written, [])] == [shown, shown | {"img_idx": 1}]


@slow
def test_deepeyes_crops_are_not_enlarged(folders):
    entries = read_config(ROOT / "configs/eval/deepeyes-7b.yaml")
    environment = environment_of(folders["qwen25"], **entries["default_settings"].value)
    question = replace(tiny.questions(1)[0], image=tiny.noise(280, 280))
    episode = played(environment, question, tiny.call(environment.family, bbox_2d=[28, 28, 140, 84]))
    assert [picture.image.size for picture in episode.suffix.pictures] == [(112, 56)]


@slow
@pytest.mark.parametrize("name", STORED)
def test_an_adapter_of_version_3_keeps_its_conversation(folders, tmp_path, name):
    """The digests come from the release that wrote those settings."""
    (tmp_path / FILE_NAME).write_text(json.dumps(STORED[name]["settings"]))
    environment = Environment.load(tiny.load_family(folders[name]), str(tmp_path), (), {})
    assert conversations.digest(environment) == STORED[name]["digest"]


@slow
def test_one_file_words_the_cold_start_and_the_adapter_then_words_all_else(project, folders, capsys):
    Path("prompt.yaml").write_text(json.dumps(WORDING | {"describe_tools": True, "max_turn_tokens": 300}))
    family, read, stop = tiny.load_family(folders["qwen"]), [], Episode._stop

    def record(episode, reason):
        read.append(family.tokens.decode(episode.prompt.ids + episode.suffix.ids))
        stop(episode, reason)

    replies = [tiny.call(family, bbox_2d=[0, 0, 500, 500]), "\\boxed{A}"]
    evaluation = "eval --adapter grpo --data questions.jsonl --limit 1 --budget 1 --out"
    with StandIn(folders["qwen"]) as server, tiny.forced(family, lambda idx: replies):
        for command in (
            f"sft sft.yaml --config prompt.yaml --model_name_or_path {folders['qwen']} --max_steps 1",
            "train grpo.yaml --max_steps 1 --num_generations 2 --per_device_train_batch_size 2",
            f"{evaluation} here",
            f"{evaluation} served --vllm-url {server.url} --max-turn-tokens 2",
            "ask q0.png What? --adapter grpo --budget 1",
        ):
            read.clear()
            with mock.patch.object(Episode, "_stop", record):
                main(command.split())
            asked = [text for text in read if "Q: ?" not in text]  # not the trainer's filler
            expected = ["Put it in", "Peer closer.", "Q: What"] + ["or {answer}."] * ("served" not in command)
            assert asked and all(words in text for text in asked for words in expected), command
        server.shutdown()
