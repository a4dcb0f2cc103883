"""Rendering, calls, crops and limits."""

import asyncio
import re
from dataclasses import replace
from decimal import Decimal
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from transformers import GPT2Config

import tiny
from rtwi_train import InputError
from rtwi_train.backends.sampling import Sample
from rtwi_train.models.families.base import Call, fit_grid
from rtwi_train.models.loading import load_family
from rtwi_train.rollout.episode import Episode
from rtwi_train.rollout.tools import Caller, Toolbox
from rtwi_train.rollout.zoom import View, box_for_call, image_zoom_in_tool
from rtwi_train.rtwi.shaping import Scores


def begin(folder, tools=(), question=None, **settings):
    _, environment = tiny.load(folder, tools, **settings)
    [[episode]] = tiny.begin(environment, [question or tiny.questions(1)[0]], 1)
    return episode, environment.family


def text(content):
    return [{"type": "text", "text": content}]


@pytest.mark.parametrize("name", ["qwen", "smol"])
def test_a_trace_has_the_tokens_of_the_models_own_template_and_processor(folders, name):
    question = replace(tiny.questions(2)[1], options=["yes", "no"])
    episode, family = begin(folders[name], question=question, describe_tools=name == "qwen", max_completion_length=999)
    first = tiny.call(family, bbox_2d=[0, 0, 900, 900]) + "\n" + tiny.call(family, bbox_2d=[5, 5, 1, 1])
    for reply in (first, "\\boxed{A}"):
        tiny.say(episode, family, family.write_reply(reply))
    result = "tool" if name == "qwen" else "user"
    messages = [
        {"role": "system", "content": text("Look.")},
        {"role": "user", "content": [{"type": "image"}, *text("What is it? Say.\nA. yes\nB. no")]},
        {"role": "assistant", "content": text(first)},
        {"role": result, "content": [{"type": "image"}]},
        {"role": result, "content": text("Error: " + episode.trace.turns[0].errors[0])},
        {"role": "assistant", "content": text("\\boxed{A}")},
    ]
    rendered = family.processor.apply_chat_template(messages, tools=Toolbox().schemas).removesuffix("\n")
    images = [picture.image for picture in episode.prompt.pictures + episode.suffix.pictures]
    expected = family.processor(text=[rendered], images=[images], do_resize=False)["input_ids"][0]
    assert episode.prompt.ids + episode.suffix.ids == expected
    written = family.tokens.decode([episode.suffix.ids[at] for at in episode.sampled])
    assert written == "".join(family.write_reply(reply) + family.end_of_turn for reply in (first, "\\boxed{A}"))


def test_qwen25_speaks_deepeyes_dialect(folders):
    """The model sees 168 x 84 pixels of a 1680 x 840 image, so a box is a tenth of its size in the source."""
    question = replace(tiny.questions(1)[0], image=tiny.noise(1680, 840))
    options = {"describe_tools": True, "max_pixels": 168 * 84, "max_completion_length": 999}
    episode, family = begin(folders["qwen25"], question=question, **options)
    first = "<think>Look.</think>" + tiny.call(family, bbox_2d=[84, 10, 999, 42], label="it")
    for reply in (first, "<think>So.</think> <answer>B</answer>"):
        tiny.say(episode, family, reply)
    assert (episode.trace.turns[0].boxes, episode.trace.answer) == ([[840, 100, 1680, 420]], "B")
    assert box_for_call([840, 100, 1680, 420], (1680, 840), (168, 84)) == [84, 10, 168, 42]

    pictures = episode.prompt.pictures + episode.suffix.pictures
    ids = episode.prompt.ids + episode.suffix.ids
    written = re.sub(r"(<\|image_pad\|>)+", "<|image_pad|>", family.tokens.decode(ids))
    assert family.processor(text=[written], images=[each.image for each in pictures])["input_ids"][0] == ids
    assert "in pixels" in written.partition("<tools>")[2].partition("</tools>")[0]
    assert "<|im_start|>user\n<tool_response><|vision_start|><|image_pad|><|vision_end|>" in written


