import pickle
import subprocess
import sys
from dataclasses import dataclass, fields
from pathlib import Path

import pytest
import yaml
from trl import GRPOConfig

import tiny
from launching import ROOT
from rtwi_train import ColdStartConfig, InputError, RTAPConfig, RTWIConfig, RTWITrainer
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
        ("tools: {mine: tool}", "tools must be a list"),
        ("shaping: strong", "'zoom', 'agreement', 'bonus'"),
        ("loss_type: ppo", "loss_type must be 'grpo'"),
        ("scale_rewards: batch", "'none' or 'group'"),
        ("top_p: 0.9", "biases the gradient"),
        ("top_k: 20", "biases the gradient"),
        ("temperature: 0", "temperature must be greater than 0"),
        ("vllm_mode: colocate", "vllm_mode needs use_vllm"),
        ("use_vllm: true\nvllm_mode: colocate\nvllm_tensor_parallel_size: 2", "is not supported"),
        ("use_vllm: true\nvllm_mode: colocate\nvllm_server_base_url: http://127.0.0.1:9", "needs vllm_mode: server"),
        ("use_vllm: true\nvllm_gpu_memory_utilization: 0.5", "needs vllm_mode: colocate"),
        ("use_vllm: true\ncache_gb: 5", "cache_gb needs use_vllm: false"),
        ("sample_ahead: true", "sample_ahead needs use_vllm"),
        ("use_vllm: true\nsample_ahead: true\nvllm_mode: colocate", "sample_ahead needs vllm_mode: server"),
        ("use_vllm: true\nsample_ahead: true\nnum_iterations: 2", "sample_ahead needs one update a batch"),
        ("use_vllm: true\nsample_ahead: true\nignore_data_skip: true", "sample_ahead needs ignore_data_skip"),
        ("use_vllm: true\nsample_ahead: true\nvllm_importance_sampling_correction: false", "needs vllm_importance"),
        ("use_vllm: true\ntemperature: 0.7", "needs temperature 1"),
        ("use_vllm: true\ntrain_vision: true", "would ignore LoRA on the vision tower"),
        ("use_vllm: true\nuse_peft: false", "use_vllm needs use_peft"),
        ("vllm_server_base_url: http://me:secret@localhost", "put its key in VLLM_API_KEY"),
        ("max_refills: -1", "max_refills must be greater than or equal to 0"),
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


@pytest.mark.parametrize(
    "text",
    [
        *("learning_rate: -0.001", "learning_rate: .nan", "max_steps: 2.5", "max_steps: 0", "max_steps: true"),
        *("beta: -1", "mining_weight: .inf", "reward_weights: [.nan]", "seed: -1", "adam_beta2: 1.0", "epsilon: -0.2"),
        *("num_train_epochs: 0", "save_steps: -5", "num_generations: 1", "optim: adam", "log_level: loud"),
        *("save_strategy: often", "max_grad_norm: -1", "fp16: maybe", "lora_r: 0", "backend: fast", "max_pixels: 0"),
        *("lr_scheduler_kwargs: '{a'", "lr_scheduler_kwargs: {nonsense: 1}", "lr_scheduler_type: warmup_stable_decay"),
        *("report_to: wand", "optim: stable_adamw", "save_strategy: best"),
        # Each of these would be ignored.
        *("lora_r: 8\nuse_peft: false", "judge_model: a", "judge_model: a\njudge_url: none", "eval_limit: 5"),
        *("eval_budget: 2", "eval_columns: [a=b]", "vllm_server_timeout: 5", "sapo_temperature_pos: 2"),
        *("delta: 2\nloss_type: cispo", "sync_ref_model: true\nbeta: 0.1", "trace_groups: 2\ntrace_steps: 0"),
        *("warmup_steps: 5\nlr_scheduler_type: constant", "adam_beta1: 0.8\noptim: sgd", "bf16_full_eval: true"),
    ],
)
def test_a_bad_option_is_named_from_a_file_and_from_python(text):
    name = text.partition(":")[0]
    with pytest.raises(InputError, match=f"^config.yaml, line 1: .*{name}"):
        parse(text)
    with pytest.raises(InputError, match=name):
        RTWIConfig(**yaml.safe_load(text))


