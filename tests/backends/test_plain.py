"""The plain back end: on models that have no fast family, and as the reference for those that have."""

import json
from dataclasses import replace
from unittest import mock

import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor, Florence2Config

import other_models
import tiny
from rtwi_train import ColdStartConfig, ColdStartTrainer, InputError, Reasoner
from rtwi_train.cli import main
from rtwi_train.core.sampling import Sampling
from rtwi_train.models.families import FAST_FAMILIES
from rtwi_train.models.loading import load_family

pytestmark = pytest.mark.slow

ROOMY = {"max_completion_length": 2000}


@pytest.fixture(scope="module")
def others(tmp_path_factory):
    """Qwen3.5 has a fast family. Without it, it stands for any model whose own calls trl can parse."""
    with mock.patch.dict(FAST_FAMILIES):
        del FAST_FAMILIES["qwen3_5"]
        yield tiny.save_models(other_models.BUILDERS, tmp_path_factory.mktemp("others"))


@pytest.fixture(params=other_models.BUILDERS)
def other(request, others):
    return others[request.param]


def drawn_logps(episodes):
    return torch.tensor([value for episode in episodes for value in episode.trace.logprob])


def test_sampler_and_trainer_agree_over_turns_with_crops(other, tmp_path, capsys):
    trainer = tiny.scripted_trainer(other, tmp_path, **ROOMY)
    assert "Back end: plain, because" in capsys.readouterr().err
    with tiny.forced(trainer.environment.family), trainer.whole_model():
        groups = tiny.sample(trainer.backend, trainer.environment, tiny.questions(2), 4, Sampling(0.5))
    episodes = groups[0] + groups[1]
    assert [(len(row.trace.turns), len(row.suffix.pictures)) for row in groups[1]] == [(1, 0), (2, 1), (3, 3), (2, 0)]
    torch.testing.assert_close(drawn_logps(episodes), tiny.logps(trainer, episodes), rtol=1e-4, atol=0)


@pytest.mark.parametrize("name", [name for name in other_models.BUILDERS if name != "onevision"])
def test_a_trace_is_what_the_models_own_template_processor_and_forward_pass_give(others, name):
    """Not LLaVA-OneVision, whose processor keeps only a thumbnail of each image once a conversation has two."""
    backend, environment = tiny.load(others[name], backend="plain", **ROOMY)
    family, question = environment.family, tiny.questions(2)[1]
    zoom, answer = family.write_zooms([[0, 0, 500, 500]]), "\\boxed{A}"
    with tiny.forced(family, lambda idx: [zoom, answer]):
        [[episode]] = tiny.sample(backend, environment, [question], 1)
    overview, crop = ({"type": "image", "image": picture.image} for picture in episode.whole.pictures)
    system, asked, zoom, answer = ({"type": "text", "text": t} for t in ("Look.", question.text, zoom, answer))
    result = "tool" if name == "qwen3_5" else "user"
    turns = [("system", [system]), ("user", [overview, asked]), ("assistant", [zoom]), (result, [crop])]
    messages = [{"role": role, "content": content} for role, content in [*turns, ("assistant", [answer])]]
    processor = AutoProcessor.from_pretrained(others[name])
    inputs = processor.apply_chat_template(messages, tokenize=True, return_dict=True, return_tensors="pt")
    ids = episode.whole.ids[:-1]
    assert inputs["input_ids"][0, : len(ids)].tolist() == ids
    logits = AutoModelForImageTextToText.from_pretrained(others[name])(**inputs).logits[0].detach()
    expected = logits.log_softmax(-1)[torch.tensor(episode.sampled) + len(episode.prompt) - 1, episode.trace.token_ids]
    torch.testing.assert_close(drawn_logps([episode]), expected, rtol=1e-4, atol=0)


def test_a_step_changes_the_adapter_of_the_language_model_alone(other, tmp_path):
    changes = tiny.update_of(tiny.scripted_trainer(other, tmp_path, activation_checkpointing=True, **ROOMY))
    assert all("language_model" in name and change.any() for name, change in changes.items())


def test_cold_start_training_evaluation_and_ask(other, tmp_path):
    options = {**tiny.SETTINGS, "describe_tools": True, "max_turn_tokens": 6, "max_steps": 1, "use_cpu": True}
    cold = ColdStartTrainer(
        other, ColdStartConfig(str(tmp_path / "sft"), **options, train_vision=True), tiny.questions()
    )
    cold.train()
    cold.save_model()
    assert any("vis" in name for name in tiny.trainable(cold.model))
    trainer = tiny.sampling_trainer(other, tmp_path / "grpo", adapter=str(tmp_path / "sft"), beta=0.1)
    trainer.train()
    assert trainer.state.log_history[0]["sampler_gap/max"] < 1e-4
    tiny.write_questions(tmp_path / "q.jsonl", tiny.questions(2))
    paths = {"--adapter": "sft", "--data": "q.jsonl", "--out": "out"}
    main(["eval", "--budget=2", *(f"{flag}={tmp_path / name}" for flag, name in paths.items())])
    assert [summary["traces"] for summary in json.loads((tmp_path / "out/summary.json").read_text()).values()] == [4, 4]
    assert len(Reasoner(adapter=tmp_path / "sft", budget=2).ask(tiny.noise(9000, 2), "What?").traces) == 2