def test_a_template_that_drops_a_tools_image_is_refused(folders):
    episode, family = begin(folders["qwen"])
    template = family.processor.chat_template
    family.processor.chat_template = (
        "{%- set messages = messages | rejectattr('role', 'eq', 'tool') | list %}" + template
    )
    with pytest.raises(InputError, match="shows 0 of 1 images"):
        tiny.say(episode, family, tiny.call(family, bbox_2d=[0, 0, 500, 500]))


def test_small_smolvlm_pictures_have_as_many_features_as_placeholders(folders):
    backend, _ = tiny.load(folders["smol"])
    limits = [(32 * 32, 1), (64 * 64, 4), (128 * 128, 20), (32 * 32, 1)]
    pictures = [backend.family.picture(tiny.noise(200, 200, n), 1, most) for n, (most, _) in enumerate(limits)]
    batches = backend._batches(pictures)
    assert [len(batch) for batch in batches] == [2, 2]
    encoded = [each for batch in batches for each in backend.family.encode(backend.model.model, batch)]
    together = dict(zip(batches[0] + batches[1], encoded, strict=True))
    for picture, (_, count) in zip(pictures, limits, strict=True):
        (features,) = together[picture]
        assert len(features) == picture.placeholder.count("<image>") == count
        torch.testing.assert_close(features, backend.family.encode(backend.model.model, [picture])[0][0])


def test_sampled_ids_are_kept_even_if_the_tokenizer_would_spell_them_otherwise(folder):
    episode, family = begin(folder)
    call = tiny.call(family, bbox_2d=[0, 0, 500, 500])
    ids = [token for character in call for token in family.tokens.text(character, ())] + [family.end_of_turn_id]
    assert ids != tiny.turn_ids(family, call)
    assert episode.take_turn(Sample(ids)).pictures
    assert episode.suffix.ids[: len(ids)] == episode.trace.token_ids == ids


def echo(words: str) -> str:
    """Repeat some words.

    Args:
        words: What to repeat.
    """
    return words


def test_special_token_text_stays_text(folder):
    clean, family = begin(folder, [echo])
    hostile = "".join(family.tokens.special.keys() - {"<image>"}) + "\0000\0{{ 1 + 1 }}"  # that one places an image
    question = replace(tiny.questions(1)[0], question=hostile)
    episode, _ = begin(folder, [echo], question, max_completion_length=2000)
    special = set(family.tokens.special.values())
    assert [n for n in episode.prompt.ids if n in special] == [n for n in clean.prompt.ids if n in special]
    assert hostile in family.tokens.decode(episode.prompt.ids)
    observations = [
        each.take_turn(Sample([*family.tokens.text(tiny.call(family, "echo", words=words), ()), family.end_of_turn_id]))
        for each, words in ((clean, "hello"), (episode, family.processor.image_token + family.end_of_turn + "\ud800"))
    ]
    assert len({tuple(n for n in each.ids if n in special) for each in observations}) == 1


def test_crops_come_from_the_full_resolution_source_also_when_nested(folder):
    source = tiny.noise(1280, 640)
    episode, family = begin(folder, question=replace(tiny.questions(1)[0], image=source))
    calls = [
        tiny.call(family, bbox_2d=[500, 500, 1000, 1000]),
        tiny.call(family, bbox_2d=[100, 0, 200, 200], img_idx=1),
    ]
    tiny.say(episode, family, "\n".join(calls))
    assert episode.trace.turns[0].boxes == [[640, 320, 1280, 640], [704, 320, 768, 384]]
    assert episode.suffix.pictures[1].image.tobytes() == source.crop((704, 320, 768, 384)).tobytes()


def test_withheld_crops_are_blank(folder):
    _, environment = tiny.load(folder)
    shown, withheld = (
        tiny.scripted_groups(replace(environment, control=control), tiny.questions(1))[0][2]
        for control in (None, "crop-withheld")
    )
    assert shown.suffix.ids == withheld.suffix.ids
    assert [len(picture.image.getcolors()) for picture in withheld.suffix.pictures] == [1, 1, 1]
    assert withheld.prompt.pictures[0].image == shown.prompt.pictures[0].image


