import os
from pathlib import Path

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import pytest
import yaml
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """A saved tiny model of each kind, by name."""
    import tiny

    return tiny.save_models(tiny.BUILDERS, tmp_path_factory.mktemp("models"))


@pytest.fixture(params=["qwen", "smol"])
def folder(request, folders):
    return folders[request.param]


@pytest.fixture(params=["qwen", "qwen25", "smol"])
def any_folder(request, folders):
    """Also the family whose boxes are in pixels."""
    return folders[request.param]


@pytest.fixture(params=["cpu", "gpu"])
def branches(request, monkeypatch):
    """Also the branches that a GPU takes, here in float32, where a test can be tight."""
    if request.param == "gpu":
        monkeypatch.setattr("rtwi_train.backends.shared_prefix.cpu.is_tuned", lambda device: False)


@pytest.fixture
def judge_server(monkeypatch):
    from judge_server import JudgeServer

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with JudgeServer() as server:
        yield server
        server.shutdown()


@pytest.fixture(scope="session")
def learner(tmp_path_factory):
    """A folder with questions, and a tiny model that zooms and then guesses, so that its traces differ."""
    import tiny

    return tiny.teach_to_guess(tmp_path_factory.mktemp("learner"))


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A user's folder: questions, a reward term, and a config for each stage."""
    import tiny

    monkeypatch.chdir(tmp_path)
    tiny.write_questions(Path("questions.jsonl"), tiny.questions(4))
    Path("my_terms.py").write_text("def odd(group):\n    return [trace.idx % 2 for trace in group]\n")
    shared = {"data": "questions.jsonl", "max_steps": 2, "learning_rate": 0.01, "use_cpu": True, "logging_steps": 1}
    stages = {
        "sft": {**tiny.SETTINGS, "max_turn_tokens": 6, "per_device_train_batch_size": 2},
        "grpo": {"adapter": "sft", "reward_terms": ["my_terms:odd"], "reward_weights": [0.5], "beta": 0.1},
    }
    for name, options in stages.items():
        Path(f"{name}.yaml").write_text(yaml.safe_dump({**shared, **options, "output_dir": name}))
