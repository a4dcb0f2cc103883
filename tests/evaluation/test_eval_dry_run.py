"""`rtwi eval --dry-run`, and how a stored evaluation keeps its conversation."""

import json
import re
import shutil
from pathlib import Path

import pytest

import tiny
from launching import ROOT
from rtwi_train.cli import main
from rtwi_train.rollout.episode import Episode

pytestmark = pytest.mark.slow

EVAL = ["eval", "--data", "questions.jsonl", "--out", "out"]


def test_it_prints_the_prompt_that_the_real_run_reads(project, folders, capsys, monkeypatch):
    command = [*EVAL, "--config", str(ROOT / "configs/eval/qwen3-vl-32b-thinking.yaml"), "--limit", "1", "--model"]
    shutil.copytree(folders["thinking"], "weightless", ignore=shutil.ignore_patterns("*.safetensors"))
    main([*command, "weightless", "--dry-run", "--use-vllm", "--controls", "no-tool"])
    with_tool, without = capsys.readouterr().out.split("For base (no-tool)")
    assert not Path("out").exists()
    assert "temperature 1.0" in with_tool and "crop_max_pixels 12,845,056, max_turns 10" in with_tool
    assert '"img_idx": 0}}\n</tool_call><|im_end|>⟧' in with_tool and "<|image_pad|> x 256 " in with_tool
    assert "<tools>" not in without and "no tools are available" in without

    prompts, request = [], Episode.request
    monkeypatch.setattr(Episode, "request", lambda self, watch: prompts.append(self.prompt) or request(self, watch))
    main([*command, folders["thinking"], "--budget", "1", "--max-turn-tokens", "1"])
    read = tiny.load_family(folders["thinking"]).tokens.decode(prompts[0].ids)
    assert re.sub(r"(<\|image_pad\|>)+", "<|image_pad|> x 64 ", read) + "⟦" in with_tool


def test_the_papers_config_leaves_an_adapter_its_own_conversation(project, folders, capsys):
    tiny.scripted_trainer(folders["qwen"], "adapter").save_model()
    command, shown = [*EVAL, "--model", folders["qwen"], "--adapter", "adapter", "--dry-run"], []
    for config in ([], ["--config", str(ROOT / "configs/eval/qwen3-vl-8b-instruct.yaml")]):
        main([*command, *config])
        printed = capsys.readouterr()
        assert ("default_settings has no effect" in printed.err) == bool(config)
        shown.append(printed.out)
    assert shown[0] == shown[1] and "For base, adapter\n" in shown[0] and "system\nLook.<|im_end|>" in shown[0]


def test_it_shows_a_text_model_and_its_cycles(project, folders, capsys):
    Path("questions.jsonl").write_text(json.dumps({"question": "Why?", "answer": "It was raining on the old town."}))
    main([*EVAL, "--model", folders["text"], "--columns", "image=none", "--min-cycles", "2", "--dry-run"])
    shown = capsys.readouterr().out
    assert shown.count("⟦\\boxed{...}") == 2 and "Check your answer" in shown


def test_an_evaluation_from_before_the_wording_settings_goes_on_only_as_it_began(project, folders, capsys):
    command = [*EVAL, "--model", folders["qwen25"], "--budget", "1", "--max-turn-tokens", "1"]
    main([*command, "--limit", "1"])
    manifest = json.loads(Path("out/run.json").read_text())
    for name in ("question_template", "options_template", "zoom_schema", "after_results"):
        del manifest["models"]["base"][name]
    Path("out/run.json").write_text(json.dumps(manifest))
    with pytest.raises(SystemExit):
        main([*command, "--after-results", ""])
    assert "after_results was None and is now ''" in capsys.readouterr().err
    main([*command, "--limit", "2"])
    assert len(Path("out/traces.jsonl").read_text().splitlines()) == 2


def test_warmup_and_consensus_shape_the_online_replay_of_an_offline_run(project, folders, capsys):
    command = [*EVAL, "--model", folders["qwen"], "--budget", "10", "--limit", "1"]
    for options, saving in (([], 0.2), (["--warmup", "3", "--consensus", "1"], 0.7)):
        with tiny.forced(tiny.load_family(folders["qwen"]), lambda idx: ["\\boxed{A}"]):
            main([*command, *options])
        online = json.loads(Path("out/summary.json").read_text())["base"]["online"]
        assert online["methods"]["rtwi"]["token_saving"] == pytest.approx(saving)
        assert ("base, replayed online" in capsys.readouterr().out) == bool(options)