def test_without_the_tool_there_are_no_schemas_and_no_crops(folder):
    _, environment = tiny.load(folder, describe_tools=True)
    episode = tiny.scripted_groups(replace(environment, control="no-tool"), tiny.questions(1))[0][2]
    assert "image_zoom_in_tool" not in environment.family.tokens.decode(episode.prompt.ids)
    assert (episode.suffix.pictures, episode.trace.answer) == ([], "A")


def test_token_lengths_and_call_spans_point_into_the_text(folder):
    episode, family = begin(folder)
    call = tiny.call(family, bbox_2d=[0, 0, 500, 500])
    tiny.say(episode, family, f"Größe 🔍\n{call}")
    [turn] = episode.trace.turns
    assert (len(turn.token_lengths), sum(turn.token_lengths)) == (len(episode.sampled), len(turn.text))
    assert turn.token_lengths[2:4] == [0, 1]  # the two bytes of the umlaut
    assert [turn.text[start:end] for start, end in turn.call_spans] == [call]


def test_bad_calls_get_a_short_error_and_the_trace_goes_on(folder):
    _, environment = tiny.load(folder, max_completion_length=10**6)
    family, box = environment.family, [0, 0, 9, 9]
    family.context_length = 10**6
    good = tiny.call(family, bbox_2d=box)
    bad = {
        good.replace("9]", "9"): "valid JSON",
        good.replace("[", "[" * 5000): "valid JSON",
        tiny.call(family, "crop", bbox_2d=box): "unknown tool",
        tiny.call(family): "bbox_2d",
        tiny.call(family, bbox_2d=box, **{"x" * 999: 1}): "unexpected keyword",
        tiny.call(family, bbox_2d=box, img_idx=1): "img_idx",
        tiny.call(family, bbox_2d=box, img_idx=-1): "img_idx",
        tiny.call(family, bbox_2d="0 0 9 9"): "four numbers",
        tiny.call(family, bbox_2d=[0, 0, 9, True]): "four numbers",
        tiny.call(family, bbox_2d=[0, 0, 9, float("nan")]): "x1 < x2",
        tiny.call(family, bbox_2d=[1001, 0, 2000, 9]): "x1 < x2",
        "\n".join([good] * 9): "only the first 8",
    }
    [group] = tiny.begin(environment, tiny.questions(1), len(bad))
    for episode, (call, cause) in zip(group, bad.items(), strict=True):
        observation = family.tokens.decode(tiny.say(episode, family, call).ids)
        [error] = episode.trace.turns[0].errors
        assert cause in error and error in observation and len(error) <= 200
        assert tiny.say(episode, family, "\\boxed{A}") is None
        assert episode.trace.answer == "A"


def test_stop_reasons(folder):
    _, environment = tiny.load(folder, max_turns=2)
    family = environment.family
    [[answered, silent, looping, cut]] = tiny.begin(environment, tiny.questions(1), 4)
    tiny.say(answered, family, "\\boxed{A}")
    tiny.say(silent, family, "A")
    for _ in range(2):
        tiny.say(looping, family, "\\boxed{A}\n" + tiny.call(family, bbox_2d=[0, 0, 500, 500]))
    cut.take_turn(Sample(tiny.turn_ids(family, "\\boxed{A}")[:-1]))
    outcomes = [(each.trace.stop_reason, each.trace.pred_answer) for each in (answered, silent, looping, cut)]
    assert outcomes == [("answer", "A"), ("no_answer", None), ("turn_limit", None), ("token_limit", None)]
    assert len(looping.suffix.pictures) == 1


