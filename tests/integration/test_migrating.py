"""The examples of docs/migrating.md, as they are printed."""

import re
import shlex
import shutil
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
    monkeypatch.syspath_prepend(tmp_path)
    for name, rows in re.findall(r"`(\w+\.(?:jsonl|py))`[^`]*```\w+\n(.*?)```", PAGE, re.DOTALL):
        Path(name).write_text(rows)
    for command in re.findall(r"^rtwi (.*)$", PAGE.replace("\\\n", ""), re.MULTILINE):
        with pytest.raises(SystemExit, match=r"^0?$") if "--dry-run" in command else nullcontext():
            main(shlex.split(command.replace("Qwen/Qwen3-VL-2B-Instruct", folders["qwen"]), comments=True))
    printed = capsys.readouterr()
    layouts = ["trl", "verl", "ms-swift or LLaMA-Factory", "LLaVA or ShareGPT"]
    assert re.findall("Layout: (.*),", printed.out) == layouts
    assert "You read receipts." in printed.out and "All checks passed" in printed.out
    assert "1 from written turns, 1 from the answer alone" in printed.err
    assert Path("runs/sft/adapter_config.json").exists()
    assert "rewards/verl_score/mean" in Path("runs/anls/trainer_state.json").read_text()
    assert "mean credit from the grader anls" in printed.out


@pytest.mark.slow
def test_several_sources_in_one_run_and_a_changed_trajectory(folders, tmp_path, capsys):
    layouts = shutil.copytree(Path(__file__).parents[1] / "data/layouts", tmp_path / "layouts")
    command = ["sft", "--model_name_or_path", folders["qwen"], "--output_dir", str(tmp_path / "run"), "--data"]
    command += [str(layouts / "llava.json"), str(path := layouts / "trajectory.jsonl")]
    main(command)
    assert "1 from the answer alone, 1 from written turns" in capsys.readouterr().err
    path.write_text(path.read_text().replace("650", "600"))
    with pytest.raises(SystemExit):
        main([*command, "--resume_from_checkpoint", "latest"])
    assert "data was '2 rows with the digest" in capsys.readouterr().err
