"""Models with recurrent layers or experts on the shared-prefix back end, against passes over one trace at a time."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import PeftModel
from transformers import AutoModelForImageTextToText, Qwen3_5TextConfig
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet

import tiny
from rtwi_train import InputError
from rtwi_train.backends.shared_prefix import delta_net
from rtwi_train.backends.shared_prefix.cache import PagedCache, bytes_a_state, bytes_a_token
from rtwi_train.backends.shared_prefix.engine import SharedPrefixEngine
from rtwi_train.backends.shared_prefix.layer import PackedLayer
from rtwi_train.backends.shared_prefix.recurrence import branching
from rtwi_train.backends.shared_prefix.spans import Span

pytestmark = pytest.mark.slow

NAMES = ["qwen35", "qwen35_moe", "qwen_moe"]


def assert_drawn_as_by_a_plain_pass(model, processor, episodes):
    with torch.no_grad():
        expected = torch.cat([tiny.plain_logps(model, processor, episode) for episode in episodes])
    drawn = torch.tensor([value for episode in episodes for value in episode.trace.logprob])
    torch.testing.assert_close(drawn, expected, rtol=1e-4, atol=0)


@settings(max_examples=15)
@given(st.lists(st.tuples(st.sampled_from([1, 2, 3, 5, 64, 70, 600]), st.integers(0, 9)), min_size=1, max_size=6))
def test_each_span_of_any_tree_goes_on_from_its_own_context(tree):
    """Spans may be shorter than the convolution's window, which then reaches into several of their ancestors."""
    torch.manual_seed(0)
    config = Qwen3_5TextConfig(hidden_size=8, **tiny.HYBRID)
    module, spans, start = Qwen3_5GatedDeltaNet(config, 0), [], 0
    module.A_log.data.fill_(-5)
    for length, parent in tree:
        contexts, tokens = [np.arange(0), *(span.keys for span in spans)], start + np.arange(length)
        spans.append(Span(tokens, np.r_[contexts[parent % len(contexts)], tokens]))
        start += length
    states, weights = torch.randn(start, 8, requires_grad=True), torch.randn(start, 8)
    recur = branching(config, spans, states.device)
    ours = module.out_proj(delta_net.mix(module, delta_net.projections(module), states, recur))
    theirs = torch.cat([module(states[None, seen])[0, -len(tokens) :] for tokens, seen in spans])
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4)
    inputs = [states, *module.parameters()]
    gradients = (dict(enumerate(torch.autograd.grad((weights * output).sum(), inputs))) for output in (ours, theirs))
    tiny.assert_close(*gradients, 1e-3)


@pytest.mark.parametrize(
    ("name", "fast_layers", "checkpointing"),
    [*((name, True, True) for name in NAMES), ("qwen35", True, False), ("qwen35", False, True)],
)
def test_a_packed_pass_equals_plain_passes(folders, tmp_path, name, fast_layers, checkpointing):
    """Without the fast layers, it runs as it does under ZeRO-3."""
    trainer = tiny.scripted_trainer(folders[name], tmp_path, train_vision=not checkpointing)
    model = trainer.model.train()
    model.save_pretrained(tmp_path)
    plain = AutoModelForImageTextToText.from_pretrained(folders[name])
    plain = PeftModel.from_pretrained(plain, tmp_path, is_trainable=True)
    if checkpointing:
        model.activation_checkpointing_enable()
    episodes = [episode for group in trainer.sample_groups(tiny.questions(2)) for episode in group]
    assert [len(episode.trace.turns) for episode in episodes] == [1, 2, 3, 2] * 2
    theirs = torch.cat([tiny.plain_logps(plain, trainer.processing_class, episode) for episode in episodes])
    weights = torch.randn(len(theirs), generator=torch.Generator().manual_seed(0))
    (weights * theirs).sum().backward()
    with trainer.backend.scoring(model if fast_layers else torch.nn.Linear(1, 1)):
        assert all(isinstance(layer.forward, PackedLayer) == fast_layers for layer in model.get_decoder().layers)
        ours = tiny.logps(trainer, episodes)
        (weights * ours).sum().backward()
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=0)
    tiny.assert_close(tiny.gradients(model), tiny.gradients(plain))


