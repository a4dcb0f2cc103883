"""The dry run's estimate of memory: against a measured pass, and for the shipped configs at their real shapes."""

from itertools import accumulate

import pytest
import torch
from transformers import AutoModelForImageTextToText, Qwen2_5_VLConfig, Qwen3_5Config, Qwen3VLConfig

import tiny
from bench.workload import _TEXT, _VISION, SHAPES
from launching import ROOT
from rtwi_train import RTWIConfig
from rtwi_train.backends.shared_prefix.backend import FEATURE_SHARE, FREE_SHARE
from rtwi_train.backends.shared_prefix.cache import bytes_a_state, bytes_a_token
from rtwi_train.core.config_files import read_config
from rtwi_train.models.loading import skeleton
from rtwi_train.training import memory
from rtwi_train.training.parsing import parse_config

pytestmark = pytest.mark.slow


def real_shape(name, folders, options):
    """The tiny model's conversation, with the published model's shapes."""
    if "Qwen3.5" in name:
        family = tiny.load_family(folders["qwen35"])
        family.config = Qwen3_5Config(vision_config={"out_hidden_size": 4096})  # the defaults are the 9B model's
        return tiny.Environment.load(family, None, (), options)
    is_qwen3 = "Qwen3" in name
    family = tiny.load_family(folders["qwen" if is_qwen3 else "qwen25"])
    if is_qwen3:
        text, vision, vocabulary = SHAPES["2b" if "2B" in name else "8b"]
        text, vision = dict(zip(_TEXT, text, strict=True)), dict(zip(_VISION, vision, strict=True))
    else:
        text, vision, vocabulary = (
            dict(zip(_TEXT, (3584, 18944, 28, 28, 4), strict=False)),
            {"hidden_size": 1280},
            152_064,
        )
    family.config = (Qwen3VLConfig if is_qwen3 else Qwen2_5_VLConfig)(
        text_config={**text, "vocab_size": vocabulary}, vision_config={**vision, "out_hidden_size": text["hidden_size"]}
    )
    family.context_length = 128_000
    return tiny.Environment.load(family, None, (), options)


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/qwen*/*.yaml")), ids=lambda path: str(path)[-40:])
def test_every_training_config_fits_80_gb(path, folders, tmp_path):
    args = parse_config(RTWIConfig, [str(path), "--output_dir", str(tmp_path)])
    environment = real_shape(args.model_name_or_path, folders, vars(args))
    estimate = memory.estimate(args, environment, 8, 80e9)
    assert estimate.peak < 80e9 and estimate.longest_trace < (1 - FEATURE_SHARE) * estimate.cache
    assert len(memory.describe_memory(args, environment, 8)) == 1


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/eval/*-[78]b*.yaml")), ids=lambda path: path.stem)
def test_the_longest_traces_of_the_papers_three_models_fit_80_gb(path, folders):
    entries = read_config(path)
    environment = real_shape(entries["model"].value, folders, entries["default_settings"].value)
    config = environment.family.config
    weights = 2 * sum(parameter.numel() for parameter in skeleton(config).parameters())
    assert 15e9 < weights < 18e9
    room = (1 - FEATURE_SHARE) * FREE_SHARE * (80e9 - weights)
    assert 3 * sum(memory.longest_trace(environment)) * bytes_a_token(config, torch.bfloat16) < room


@pytest.mark.parametrize(
    ("options", "advice"),
    [({"max_tokens_per_pass": 200_000}, "Lower max_tokens_per_pass"), ({"use_peft": False}, "Use LoRA"),
     ({"cache_gb": 1}, "longest trace does not fit")],
)  # fmt: skip
def test_it_says_what_to_lower(folders, tmp_path, options, advice):
    args = RTWIConfig(output_dir=str(tmp_path), **options)
    environment = real_shape("Qwen3-VL-8B", folders, vars(args))
    assert advice in memory.describe_memory(args, environment, 1)[1]
    assert bytes_a_token(environment.family.config, torch.bfloat16) == 147_456


def test_only_attention_layers_have_keys_and_the_others_states():
    """8 layers with 4 heads of 256; 24 with 32 matrices of 128 x 128, and 3 rows of 8,192 before the convolution."""
    assert bytes_a_token(Qwen3_5Config(), torch.bfloat16) == 8 * 2 * 4 * 256 * 2
    assert bytes_a_state(Qwen3_5Config()) == 24 * (32 * 128 * 128 + 3 * 8192) * 4


@pytest.mark.parametrize(
    ("build", "checkpointing"), [(tiny.qwen, True), (tiny.qwen, False), (tiny.qwen35, True), (tiny.qwen35_moe, False)]
)
def test_the_estimate_of_a_pass_is_above_its_measured_peak_and_near_it(tmp_path, monkeypatch, build, checkpointing):
    monkeypatch.setattr("rtwi_train.backends.shared_prefix.cpu.BLOCK_TOKENS", 10**6)
    like, processor = build()
    shape = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 8}
    if build is not tiny.qwen:
        shape |= {"num_hidden_layers": 4, "linear_key_head_dim": 64, "linear_value_head_dim": 64}
    config = like.config.to_dict()
    config["text_config"] |= shape
    config["vision_config"]["out_hidden_size"] = 128
    model = AutoModelForImageTextToText.from_config(like.config.from_dict(config))
    args = RTWIConfig(output_dir=str(tmp_path), **tiny.SETTINGS, **tiny.STEP)
    trainer = tiny.ScriptedTrainer(model, args, tiny.questions(2), processor)
    if checkpointing:
        trainer.model.activation_checkpointing_enable()
    groups = trainer.sample_groups(tiny.questions(4))
    episodes = [episode for group in groups for episode in group]
    with torch.profiler.profile(profile_memory=True) as profile, trainer.backend.scoring(trainer.model.train()):
        tiny.logps(trainer, episodes).sum().backward()
    events = (event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]")
    peak = max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))
    tokens = sum(len(group[0].prompt) for group in groups) + sum(len(episode.suffix) for episode in episodes)
    estimate = memory.pass_bytes(model.config, tokens, sum(len(row.prompt) for row in episodes), checkpointing, 4)
    assert peak < estimate < 2 * peak
