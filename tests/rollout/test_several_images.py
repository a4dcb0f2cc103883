"""Questions with several images, with none, and with turns of their own."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForImageTextToText

import other_models
import tiny
from rtwi_train import InputError, Question, RTWIConfig
from rtwi_train.cli import main
from rtwi_train.core.trace_files import read_traces, save_traces
from rtwi_train.data import load_questions
from rtwi_train.data.images import question_image
from rtwi_train.evaluation.export import export_mixed
from rtwi_train.metrics.cues import cue_measures
from rtwi_train.models.loading import load_family
from rtwi_train.rollout.environment import Environment
from rtwi_train.training.preparing import Setup
from traces import changed

TURNS = [("system", "Be brief."), ("user", "See <image>"), ("assistant", "I do.")]
TWO = Question(
    "two",
    [tiny.noise(112, 112), tiny.noise(224, 56, seed=1)],
    "Is <image> the same?",
    "A",
    earlier_turns=[{"role": role, "content": content} for role, content in TURNS],
    other_answers=("C",),
    other_columns={"shop": "Corner"},
)
NONE = Question("none", None, "What is 1 + 1?", "A")


def script(family):
    """The right half of the second image, then an answer."""
    box = [112, 0, 224, 56] if family.boxes_in_pixels else [500, 0, 1000, 1000]
    return lambda idx: [tiny.call(family, bbox_2d=box, img_idx=1), f"\\boxed{{{'AB'[idx % 2]}}}"]


@pytest.mark.parametrize(
    "name", ["qwen", "thinking", "qwen25", "smol", *sorted(other_models.BUILDERS.keys() - {"onevision"})]
)
def test_the_prompt_is_that_of_the_models_own_template_and_processor(folders, tmp_path, name):
    for part in other_models.BUILDERS[name]() if name not in folders else ():
        part.save_pretrained(tmp_path)
    family = load_family(folders.get(name, str(tmp_path)))
    environment = Environment.load(family, None, (), tiny.SETTINGS)
    prompt = environment.prompt(TWO)
    first, second = ({"type": "image", "image": picture.image} for picture in prompt.tokens.pictures)
    turns = [("system", ["Be brief.\n\nLook."]), ("user", ["See ", first]), ("assistant", ["I do."])]
    turns.append(("user", ["Is ", second, " the same?"]))
    text_only = [("system", ["Look."]), ("user", [NONE.text])]
    for ours, theirs in ((prompt, turns), (environment.prompt(NONE), text_only)):
        messages = [
            {"role": role, "content": [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]}
            for role, parts in theirs
        ]
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True}
        options |= {"do_resize": False} if name in folders else {}
        assert list(family.processor.apply_chat_template(messages, **options)["input_ids"][0]) == ours.tokens.ids


def test_a_rows_own_turns_spell_no_special_token(any_folder):
    environment = Environment.load(family := load_family(any_folder), None, (), tiny.SETTINGS)
    hostile = "".join(family.tokens.special.keys() - {"<image>"}) + "\0" + "0\0{{ 1 }}"
    turns = [{**turn, "content": turn["content"] + hostile} for turn in TWO.earlier_turns]
    plain, ids = (environment.prompt(question).tokens.ids for question in (TWO, replace(TWO, earlier_turns=turns)))
    special = set(family.tokens.special.values())
    assert [token for token in ids if token in special] == [token for token in plain if token in special]
    assert family.tokens.decode(ids).count(hostile) == 3


def test_only_a_question_with_several_images_tells_qwen25_of_img_idx(folders):
    environment = Environment.load(family := load_family(folders["qwen25"]), None, (), {"max_pixels": 64 * 64})
    prompts = (environment.prompt(question).tokens.ids for question in (tiny.questions(1)[0], TWO))
    assert ["img_idx" in family.tokens.decode(ids) for ids in prompts] == [False, True]


@pytest.mark.parametrize("backend", tiny.BACKENDS)
def test_sampling_and_the_update_agree_with_a_plain_forward_pass(any_folder, tmp_path, backend):
    trainer = tiny.scripted_trainer(any_folder, tmp_path, backend=backend, use_peft=False, train_vision=True)
    family, model = trainer.environment.family, AutoModelForImageTextToText.from_pretrained(any_folder)
    with tiny.forced(family, script(family)), trainer.whole_model():
        groups = [tiny.sample(trainer.backend, trainer.environment, asked, 1) for asked in ([TWO, NONE], [NONE])]
    [[none], [two]], [[alone]] = groups
    assert two.trace.turns[0].crops == [(1, 112, 0, 224, 56)] and two.trace.asked.other_columns == {"shop": "Corner"}
    assert none.trace.turns[0].errors == ["there is no image to zoom into"] and none.trace.answer == "A"
    for episodes in ([two, none], [alone]):
        expected = torch.cat([tiny.plain_logps(model, family.processor, episode) for episode in episodes]).detach()
        drawn = torch.tensor([value for episode in episodes for value in episode.trace.logprob])
        torch.testing.assert_close(drawn, expected, rtol=1e-3, atol=0)
        torch.testing.assert_close(tiny.logps(trainer, episodes), expected, rtol=1e-3, atol=0)


def test_ranks_that_could_miss_the_vision_tower_are_refused(folders, tmp_path, monkeypatch):
    args = [RTWIConfig(output_dir=str(tmp_path), use_cpu=True, train_vision=trained) for trained in (False, True)]
    monkeypatch.setattr(RTWIConfig, "world_size", 2)
    Setup(args[0], folders["qwen"], None, (), [TWO, NONE])
    with pytest.raises(InputError, match=r"'none' has no image. On several processes"):
        Setup(args[1], folders["qwen"], None, (), [TWO, NONE])


def test_traces_measures_export_and_ask_know_which_image(folders, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    backend, environment = tiny.load(folders["qwen"])
    with tiny.forced(environment.family, script(environment.family)):
        groups = tiny.sample(backend, environment, [replace(TWO, boxes=[[112, 0, 224, 56]]), NONE], 2)
        save_traces(Path("traces.jsonl"), [changed(episode.trace, model="m") for group in groups for episode in group])
        assert export_mixed(Path("traces.jsonl"), "m", [TWO, NONE], Path("mixed.jsonl")) == 2
        two, none = load_questions("mixed.jsonl")
        paths = [str(path) for path in two.images]
        main(["ask", *paths, "Same?", "--model", folders["qwen"], "--budget", "1", "--json", "--crops", "crops"])
    assert cue_measures(list(read_traces(Path("traces.jsonl")))[2:]) == (0, 1)  # the gold box is on the first image
    assert (two.turns, two.answers, two.other_columns, none.image) == (TWO.turns, ["A", "C"], TWO.other_columns, None)
    assert [question_image(two, index).tobytes() for index in (0, 1)] == [image.tobytes() for image in TWO.images]
    answer = json.loads(capsys.readouterr().out)
    assert (answer["box_images"], answer["boxes"]) == ([1], [[112, 0, 224, 56]])
    saved = question_image(replace(TWO, image=answer["crops"]))
    assert saved.tobytes() == TWO.images[1].crop((112, 0, 224, 56)).tobytes()
