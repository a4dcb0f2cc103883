import json
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from launching import ROOT
from rtwi_train.cli import main
from rtwi_train.core.question import Question
from rtwi_train.inference.reasoner import Answer, Reasoner

TRACES = ROOT / "tests/rtwi-vectors/traces.jsonl"
EVAL = "eval --data questions.jsonl --out out"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("eval --out out", "--data is required"),
        (f"{EVAL} --budgets 3", "unknown argument --budgets; did you mean --budget?"),
        (f"{EVAL} --top_p 2", "--top-p: top_p must be less than or equal to 1, not '2'"),
        (f"{EVAL} --judge-model a", "--judge-model: judge_model needs a judge's address"),
        (f"{EVAL} --no-base", "no_base needs adapter"),
        (f"{EVAL} --export-mixed out/traces.jsonl", "needs a new .jsonl file"),
        (f"{EVAL} --wave 2", "wave needs mode online"),
        (f"{EVAL} --backend plain --vllm-url nowhere", "backend needs a model that runs here"),
        ("ask q0.png What? --mode offline --warmup 2", "--warmup needs --mode online"),
        ("ask q0.png What? --crops q1.png", "q1.png is a file"),
        ("vote t.jsonl --method rtwi --deepconf-keep 0.1", "--deepconf-keep needs --method deepconf"),
        ("vote t.jsonl --method asc --mode online --consensus 0.5", "--consensus needs --method rtwi or"),
        ("vote t.jsonl --method majority cisc --tau 0.5", "--tau needs --method rtwi or"),
        (f"vote {TRACES} --warmup 4", "--warmup needs --mode online"),
        (f"vote {TRACES} --mode offline --consensus 0.5 0.7", "--consensus needs --mode online"),
        ("vote t.jsonl --alpha 0.2 3", "alpha must be less than or equal to 1, not '3'"),
        ("vote t.jsonl --json --jsonl", "choose one of"),
        ("report out --columns image=a", "columns needs data"),
    ],
)
def test_a_bad_command_line_is_refused_before_any_work(project, capsys, line, cause):
    with pytest.raises(SystemExit) as end:
        main(line.split())
    assert end.value.code == 2 and cause in capsys.readouterr().err and not Path("out").exists()


def test_a_vote_reads_a_config_as_it_reads_flags(tmp_path, capsys):
    (tmp_path / "vote.yaml").write_text("method: rtwi\nbudget: 4\nalpha: [0.2, 0.6]\njsonl: true")
    main(["vote", str(TRACES), "--config", str(tmp_path / "vote.yaml")])
    from_file = capsys.readouterr().out
    main(["vote", "--jsonl", str(TRACES), "--method", "RTWI", "--budget", "4", "--alpha", "0.2", "0.6"])
    assert capsys.readouterr().out == from_file and len(from_file.splitlines()) == 48 * 2


def test_a_vote_fails_while_the_judge_owes_a_verdict(tmp_path, capsys):
    rows = [json.loads(line) for line in TRACES.read_text().splitlines()]
    rows[0]["verdict"] = "failed"
    (tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with pytest.raises(SystemExit) as end:
        main(["vote", str(tmp_path / "t.jsonl"), "--method", "majority"])
    assert end.value.code == 2 and "the judge failed on 1 traces" in capsys.readouterr().err


def test_crops_replace_no_file_even_one_that_appears_while_the_model_runs(project, folders, monkeypatch):
    def ask(*_):
        Path("crop-1.png").write_text("mine")
        question = Question("q", Image.new("RGB", (8, 8)), "What?", "")
        return Answer("A", None, 1.0, [[0, 0, 8, 8]], [0], 1, 0, 0, [], None, question)

    monkeypatch.setattr(Reasoner, "ask", ask)
    for _ in ("appears", "is there"):
        with pytest.raises(SystemExit):
            main(["ask", "q0.png", "What?", "--model", folders["qwen"], "--crops", "."])
        assert Path("crop-1.png").read_text() == "mine"


def test_the_data_command_loads_no_torch(project):
    program = "import sys; from rtwi_train.cli import main; main(); assert 'torch' not in sys.modules"
    shown = subprocess.check_output([sys.executable, "-c", program, "data", "questions.jsonl"], text=True)
    assert "4 questions" in shown