@pytest.mark.parametrize("options", [{}, {"train_vision": True, "max_tokens_per_pass": 300}], ids=str)
def test_both_back_ends_make_the_same_update(any_folder, tmp_path, options):
    fast, plain = (tiny.scripted_trainer(any_folder, tmp_path, backend=name, **options) for name in tiny.BACKENDS)
    assert [trainer.backend.name for trainer in (fast, plain)] == [*tiny.BACKENDS]
    tiny.assert_close(tiny.update_of(fast), tiny.update_of(plain))


def test_both_back_ends_measure_alike_whatever_the_models_generation_config(any_folder):
    def measures(name):
        backend, environment = tiny.load(any_folder, backend=name)
        backend.model.generation_config.repetition_penalty = 3.0
        with tiny.forced(environment.family):
            [group] = tiny.sample(backend, environment, tiny.questions(1), 4)
        assert backend.model.generation_config.repetition_penalty == 3.0
        return torch.tensor([pair for row in group for pair in zip(row.trace.logprob, row.trace.entropy, strict=True)])

    torch.testing.assert_close(measures("shared_prefix"), measures("plain"), rtol=1e-4, atol=0)


def test_the_confidence_generator_rates_alike_on_both(folders, tmp_path):
    def confidences(name):
        trainer = tiny.rtap_trainer(folders["qwen"], tmp_path, backend=name)
        torch.nn.init.normal_(trainer.generator.head.weight, generator=torch.Generator().manual_seed(0))
        return [value for row in trainer.roll_out(tiny.questions(1))[0] for value in row.trace.confidences]

    assert confidences("plain") == pytest.approx(confidences("shared_prefix"), rel=1e-3)


def test_no_image_token_is_sampled_and_the_system_prompt_is_always_shown(other):
    _, environment = tiny.load(other, backend="plain")
    family, prompt = environment.family, environment.prompt(tiny.questions(1)[0]).tokens
    config = family.config
    assert {config.image_token_id, getattr(config, "video_token_id", config.image_token_id)} <= set(family.banned_ids)
    assert family.stop_ids.isdisjoint(family.banned_ids) and "Look." in family.tokens.decode(prompt.ids)


def test_a_models_own_calls_are_typed_and_a_broken_one_costs_only_itself(others):
    _, environment = tiny.load(others["qwen3_5"], backend="plain", describe_tools=True, **ROOMY)
    family, [[episode]] = environment.family, tiny.begin(environment, tiny.questions(1), 1)
    good = tiny.call(family, bbox_2d=[0, 0, 500, 500], label="7", img_idx=0)
    assert "<function=" in family.tokens.decode(episode.prompt.ids)
    tiny.say(episode, family, f"Look.\n{tiny.call(family, bbox_2d='[0, 0')}\n{good}")
    [turn] = episode.trace.turns
    assert (turn.boxes, len(turn.errors), turn.text[slice(*turn.call_spans[1])]) == ([[0, 0, 128, 128]], 1, good)


def test_what_cannot_work_is_refused_before_any_weights_are_read(others, folders, tmp_path):
    model, processor = other_models.internvl()
    for template, reason in [(None, "no chat template"), ("{{ messages[-1].content[-1].text }}", "earlier turns")]:
        processor.chat_template = template
        with pytest.raises(InputError, match=f"internvl.* cannot be used: .*{reason}"):
            load_family(model, processor)
    Florence2Config().save_pretrained(tmp_path)
    with pytest.raises(InputError, match="must be a decoder"):
        load_family(str(tmp_path))
    with pytest.raises(InputError, match="gemma3 is not one of the fast families"):
        Reasoner(others["gemma3"], backend="shared_prefix")
    with pytest.raises(InputError, match="tiles must have one size"):
        Reasoner(folders["smol"], backend="plain", min_pixels=1)


def test_padding_counts_towards_a_passs_budget(folders):
    backend, environment = tiny.load(folders["qwen"], backend="plain")
    rows = tiny.scripted_groups(environment, [replace(tiny.questions(1)[0], question="?")])[0] * 3
    parts = backend.split(rows, 400)
    assert [row for part in parts for row in part] == rows and 1 < len(parts) < len(rows)
    assert all(len(part) == 1 or backend.inputs(part, "right")["input_ids"].numel() <= 400 for part in parts)
