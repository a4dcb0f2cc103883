"""The shared-prefix pass against a plain pass over each trace, in a model that we never touched."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import PeftModel
from transformers import AutoModelForImageTextToText

import tiny
from rtwi_train import RTWIConfig
from rtwi_train.backends.shared_prefix.packing import split_by_tokens
from rtwi_train.models.segment import Segment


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


class Row:
    def __init__(self, prompt, length):
        self.prompt, self.suffix = prompt, Segment([0] * length)


@given(st.lists(st.tuples(st.integers(1, 40), st.lists(st.integers(1, 30), min_size=1))), st.integers(1, 150))
def test_packs_keep_every_trace_and_the_budget(shapes, budget):
    prompts = [Segment([0] * length) for length, _ in shapes]
    rows = [Row(prompt, length) for prompt, (_, lengths) in zip(prompts, shapes, strict=True) for length in lengths]
    packs = split_by_tokens(rows, budget)
    assert [row for pack in packs for row in pack] == rows
    for pack in packs:
        tokens = sum(map(len, {row.prompt for row in pack})) + sum(len(row.suffix) for row in pack)
        assert tokens <= budget or len(pack) == 1
    for prompt, (length, lengths) in zip(prompts, shapes, strict=True):
        if length + sum(lengths) <= budget:
            assert sum(any(row.prompt is prompt for row in pack) for pack in packs) == 1