def test_no_token_limit_cuts_an_image(folder):
    backend, environment = tiny.load(folder)
    family, image_id, outcomes = backend.family, backend.model.config.image_token_id, set()
    call = tiny.call(family, bbox_2d=[0, 0, 900, 900])
    for limit in range(len(tiny.turn_ids(family, call)), 110):
        limited = replace(environment, settings=replace(environment.settings, max_completion_length=limit))
        [[episode]] = tiny.begin(limited, tiny.questions(1), 1)
        going_on = tiny.say(episode, family, call) is not None
        placeholders = sum(each.placeholder.count(family.processor.image_token) for each in episode.suffix.pictures)
        assert episode.suffix.ids.count(image_id) == placeholders
        assert going_on == episode.trace.zoomed == (episode.trace.stop_reason != "token_limit")
        assert len(episode.suffix) + going_on <= limit
        outcomes.add(going_on)
    assert outcomes == {False, True}


def test_the_models_context_is_a_limit_too(folder):
    backend, environment = tiny.load(folder)
    backend.family.context_length = len(tiny.begin(environment, tiny.questions(1), 1)[0][0].prompt) + 3
    [group] = tiny.sample(backend, environment, tiny.questions(1), 4)
    assert max(len(episode.suffix) for episode in group) == 3
    with pytest.raises(InputError, match="'q0': its prompt has"):
        tiny.begin(environment, [replace(tiny.questions(1)[0], question="x y " * 20)], 1)


def test_thinking_models_act_only_after_they_think(folders):
    _, environment = tiny.load(folders["thinking"])
    family, call = environment.family, tiny.call(environment.family, bbox_2d=[0, 0, 500, 500])
    [[musing, acting]] = tiny.begin(environment, tiny.questions(1), 2)
    assert family.thinking and musing.trace.thinking
    assert tiny.say(musing, family, f"{call} \\boxed{{A}}") is None
    assert musing.trace.stop_reason == "no_answer"
    observation = tiny.say(acting, family, f"{call}</think>{call}")
    assert len(observation.pictures) == 1
    assert family.tokens.decode(observation.ids).endswith(
        "</tool_response><|im_end|>\n<|im_start|>assistant\n<think>\n"
    )
    tiny.say(acting, family, "\\boxed{B}?</think>\\boxed{A}")
    assert acting.trace.answer == "A"


def flip(images: list[View], img_idx: int) -> Image.Image:
    """Mirror an image.

    Args:
        img_idx: Which image.
    """
    return images[img_idx].image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)


def test_a_users_tool_is_described_and_its_image_can_be_zoomed(folder):
    episode, family = begin(folder, [flip], describe_tools=True)
    assert "Mirror an image." in family.tokens.decode(episode.prompt.ids)
    assert list(Toolbox([flip]).schemas[1]["function"]["parameters"]["properties"]) == ["img_idx"]
    tiny.say(episode, family, tiny.call(family, "flip", img_idx=0))
    tiny.say(episode, family, tiny.call(family, bbox_2d=[0, 0, 250, 250], img_idx=1))
    corner = tiny.questions(1)[0].image.crop((192, 0, 256, 64)).transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    assert episode.suffix.pictures[1].image.tobytes() == corner.tobytes()
    with pytest.raises(InputError, match="needs type hints and a docstring"):
        Toolbox([lambda words: words])


def test_an_image_from_a_users_tool_counts_as_tool_use(folder):
    episode, family = begin(folder, [flip])
    for reply in (tiny.call(family, "flip", img_idx=0), "\\boxed{A}"):
        tiny.say(episode, family, reply)
    assert episode.trace.zoomed and not episode.trace.turns[0].boxes
    assert Scores.of(episode.trace, 4).mining < 0


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(
    ("result", "texts", "images"),
    [
        (("A cat.", tiny.noise(40, 40)), ["A cat."], 1),
        ([tiny.noise(40, 40), np.zeros((40, 40, 3), np.uint8)], [], 2),
        ([{"type": "image", "image": tiny.noise(40, 40)}, {"type": "text", "text": "A cat."}], ["A cat."], 1),
        ((1, "é", None), ['[1, "é", null]'], 0),
        (
            {"found": True, "box": np.arange(2), "sum": Decimal("1.50")},
            ['{"found": true, "box": [0, 1], "sum": "1.50"}'],
            0,
        ),
        (object(), ["Error: a tool must return text, images or JSON data, not object"], 0),
    ],
    ids=["text and image", "images", "content blocks", "tuple", "dict", "object"],
)
def test_no_result_of_a_tool_is_shown_as_pythons_repr(result, texts, images, is_async):
    def look() -> object:
        """Look."""
        return result

    async def wait() -> object:
        """Wait."""
        await asyncio.sleep(0)
        return result

    caller = Caller(tiny.questions(1)[0], [], 60)

    async def in_a_notebook():  # where an event loop is running already
        return Toolbox([look, wait]).run([Call("wait" if is_async else "look", {}, (0, 0))], caller)

    shown = asyncio.run(in_a_notebook())
    assert [str(part) for part in shown if not isinstance(part, View)] == texts and len(shown) == len(texts) + images


