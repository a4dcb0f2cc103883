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
