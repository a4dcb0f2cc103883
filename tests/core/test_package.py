"""The package as a whole: which way its imports point, and what importing it does."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import pytest

import rtwi_train

# A folder may import only from earlier ones.
ORDER = "core grading data rtwi metrics models backends rollout evaluation training inference rtap demo cli".split()  # noqa: SIM905


@pytest.mark.parametrize("folder", ORDER)
def test_imports_between_folders_point_one_way(folder):
    root = Path(rtwi_train.__file__).parent
    assert {path.parent.name for path in root.glob("*/__init__.py")} == set(ORDER)
    nodes = [node for path in (root / folder).rglob("*.py") for node in ast.walk(ast.parse(path.read_text()))]
    modules = [node.module.split(".") for node in nodes if isinstance(node, ast.ImportFrom)]
    allowed = set(ORDER[: ORDER.index(folder) + 1]) - ({"evaluation"} if folder == "training" else set())
    assert {parts[1] if parts[1:] else "the package" for parts in modules if parts[0] == "rtwi_train"} <= allowed


@pytest.mark.slow
@pytest.mark.parametrize(("given", "spins"), [({}, "2000"), ({"OMP_WAIT_POLICY": "PASSIVE"}, "0")])
def test_torchs_threads_spin_only_briefly_unless_the_user_chose(given, spins):
    environment = {name: value for name, value in os.environ.items() if name != "GOMP_SPINCOUNT"}
    command = [sys.executable, "-c", "import rtwi_train, torch"]
    shown = subprocess.run(command, env=environment | given | {"OMP_DISPLAY_ENV": "VERBOSE"}, capture_output=True)
    assert f"GOMP_SPINCOUNT = '{spins}'" in shown.stderr.decode()
