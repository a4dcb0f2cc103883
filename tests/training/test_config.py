from pathlib import Path

import pytest

import tiny
from rtwi_train import ColdStartConfig, InputError, RTWIConfig, RTWITrainer
from rtwi_train.training.parsing import parse_config


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def parse(text, *arguments):
    Path("config.yaml").write_text(text, encoding="utf-8")
    return parse_config(RTWIConfig, ["config.yaml", *arguments])


def test_the_command_line_overrides_the_file():
    config = parse("\ufefflearning_rate: 1e-4\nmax_turns: 3\nshaping: none\neval_strategy: no", "--max_turns", "2")
    assert (config.learning_rate, config.max_turns, config.shaping) == (1e-4, 2, "none")


def test_checkpointing_options_do_not_make_it_reentrant():
    config = parse("activation_checkpointing_kwargs: {preserve_rng_state: false}")
    assert config.activation_checkpointing_kwargs == {"preserve_rng_state": False, "use_reentrant": False}


def test_defaults():
    for config in (RTWIConfig(), parse("seed: 1")):
        assert (config.use_peft, config.scale_rewards, config.activation_checkpointing) == (True, "none", True)
        assert (config.top_k, config.top_p, config.learning_rate) == (0, 1.0, 1e-5)
    assert not parse("gradient_checkpointing: false").activation_checkpointing


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("max_turn: 3", "unknown key 'max_turn'; did you mean max_turns"),
        ("a: [", "not valid YAML"),
        ("", "key: value"),
        ("max_turns: 2.5", "max_turns must be a whole number"),
        ("use_peft: 3", "use_peft must be true or false"),
        ("tools: mine:tool", "tools must be a list"),
        ("shaping: strong", "agreement, bonus, none"),
        ("loss_type: ppo", "loss_type must be one of"),
        ("scale_rewards: batch", "none, group"),
        ("top_p: 0.9", "biases the gradient"),
        ("top_k: 20", "biases the gradient"),
        ("temperature: 0", "temperature must be above 0"),
        ("use_vllm: true\nvllm_mode: colocate", "vllm_mode is not supported"),
        ("use_vllm: true\ntemperature: 0.7", "needs temperature 1"),
        ("use_vllm: true\ntrain_vision: true", "would ignore LoRA on the vision tower"),
        ("use_vllm: true\nuse_peft: false", "use_vllm needs use_peft"),
        ("vllm_server_base_url: http://me:secret@localhost", "put its key in VLLM_API_KEY"),
        ("max_refills: -1", "max_refills must be a whole number"),
        ("trust_remote_code: true", "trust_remote_code is not supported"),
        ("entropy_coef: 0.1", "entropy_coef is not supported"),
        ("top_entropy_quantile: 0.2", "top_entropy_quantile is not supported"),
        ("eval_strategy: steps", "needs eval_data"),
        ("activation_checkpointing_kwargs: {use_reentrant: true}", "use_reentrant is not supported"),
        ("per_device_train_batch_size: 12", r"12 = 1 x num_generations 8 \+ 4.*such as 16"),
        ("gradient_accumulation_steps: 2\nsteps_per_generation: 3", "3 x num_iterations 1 = 3"),
    ],
)
def test_refusals(text, cause):
    with pytest.raises(InputError, match=cause):
        parse(text)


def test_several_gpus_in_one_process_are_refused(monkeypatch):
    monkeypatch.setattr("transformers.TrainingArguments.n_gpu", 2)
    for kind in (ColdStartConfig, RTWIConfig):
        with pytest.raises(InputError, match="accelerate launch"):
            kind()


def test_an_unknown_flag_is_refused():
    with pytest.raises(InputError, match="--max_turn"):
        parse("seed: 1", "--max_turn", "2")


def test_weights_beyond_the_guarantee_warn():
    with pytest.warns(UserWarning, match="positive advantage"):
        RTWIConfig(leap_weight=0.2)


def test_bad_data_is_refused_before_the_model_is_looked_for():
    with pytest.raises(InputError, match="= 2 questions, and the data has 1"):
        RTWITrainer("/no/model", RTWIConfig(per_device_train_batch_size=16), tiny.questions(1))
