"""Qwen3.5's conversation, against its own chat template and processor."""

from dataclasses import replace

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText, AutoProcessor
from trl.chat_template_utils import qwen3_5_nothink_chat_template, qwen3_5_think_chat_template

import tiny
from rtwi_train import ColdStartConfig, ColdStartTrainer, InputError, Reasoner
from rtwi_train.core.question import ZOOM_TOOL, WrittenTurn
from rtwi_train.core.sampling import SamplerOptions
from rtwi_train.evaluation.model import EvaluatedModel
from rtwi_train.models.merging import merge
from rtwi_train.training.demonstrations import Demonstrations, scripts_from_rows
from vllm_stand_in import StandIn

pytestmark = pytest.mark.slow

ROOMY = tiny.SETTINGS | {"describe_tools": True, "max_completion_length": 2000}


@pytest.mark.parametrize("thinking", [None, True, False])
@pytest.mark.parametrize("template", [qwen3_5_think_chat_template, qwen3_5_nothink_chat_template], ids=["on", "off"])
def test_a_demonstration_is_what_the_models_own_template_gives(folders, template, thinking):
    processor = AutoProcessor.from_pretrained(folders["qwen35"])
    processor.chat_template = template
    family = tiny.load_family(folders["qwen35"], processor)
    environment = tiny.Environment.load(family, None, (), ROOMY | {"thinking": thinking})
    by_default = template == qwen3_5_think_chat_template
    thinks = by_default if thinking is None else thinking
    assert (environment.family.thinking, family.thinking) == (thinks, by_default)

    zoom, reasoning = {"bbox_2d": [0, 0, 500, 500], "label": "7", "img_idx": 0}, "Hm." * thinks
    turns = [WrittenTurn(reasoning, "Look.", [(ZOOM_TOOL, zoom)] * 2, []), WrittenTurn(reasoning, "\\boxed{A}", [], [])]
    question = replace(tiny.questions(1)[0], written_turns=turns)
    episode = Demonstrations(environment, scripts_from_rows([question]))[0]
    overview, *crops = ({"type": "image", "image": picture.image} for picture in episode.whole.pictures)
    calls = [{"type": "function", "function": {"name": ZOOM_TOOL, "arguments": zoom}}] * 2
    messages = [
        {"role": "system", "content": "Look."},
        {"role": "user", "content": [overview, {"type": "text", "text": question.text}]},
        {"role": "assistant", "reasoning_content": reasoning, "content": "Look.", "tool_calls": calls},
        *({"role": "tool", "content": [crop]} for crop in crops),
        {"role": "assistant", "reasoning_content": reasoning, "content": "\\boxed{A}"},
    ]
    [expected] = processor.apply_chat_template(messages, tools=environment.toolbox.schemas, tokenize=True)
    assert family.tokens.decode(episode.whole.ids) + "\n" == family.tokens.decode(expected)
    assert episode.trace.answer == "A" and episode.trace.thinking == thinks


def test_thinking_is_refused_where_the_template_cannot_switch(folders):
    for name, thinking in [("qwen", True), ("thinking", False)]:
        family = tiny.load_family(folders[name])
        assert family.with_thinking(not thinking) is family
        with pytest.raises(InputError, match="thinking cannot be turned"):
            tiny.Environment.load(family, None, (), {"thinking": thinking})


def test_calls_are_typed_by_their_schema_and_a_broken_one_costs_only_itself(folders):
    environment = tiny.Environment.load(tiny.load_family(folders["qwen35"]), None, (), ROOMY)
    family, good = environment.family, tiny.call(environment.family, bbox_2d=[0, 0, 5, 5.5], label="7", img_idx=1)
    broken = ['<tool_call>{"name": "image_zoom_in_tool"}</tool_call>', "<tool_call></tool_call>"]
    reply = "\n".join(["Look.", *broken, tiny.call(family, bbox_2d="[0, 0"), good, "<tool_call>\n<function=ima"])
    calls = family.read_calls(reply, environment.toolbox.schemas)
    assert [call.arguments for call in calls] == [
        *(None, None, {"bbox_2d": "[0, 0"}),
        *({"bbox_2d": [0, 0, 5, 5.5], "label": "7", "img_idx": 1}, None),
    ]
    assert reply[slice(*calls[3].span)] == good


def test_a_cold_start_keeps_its_thinking_on_a_server_and_when_merged(folders, tmp_path):
    folder, adapter, merged = folders["qwen35_moe"], str(tmp_path / "sft"), tmp_path / "merged"
    options = {**tiny.SETTINGS, "max_turn_tokens": 3, "max_steps": 1, "learning_rate": 0.01, "use_cpu": True}
    cold = ColdStartTrainer(folder, ColdStartConfig(adapter, **options, thinking=True), tiny.questions())
    cold.train()
    cold.save_model()
    evaluated = EvaluatedModel(None, [adapter], SamplerOptions())
    assert [evaluated.sampling(evaluated.environment(one)).temperature for one in (None, adapter)] == [1, 0.6]

    with StandIn(folder) as server:
        served = {"use_vllm": True, "vllm_server_base_url": server.url, "max_turn_tokens": 2}
        trainer = tiny.sampling_trainer(folder, tmp_path, adapter=adapter, per_device_train_batch_size=4, **served)
        trainer.train()
        server.shutdown()
    assert trainer.state.log_history[0]["sampler_gap/max"] < 1e-4
    assert trainer.environment.family.tokens.decode(server.requests[0]["token_ids"]).endswith("<think>\n")

    merge(adapter, None, merged, "float32")
    base, ids = AutoModelForImageTextToText.from_pretrained(folder), torch.arange(20)[None]
    untrained, expected = base(ids).logits, PeftModel.from_pretrained(base, adapter)(ids).logits
    assert not torch.allclose(untrained, expected, atol=0.01)
    logits = AutoModelForImageTextToText.from_pretrained(merged)(ids).logits
    torch.testing.assert_close(logits, expected, rtol=0, atol=1e-4)
    assert all(trace.thinking for trace in Reasoner(merged, budget=2).ask(tiny.noise(64, 64), "What?").traces)


@pytest.mark.slow
def test_merged_experts_have_the_layout_of_qwens_files(folders, tmp_path):
    trainer = tiny.scripted_trainer(folders["qwen_moe"], tmp_path / "adapter")
    trainer.save_model()
    merge(str(tmp_path / "adapter"), None, merged := tmp_path / "merged", "float32")
    saved, loaded = load_file(merged / "model.safetensors"), AutoModelForImageTextToText.from_pretrained(merged)
    name = next(name for name in saved if name.endswith("experts.down_proj"))
    assert saved[name].shape[1] == tiny.EXPERTS["moe_intermediate_size"] != saved[name].shape[2]
    assert loaded.get_parameter(name).equal(trainer.model.get_base_model().get_parameter(name))
