import os

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """A saved tiny model of each kind, by name."""
    import tiny

    root = tmp_path_factory.mktemp("models")
    for name, build in tiny.BUILDERS.items():
        for part in build():
            part.save_pretrained(root / name)
    return {name: str(root / name) for name in tiny.BUILDERS}


@pytest.fixture(params=["qwen", "smol"])
def folder(request, folders):
    return folders[request.param]


@pytest.fixture
def judge_server(monkeypatch):
    from judge_server import JudgeServer

    monkeypatch.setattr("rtwi_train.answers.judge.RETRY_SECONDS", (0, 0))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with JudgeServer() as server:
        yield server
        server.shutdown()


@pytest.fixture(scope="session")
def learner(tmp_path_factory):
    """A folder with questions, and a tiny model that zooms and then guesses, so that its traces differ."""
    import tiny

    return tiny.teach_to_guess(tmp_path_factory.mktemp("learner"))
