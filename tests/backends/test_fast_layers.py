"""Our layers, norms and LoRA against those of transformers and peft."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from torch._subclasses import FakeTensorMode
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import tiny
from rtwi_train.backends.shared_prefix import attention
from rtwi_train.backends.shared_prefix.attention import Layout
from rtwi_train.backends.shared_prefix.fast_layers import FastLayers
from rtwi_train.backends.shared_prefix.layer import PackedLayer
from rtwi_train.backends.shared_prefix.spans import Spans
from rtwi_train.models.parts import without_peft

SHAPE = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 8, "vocab_size": 50}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}
IDS, READ = torch.arange(20)[None], torch.tensor([19, 3, 3, 4, 11])


def text_model(kind, lora=True):
    """With no weight at its initial 0 or 1."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SHAPE, **HEADS))
    model = get_peft_model(model, LoraConfig(target_modules="all-linear", lora_alpha=20)) if lora else model
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return model.train()


def packed_logits(model, attend=None):
    attention.install(without_peft(model))
    spans = Spans([(np.arange(20), np.arange(20))], IDS.device)
    return model(IDS, use_cache=False, layout=Layout(attend or spans, READ, None)).logits


def shortened_layers(model):
    return sum(isinstance(module.forward, PackedLayer) for module in model.modules())


@pytest.mark.parametrize("lora", [True, False], ids=["lora", "full"])
@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3"])
def test_text_models_give_the_same_logits_and_gradients(kind, lora, monkeypatch, branches):
    monkeypatch.setattr("rtwi_train.backends.shared_prefix.cpu.BLOCK_TOKENS", 3)
    plain = copy.deepcopy(model := text_model(kind, lora))
    (expected := plain(IDS).logits[:, READ]).square().sum().backward()
    with FastLayers(model, sampling=False):
        assert shortened_layers(model) == 2
        (logits := packed_logits(model)).square().sum().backward()
        torch.testing.assert_close(model(IDS).logits[:, READ], expected)
    torch.testing.assert_close(logits, expected)
    tiny.assert_close(tiny.gradients(model), tiny.gradients(plain))
    with torch.inference_mode(), FastLayers(model, sampling=True):
        torch.testing.assert_close(packed_logits(model), expected)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16], ids=str)
def test_bfloat16_gradients_are_as_near_to_float32_as_pefts(weights, autocast):
    def gradient(logits_of, weights=weights, autocast=autocast):
        model = text_model("qwen3")
        for parameter in model.parameters():
            parameter.data = parameter.data.to(torch.float32 if parameter.requires_grad else weights)
        with torch.autocast("cpu", enabled=autocast):
            loss = logits_of(model).float().square().sum()
        loss.backward()
        return torch.cat([each.flatten() for each in tiny.gradients(model).values()])

    def shortened(model):
        with FastLayers(model, sampling=False):
            return packed_logits(model)

    exact = gradient(lambda model: model(IDS).logits[:, READ], torch.float32, False)
    ours, theirs = ((gradient(each) - exact).norm() for each in (shortened, lambda model: model(IDS).logits[:, READ]))
    assert ours <= 1.5 * theirs + 1e-5 * exact.norm()


@pytest.mark.parametrize(("every", "expected"), [(None, [0, 1]), (1, [0, 1, 1, 0]), (2, [0, 1, 0])])
def test_layers_are_checkpointed_as_transformers_was_told(every, expected):
    model, layers = text_model("llama"), []
    if every:
        model.activation_checkpointing_enable(every_n_layers=every)
    with FastLayers(model, sampling=False):
        packed_logits(model, lambda layer, query, *_: layers.append(layer) or query).sum().backward()
    assert layers == expected


@pytest.mark.parametrize("sampling", [False, True])
@pytest.mark.parametrize("part", ["self_attn", "mlp", "mlp.up_proj", "mlp.up_proj.base_layer"])
@pytest.mark.parametrize("kind", ["forward", "forward_pre"])
def test_a_users_hook_still_runs(part, kind, sampling):
    model, calls = text_model("llama"), []
    hooked = model.get_submodule(f"base_model.model.model.layers.0.{part}")
    getattr(hooked, f"register_{kind}_hook")(lambda *_: calls.append(1))
    with torch.no_grad(), FastLayers(model, sampling):
        assert shortened_layers(model) == 1
        torch.testing.assert_close(packed_logits(model), model(IDS).logits[:, READ])
    assert len(calls) == 2


