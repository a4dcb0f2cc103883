"""Files as each format version wrote them. Never edit those under stored/: add a folder for a new version."""

import io
import json
from pathlib import Path

import pytest

from rtwi_train import InputError
from rtwi_train.core.settings import load_settings
from rtwi_train.core.trace import read_traces, write_traces
from rtwi_train.evaluation.folder import claim

VERSIONS = sorted((Path(__file__).parents[1] / "stored").iterdir())


@pytest.mark.parametrize("folder", VERSIONS, ids=lambda folder: folder.name)
def test_nothing_is_lost_on_reading(folder):
    write_traces(rewritten := io.StringIO(), read_traces(folder / "traces.jsonl"))
    lines = zip((folder / "traces.jsonl").read_text().splitlines(), rewritten.getvalue().splitlines(), strict=True)
    for old, new in lines:
        assert all(json.loads(new)[name] == value for name, value in json.loads(old).items() if name != "version")

    stored = json.loads((folder / "rtwi_settings.json").read_text())
    del stored["version"]
    settings = load_settings(str(folder), tool_names=stored.pop("tools"))
    assert {name: getattr(settings, name) for name in stored} == stored


def test_an_evaluation_from_before_cycles_goes_on(tmp_path):
    (tmp_path / "run.json").write_text(json.dumps({"version": 1, "shared": {}, "models": {"base": {"max_turns": 2}}}))
    (tmp_path / "traces.jsonl").write_text("\n")
    with (
        pytest.raises(InputError, match="max_cycles was 1 and is now 4"),
        claim(tmp_path, {}, {"base": {"max_cycles": 4}}),
    ):
        pass
    with claim(tmp_path, {"vllm_context": None}, {"base": {"max_turns": 2, "max_cycles": 1, "min_cycles": 1}}):
        assert json.loads((tmp_path / "run.json").read_text())["models"]["base"]["max_cycles"] == 1