@pytest.mark.parametrize("name", tiny.BACKENDS)
def test_a_turn_that_runs_on_into_the_next_keeps_its_call(folder, name, tmp_path):
    trainer = tiny.scripted_trainer(folder, tmp_path, backend=name)
    family, request = trainer.environment.family, Episode.request
    turns = [tiny.turn_ids(family, text) for text in (tiny.call(family, bbox_2d=[0, 0, 500, 500]), "\\boxed{A}")]
    runs_on = [*turns[0][:-1], family.tokens.special["<|im_start|>"]]

    def scripted(episode, watch):
        script = [runs_on + turns[1], turns[1]] if episode.trace.idx else turns
        return replace(request(episode, watch), script=script[len(episode.trace.turns)])

    with mock.patch.object(Episode, "request", scripted):
        [[tidy, ran_on]] = tiny.sample(trainer.backend, trainer.environment, tiny.questions(1), 2)
    assert ran_on.trace.token_ids == runs_on + turns[1] and ran_on.trace.zoomed and ran_on.trace.answer == "A"
    assert ran_on.suffix.ids == tidy.suffix.ids  # it goes on to read a well-formed conversation
    torch.testing.assert_close(torch.tensor(ran_on.trace.logprob), tiny.logps(trainer, [ran_on]), rtol=1e-4, atol=0)


sides = st.integers(1, 9000)
corners = st.lists(st.integers(0, 1000), min_size=2, max_size=2, unique=True).map(sorted)


@given(sides, sides, corners, corners)
def test_any_box_gives_a_crop_within_the_image(width, height, xs, ys):
    view = View.whole(Image.new("1", (width, height)))
    left, top, right, bottom = image_zoom_in_tool([view], [xs[0], ys[0], xs[1], ys[1]]).box
    assert 0 <= left <= right - min(32, width) and right <= width
    assert 0 <= top <= bottom - min(32, height) and bottom <= height
    again = image_zoom_in_tool([view], box_for_call((left, top, right, bottom), (width, height))).box
    assert again[0] <= left and again[1] <= top and again[2] >= right and again[3] >= bottom


@given(sides, sides, st.integers(1, 10**6), st.integers(1024, 10**7))
def test_any_image_fits_the_pixel_limit(width, height, least, most):
    columns, rows = fit_grid((width, height), 32, least, most)
    assert min(columns, rows) >= 1 and columns * rows * 32**2 <= most


def test_sizes_are_those_of_qwens_own_resizing():
    from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

    for size in [(4032, 3024), (640, 480), (50, 333), (2048, 2048), (7680, 4320)]:
        grid = fit_grid(size, 32, 512**2, 2048**2)
        assert (32 * grid[0], 32 * grid[1]) == smart_resize(*size, 32, 512**2, 2048**2)


def test_a_thin_crop_runs(folder):
    backend, _ = tiny.load(folder)
    picture = backend.family.picture(tiny.noise(9000, 2), 64 * 64, 512 * 512)
    [(features, *_)] = backend.family.encode(backend.model.model, [picture])
    assert len(features) == picture.placeholder.count(backend.family.processor.image_token)


def test_a_model_of_another_kind_is_refused(tmp_path):
    GPT2Config().save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"of type 'gpt2'. A model must be.*ImageTextToText.*llama"):
        load_family(str(tmp_path))