def test_the_other_configs_refuse_what_they_would_ignore():
    with pytest.raises(InputError, match="confidence_samples needs confidence: generator"):
        RTAPConfig(confidence="reliability", confidence_samples=4)
    with pytest.raises(InputError, match="eval_steps needs eval_data"):
        ColdStartConfig(eval_steps=5)


@pytest.mark.parametrize(
    ("text", "arguments", "name", "value"),
    [
        ("save_strategy: no", [], "save_strategy", "no"),
        ("scale_rewards: false", [], "scale_rewards", "none"),
        ("fsdp: false\ninclude_num_input_tokens_seen: no", [], "fsdp_plugin_args", None),
        ("resume_from_checkpoint: false", [], "resume_from_checkpoint", False),
        ("lora_r: null", [], "lora_r", None),
        (
            "seed: 1",
            ["--lr-scheduler-type=cosine", "--lr_scheduler_kwargs", '{"num_cycles": 2}'],
            "lr_scheduler_kwargs",
            {"num_cycles": 2},
        ),
        ("seed: 1", ["--no-use-peft"], "learning_rate", 1e-6),
        ("seed: 1", ["--report_to", "none"], "report_to", []),
        ("seed: 1", ["--reward_weights", "1", "-0.5"], "reward_weights", [1, -0.5]),
    ],
)
def test_the_spellings_of_transformers_and_trl(text, arguments, name, value):
    assert getattr(parse(text, *arguments), name) == value


def test_trl_s_defaults_change_only_where_the_manual_says():
    ours = {item.name: item.default for item in fields(RTWIConfig)}
    assert {item.name for item in fields(GRPOConfig) if ours[item.name] != item.default} == {
        *("output_dir", "learning_rate", "disable_dropout", "max_completion_length", "scale_rewards", "vllm_mode"),
        *("vllm_server_base_url", "vllm_importance_sampling_mode"),
        *("vllm_gpu_memory_utilization", "vllm_enable_sleep_mode", "beta", "save_steps"),
    }
    assert RTWIConfig(Path("a")).output_dir == "a"


def test_a_recipe_can_add_options_of_its_own():
    @dataclass
    class Mine(RTWIConfig):
        bonus: "float" = 0.0

    assert parse_config(Mine, ["--bonus", "1e-2"]).bonus == 0.01


@pytest.mark.parametrize("kind", [ColdStartConfig, RTWIConfig, RTAPConfig])
def test_the_help_fits_a_screen_and_leads_to_the_rest(kind, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    shown = []
    for flag in ("--help", "--help-all"):
        with pytest.raises(SystemExit):
            parse_config(kind, [flag])
        shown.append(capsys.readouterr().out)
    assert len(shown[0].splitlines()) <= 30 and "--help-all" in shown[0] and "--adam_beta1" not in shown[0]
    assert shown[1].index("--lora_alpha") < shown[1].index("--max_turns") < shown[1].index("--adam_beta1")
    assert "--torch_compile" not in shown[1]


@pytest.mark.slow
def test_a_recipe_ends_on_bad_input_without_a_traceback():
    command = [sys.executable, ROOT / "recipes/grpo.py", "--data", "missing.jsonl"]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert ended.returncode == 2 and "grpo.py: error: missing.jsonl" in ended.stderr and "Traceback" not in ended.stderr


def test_a_script_s_own_command_line_is_refused_with_a_message(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["mine.py", "--beta", "-1"])
    with pytest.raises(SystemExit):
        parse_config(RTWIConfig)
    assert capsys.readouterr().err == "mine.py: error: --beta: beta must be greater than or equal to 0, not '-1'\n"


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


def test_the_pickled_config_holds_the_names_of_the_users_functions(tmp_path):
    args = RTWIConfig(output_dir=str(tmp_path), reward_terms=[lambda group: [0], "mine:term"])
    assert pickle.loads(pickle.dumps(args)).reward_terms == ["<lambda>", "mine:term"]