@given(st.lists(st.booleans(), min_size=12, max_size=12).filter(any))
def test_spans_of_some_tokens_give_those_tokens_outputs(wanted):
    prompt, first, second = np.split(np.arange(12), [3, 8])
    spans = Spans([(prompt, prompt), (first, np.r_[prompt, first]), (second, np.r_[prompt, second])], IDS.device)
    states, tokens = torch.randn(3, 12, 2, 4, generator=torch.Generator().manual_seed(0)), torch.tensor(wanted)
    some = Layout(spans, None, None).attention(0, *states, 0.5, tokens.nonzero()[:, 0])
    torch.testing.assert_close(some, spans(0, *states, 0.5)[tokens])


def test_many_turns_do_not_multiply_the_keys():
    spans = Spans([(np.arange(12), np.arange(100))], IDS.device)
    assert spans.only(torch.tensor([0, 1, 9])) and not spans.only(torch.tensor([0, 4, 9]))


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs CUDA's autocast rules, though no GPU")
def test_a_norm_keeps_bfloat16_under_cudas_autocast():
    torch.set_autocast_enabled("cuda", True)
    try:
        with FakeTensorMode(), torch.device("cuda"), torch.no_grad():
            norm, states = LlamaRMSNorm(8), torch.empty(3, 8, dtype=torch.bfloat16)
            norm.weight = torch.nn.Parameter(torch.empty(8, dtype=torch.bfloat16))
            with FastLayers(norm, sampling=False):
                assert norm(states).dtype == torch.bfloat16
    finally:
        torch.set_autocast_enabled("cuda", False)


def test_every_vision_familys_update_takes_the_fast_layers(any_folder, tmp_path, branches):
    trainer = tiny.scripted_trainer(any_folder, tmp_path)
    [episodes], model = trainer.sample_groups(tiny.questions(1)), trainer.model.train()
    expected = torch.cat([tiny.plain_logps(model, trainer.processing_class, episode) for episode in episodes])
    expected.sum().backward()
    plain = tiny.gradients(model)
    model.zero_grad()
    model.activation_checkpointing_enable()
    with FastLayers(model, sampling=False):
        assert shortened_layers(model) == 2
        assert all("forward" in vars(each) for name, each in model.named_modules() if name.endswith(".patch_embed"))
        (logps := tiny.logps(trainer, episodes)).sum().backward()
    torch.testing.assert_close(logps, expected, rtol=1e-4, atol=0)
    tiny.assert_close(tiny.gradients(model), plain)


@pytest.mark.parametrize("merge_bytes", [0, 2**31], ids=["apart", "merged"])
@pytest.mark.parametrize(
    "lora",
    [
        {},
        {"use_rslora": True, "rank_pattern": {"v_proj": 2}},
        {"use_dora": True},
        {"lora_bias": True},
        {"target_parameters": ["layers.0.mlp.gate_proj.weight"]},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:.*lora_bias")
def test_fast_layers_leave_any_adapters_output_and_the_model_as_they_were(folders, monkeypatch, merge_bytes, lora):
    monkeypatch.setattr("rtwi_train.backends.shared_prefix.cpu.PANEL_WIDTH", 4)
    monkeypatch.setattr("rtwi_train.backends.shared_prefix.fast_layers.MERGE_BYTES", merge_bytes)
    backend, environment = tiny.load(folders["qwen25"], max_turn_tokens=4)
    backend.model = get_peft_model(
        backend.model, LoraConfig(target_modules=["v_proj", "up_proj", "lm_head"], **lora)
    ).eval()
    tiny.wake_lora(backend.model)
    [[episode]] = tiny.sample(backend, environment, tiny.questions(1), 1)
    assert not any("forward" in vars(module) for module in backend.model.modules())
    expected = tiny.plain_logps(backend.model, backend.family.processor, episode).detach()
    torch.testing.assert_close(torch.tensor(episode.trace.logprob), expected, rtol=1e-4, atol=0)
