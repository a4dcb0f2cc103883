"""Files as each format version wrote them. Never edit those under stored/: add a folder for a new version."""

import io
import json
from pathlib import Path

import pytest

from rtwi_train.core.settings import load_settings
from rtwi_train.core.trace_files import read_traces, write_traces

VERSIONS = sorted((Path(__file__).parents[1] / "stored").iterdir())


@pytest.mark.parametrize("folder", VERSIONS, ids=lambda folder: folder.name)
def test_nothing_is_lost_on_reading(folder):
    write_traces(rewritten := io.StringIO(), read_traces(folder / "traces.jsonl"))
    lines = zip((folder / "traces.jsonl").read_text().splitlines(), rewritten.getvalue().splitlines(), strict=True)
    for old, new in lines:
        old, new = json.loads(old), json.loads(new)
        new["turns"] = [{name: now[name] for name in was} for was, now in zip(old["turns"], new["turns"], strict=True)]
        assert all(new[name] == value for name, value in old.items() if name != "version")

    stored = json.loads((folder / "rtwi_settings.json").read_text())
    del stored["version"]
    settings = load_settings(str(folder), tool_names=stored.pop("tools"))
    assert {name: getattr(settings, name) for name in stored} == stored
