"""The shared-prefix pass against a plain pass over each trace, in a model that we never touched."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import PeftModel
from transformers import AutoModelForImageTextToText

import tiny
from rtwi_train import RTWIConfig
from rtwi_train.backends.base import Continuation
from rtwi_train.backends.shared_prefix.packing import pack, split_by_tokens
from rtwi_train.backends.shared_prefix.spans import attend_causally
from rtwi_train.models.segment import Segment

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("train_vision", [False, True], ids=["frozen-vision", "trained-vision"])
@pytest.mark.parametrize("checkpointing", ["off", "on"])
def test_packed_pass_equals_plain_passes(any_folder, tmp_path, checkpointing, train_vision):
    folder = any_folder
    trainer = tiny.scripted_trainer(folder, tmp_path, train_vision=train_vision)
    trainer.model.save_pretrained(tmp_path)
    plain = PeftModel.from_pretrained(AutoModelForImageTextToText.from_pretrained(folder), tmp_path, is_trainable=True)
    if checkpointing == "on":
        trainer.model.activation_checkpointing_enable()
    calls = []
    layer = next(module for name, module in trainer.model.named_modules() if name.endswith("layers.1.self_attn.k_proj"))
    layer.register_forward_hook(lambda *_: calls.append(1))
    episodes = [episode for group in trainer.sample_groups(tiny.questions(3)) for episode in group]
    assert len({picture.image.size for episode in episodes for picture in episode.suffix.pictures}) > 1

    ours = trainer.backend.score(episodes, trainer.model.train()).logps
    theirs = torch.cat([tiny.plain_logps(plain, trainer.processing_class, episode) for episode in episodes])
    weights = torch.randn(len(ours), generator=torch.Generator().manual_seed(0))
    for logps in (ours, theirs):
        (weights * logps).sum().backward()

    assert len(calls) == (1 if checkpointing == "off" else 2)
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=0)
    assert any("vis" in name for name in tiny.gradients(plain)) == train_vision
    tiny.assert_close(tiny.gradients(trainer.model), tiny.gradients(plain))


@pytest.mark.parametrize("tile", [128, 16])
def test_the_update_never_holds_logits_for_all_tokens(tmp_path, monkeypatch, tile):
    monkeypatch.setattr("rtwi_train.backends.shared_prefix.cpu.LOGIT_TILE_TOKENS", tile)
    vocabulary, (model, processor) = 150_000, tiny.qwen()
    model.resize_token_embeddings(vocabulary, mean_resizing=False)
    args = RTWIConfig(output_dir=str(tmp_path), **tiny.SETTINGS, **tiny.STEP)
    trainer = tiny.ScriptedTrainer(model, args, tiny.questions(2), processor)
    episodes = trainer.sample_groups(tiny.questions(1))[0]
    with (
        torch.profiler.profile(profile_memory=True, record_shapes=True) as profile,
        trainer.backend.scoring(trainer.model),
    ):
        tiny.logps(trainer, episodes).sum().backward()
    largest = max(event.self_cpu_memory_usage for event in profile.events())
    tokens = sum(len(episode.sampled) for episode in episodes)
    assert 0 < largest < 4 * vocabulary * tokens / 2
    tiles = [event.input_shapes[0][0] for event in profile.events() if event.key == "aten::amax"]
    assert tokens > 16 and max(tiles) == min(tile, tokens)


def test_without_a_layout_the_model_is_unchanged(folder):
    backend, _ = tiny.load(folder)
    ids, mask = torch.arange(12).view(2, 6), torch.tensor([[1] * 6, [0, 0, 1, 1, 1, 1]])
    ours, theirs = (
        model.generate(input_ids=ids, attention_mask=mask, max_new_tokens=6, do_sample=False)
        for model in (backend.model, AutoModelForImageTextToText.from_pretrained(folder))
    )
    assert torch.equal(ours, theirs)


def test_prompts_share_their_text_up_to_the_image(folder):
    backend, environment = tiny.load(folder)
    prompts = [environment.prompt(question).tokens for question in tiny.questions(3)]
    tokens, *_ = pack(backend.family, [Continuation(prompt, Segment([1, 2])) for prompt in prompts])
    opening = prompts[0].ids.index(backend.family.config.image_token_id)
    assert opening > 0 and len(tokens) == sum(len(prompt) + 2 for prompt in prompts) - 2 * opening


def test_prompts_that_are_equal_or_start_one_another_score_as_they_do_alone(folder):
    backend, _ = tiny.load(folder)
    for prompts in ([[1, 2, 3], [1, 2, 3]], [[1, 2, 3, 4], [1, 2], [1, 2, 5]], [[1], [1, 2]], [[1, 2], [3, 2]]):
        rows = [Continuation(Segment(ids), Segment([7, 8])) for ids in prompts]
        alone = [backend.last_hidden_states([row]) for row in rows]
        torch.testing.assert_close(backend.last_hidden_states(rows), torch.cat(alone))


@pytest.mark.parametrize("context", [0, 2, 5, 9])
def test_queries_see_their_context_and_their_past(context, branches):
    torch.manual_seed(0)
    query, (key, value) = torch.randn(2, 2, 5, 4), torch.randn(2, 2, 1, context + 5, 4)
    scores = (0.5 * query @ key.mT).masked_fill(torch.ones(5, context + 5).triu(context + 1).bool(), -torch.inf)
    torch.testing.assert_close(attend_causally(query, key, value, 0.5), scores.softmax(-1) @ value)


class Row:
    def __init__(self, prompt, length):
        self.prompt, self.suffix = prompt, Segment([0] * length)


@given(st.lists(st.tuples(st.integers(1, 40), st.lists(st.integers(1, 30), min_size=1))), st.integers(1, 150))
def test_packs_keep_every_trace_and_the_budget(shapes, budget):
    prompts = [Segment([0] * length) for length, _ in shapes]
    rows = [Row(prompt, length) for prompt, (_, lengths) in zip(prompts, shapes, strict=True) for length in lengths]
    packs = split_by_tokens(rows, budget)
    assert [row for part in packs for row in part] == rows
    for part in packs:
        tokens = sum(map(len, {row.prompt for row in part})) + sum(len(row.suffix) for row in part)
        assert tokens <= budget or len(part) == 1
    for prompt, (length, lengths) in zip(prompts, shapes, strict=True):
        if length + sum(lengths) <= budget:
            assert sum(any(row.prompt is prompt for row in part) for part in packs) == 1
