"""The examples of docs/migrating.md, as they are printed."""

import re
import shlex
from contextlib import nullcontext
from pathlib import Path

import pytest

import tiny
from rtwi_train.cli import main

PAGE = (Path(__file__).parents[2] / "docs/migrating.md").read_text(encoding="utf-8")


@pytest.mark.slow
def test_the_examples_run(folders, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in ("a.png", "b.png"):
        tiny.noise(96, 64).save(name)
    for name, rows in re.findall(r"`(\w+\.jsonl)`[^`]*```json\n(.*?)```", PAGE, re.DOTALL):
        Path(name).write_text(rows)
    for command in re.findall(r"^rtwi (.*)$", PAGE, re.MULTILINE):
        with pytest.raises(SystemExit, match=r"^0?$") if "--dry-run" in command else nullcontext():
            main(shlex.split(command.replace("Qwen/Qwen3-VL-2B-Instruct", folders["qwen"])))
    printed = capsys.readouterr()
    layouts = ["trl", "verl", "ms-swift or LLaMA-Factory", "LLaVA or ShareGPT"]
    assert re.findall("Layout: (.*),", printed.out) == layouts
    assert "You read receipts." in printed.out and "All checks passed" in printed.out
    assert "1 from written turns, 1 from the answer alone" in printed.err
    assert Path("runs/sft/adapter_config.json").exists()