@pytest.mark.parametrize(
    ("name", "options"), [("qwen35", {"max_tokens_per_pass": 200}), ("qwen35_moe", {"use_peft": False})]
)
def test_both_back_ends_make_the_same_update(folders, tmp_path, name, options):
    fast, plain = (
        tiny.scripted_trainer(folders[name], tmp_path, backend=backend, learning_rate=10, **options)
        for backend in tiny.BACKENDS
    )
    [group] = fast.sample_groups(tiny.questions(1))
    assert (len(fast.backend.split(group, fast.args.max_tokens_per_pass)) > 1) == ("max_tokens_per_pass" in options)
    changes = tiny.update_of(fast)
    tiny.assert_close(changes, tiny.update_of(plain))
    for part in ("in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj"):
        assert any(change.any() for key, change in changes.items() if f"linear_attn.{part}." in key)


def test_no_trace_changes_another(folders, tmp_path, branches):
    trainer = tiny.scripted_trainer(folders["qwen35"], tmp_path)
    first, second = trainer.sample_groups(tiny.questions(2))
    episodes, changed = first + second, first[1]

    def scores():
        with torch.no_grad(), trainer.backend.scoring(trainer.model):
            return tiny.logps(trainer, episodes).split([len(episode.sampled) for episode in episodes])

    before = scores()
    for at in changed.sampled:
        changed.suffix.ids[at] = 7
    assert [not old.equal(new) for old, new in zip(before, scores(), strict=True)] == [
        row is changed for row in episodes
    ]


@pytest.mark.parametrize("name", ["qwen35", "qwen_moe"])
def test_turns_that_end_inside_a_burst_go_on_from_the_right_state(folders, tmp_path, name):
    """In waves of three, so that slots are handed on."""
    trainer = tiny.scripted_trainer(folders[name], tmp_path)
    with tiny.forced(trainer.environment.family):
        first, second = tiny.sample(trainer.backend, trainer.environment, tiny.questions(2), 4, batch_size=3)
    assert [len(episode.trace.turns) for episode in first + second] == [1, 2, 3, 2] * 2
    assert_drawn_as_by_a_plain_pass(trainer.model, trainer.processing_class, first + second)


def test_traces_are_parked_when_pages_or_slots_run_out(folders, monkeypatch):
    monkeypatch.setattr("rtwi_train.backends.shared_prefix.cpu.PAGE_TOKENS", 8)
    backend, environment = tiny.load(folders["qwen35"])
    config, schedule, parked, running = backend.family.config, SharedPrefixEngine._schedule, [], []

    def counting(engine):
        resident = [row for row in engine._rows.values() if row.own.length]
        running.append(len(rows := schedule(engine)))
        parked.extend(row.request.transcript for row in resident if row not in rows)
        return rows

    def run(tokens, slots):
        monkeypatch.setattr("rtwi_train.backends.shared_prefix.cache.state_slots", lambda *_: slots)
        backend._cache_gb = (
            tokens * bytes_a_token(config, torch.float32) + (1 + slots) * bytes_a_state(config)
        ) / 0.8e9
        running.clear()
        with tiny.forced(environment.family):
            first, second = tiny.sample(backend, environment, tiny.questions(2), 4)
        assert_drawn_as_by_a_plain_pass(backend.model, backend.family.processor, first + second)

    monkeypatch.setattr(SharedPrefixEngine, "_schedule", counting)
    run(10_000, 3)
    assert max(running) == 2
    run(360, 16)
    assert any(row.suffix.pictures for row in parked)
    with pytest.raises(InputError, match="does not fit in a cache of 0"):
        run(0, 2)


@pytest.mark.parametrize("max_bytes", [10**5, 10**6, 10**7])
def test_states_and_pages_together_keep_the_budget(max_bytes):
    config = Qwen3_5TextConfig(hidden_size=8, head_dim=8, num_key_value_heads=1, **tiny.HYBRID)
    cache = PagedCache(config, torch.float32, torch.device("cpu"), max_bytes, batch_size=64)
    used = sum(pool.nbytes for pool in cache.keys + cache.values + cache.state_pools)
    assert (len(cache.keys), len(cache.states)) == (2, 2) and 0.8 * max_bytes < used <= max_bytes


def test_without_a_layout_a_recurrent_model_is_unchanged(folders):
    backend, _ = tiny.load(folders["qwen35"])
    ids, mask = torch.arange(12).view(2, 6), torch.tensor([[1] * 6, [0, 0, 1, 1, 1, 1]])
    ours, theirs = (
        model.generate(input_ids=ids, attention_mask=mask, max_new_tokens=6, do_sample=False)
        for model in (backend.model, AutoModelForImageTextToText.from_pretrained(folders["qwen35"]))
    )
    assert torch.equal(ours, theirs)
