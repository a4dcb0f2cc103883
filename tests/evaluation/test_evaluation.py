"""`rtwi eval`, `rtwi ask` and live online voting, on a tiny trained model."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from huggingface_hub import constants as hub
from PIL import Image

import tiny
from rtwi_train import InputError, Reasoner
from rtwi_train.backends import local
from rtwi_train.backends.base import Request
from rtwi_train.cli import main
from rtwi_train.core.sampling import SamplerOptions
from rtwi_train.core.trace_files import read_groups, read_traces, write_traces
from rtwi_train.data import load_questions
from rtwi_train.data.fingerprints import questions_digest
from rtwi_train.data.images import question_image
from rtwi_train.evaluation.export import export_mixed
from rtwi_train.evaluation.model import EvaluatedModel
from rtwi_train.evaluation.run import Candidate, evaluate
from rtwi_train.grading.judge import Judge
from rtwi_train.metrics.tally import Tally
from rtwi_train.models.loading import load_model
from rtwi_train.rollout.episode import Episode
from rtwi_train.rollout.plans import LivePlan
from rtwi_train.rtwi.voting import Ballot, VoteOptions, vote
from traces import changed

pytestmark = pytest.mark.slow

TRACES = Path("out/traces.jsonl")


@pytest.fixture
def command(learner, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return ["eval", "--model", str(learner / "model"), "--data", str(learner / "questions.jsonl"), "--out", "out"]


def summary():
    return json.loads(Path("out/summary.json").read_text())


def edit_json(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("[!.]*") if path.is_file()}


def refusal(arguments, capsys):
    with pytest.raises(SystemExit):
        main(arguments)
    return capsys.readouterr().err


@pytest.mark.parametrize(("wave", "batch_size"), [(1, 3), (3, 64), (8, 5)])
def test_a_live_run_decides_as_a_replay_of_whole_traces_does(learner, monkeypatch, wave, batch_size):
    """Whole traces are sampled first. The live run is then made to draw the same tokens, for as long as it goes on."""
    model = EvaluatedModel(str(learner / "model"), [], SamplerOptions(batch_size, wave))
    questions, environment = load_questions(learner / "questions.jsonl"), model.environment(None)
    online = VoteOptions("online", budget=16, warmup=4, consensus=0.7)
    model.use(None)
    torch.manual_seed(0)
    whole = {group[0].qid: group for group in model.sample(questions, environment, replace(online, mode="offline"))}
    add, added = Request.add, []

    def recorded(request, token, measures, tempered):
        trace, at = request.transcript.trace, len(request.transcript.sampled) + len(request.sample.ids)
        added.append(token)
        add(request, token, [whole[trace.qid][trace.idx].entropy[at], *measures[1:]], tempered)

    def scripted(episode, watch):
        script = whole[episode.trace.qid][episode.trace.idx].token_ids[len(episode.sampled) :]
        return replace(request(episode, watch), script=script)

    request = Episode.request
    monkeypatch.setattr(Episode, "request", scripted)
    monkeypatch.setattr(Request, "add", recorded)
    live = list(model.sample(questions, environment, online))

    for group in live:
        ours, replayed = (vote("rtwi", list(map(Ballot, traces)), online) for traces in (group, whole[group[0].qid]))
        assert (ours.answer, ours.tokens, ours.dropped) == (replayed.answer, replayed.tokens, replayed.dropped)
        assert ours.tokens == sum(len(trace.entropy) for trace in group)  # nothing was sampled after an abort
    traces = [trace for group in live for trace in group]
    assert any(trace.stop_reason == "aborted" and trace.token_ids[-1] not in model.family.stop_ids for trace in traces)
    assert len(live) == 4 and len(traces) < 4 * 16
    assert len(added) == sum(len(trace.entropy) + trace.discarded_tokens for trace in traces)


def test_traces_after_the_consensus_are_discarded_and_counted(folders):
    _, environment = tiny.load(folders["qwen"])
    [wave] = tiny.begin(environment, tiny.questions(1), 6)
    for episode, answer in zip(wave, "ABAAAB", strict=True):
        tiny.say(episode, environment.family, f"\\boxed{{{answer}}}")
    plan = LivePlan(VoteOptions("online", 32, warmup=2, consensus=0.75), 32)
    assert (plan.wanted(), plan.watch()) == (2, None)
    plan.commit(wave[:2])
    plan.commit(wave[2:])
    assert (plan.wanted(), plan.episodes) == (0, wave[:4])
    assert wave[3].trace.discarded_tokens == len(wave[4].sampled) + len(wave[5].sampled)


def test_a_live_runs_file_replays_to_its_own_summary(command, capsys):
    main([*command, "--mode", "online", "--warmup", "4", "--budget", "12", "--consensus", "0.7"])
    capsys.readouterr()
    main(["vote", str(TRACES), "--json"])
    assert json.loads(capsys.readouterr().out) == summary()
    assert summary()["base"]["token_saving_is_estimated"] and "majority" not in summary()["base"]
    assert "live online run" in refusal(["vote", str(TRACES), "--mode", "offline"], capsys)


def test_a_run_cut_at_any_byte_continues_with_nothing_lost_or_doubled(command):
    command += ["--budget", "3", "--batch-size", "3"]
    main(command)
    whole = TRACES.read_bytes()
    ends = [at + 1 for at, byte in enumerate(whole) if byte == ord("\n")]
    for cut, kept in ((5, 0), (ends[2] - 1, 0), (ends[2], ends[2]), (ends[7] + 9, ends[5]), (ends[-1], ends[-1])):
        TRACES.write_bytes(whole[:cut])
        main(command)
        assert TRACES.read_bytes().startswith(whole[:kept])
        assert [(trace.qid, trace.idx) for trace in read_traces(TRACES)] == [
            (f"q{q}", n) for q in range(4) for n in range(3)
        ]


def test_a_killed_run_continues(command):
    command[command.index("--data") + 1] = "signs:count=150,size=640"
    command += ["--budget", "2", "--batch-size", "4"]
    with subprocess.Popen([sys.executable, "-m", "rtwi_train", *command]) as process:
        while process.poll() is None and not (TRACES.exists() and TRACES.stat().st_size > 20_000):
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    first_line = TRACES.read_text().partition("\n")[0]
    main(command)
    assert TRACES.read_text().startswith(first_line)
    assert Counter(len(group) for group in read_groups(TRACES)) == {2: 150}


def test_other_settings_are_not_mixed_in_but_controls_can_be_added(command, capsys):
    command += ["--budget", "2"]
    main(command)
    before = TRACES.read_bytes()
    for extra, cause in (
        ("--budget 3", "budget was 2"),
        ("--max-turns 2", "max_turns was 4"),
        ("--limit 2", "2 finished questions are missing"),
    ):
        assert cause in refusal([*command, *extra.split()], capsys)
    with FileLock("out/.lock"):
        assert "another evaluation" in refusal(command, capsys)
    main([*command, "--controls", "no-tool", "crop-withheld"])
    assert TRACES.read_bytes().startswith(before)
    zooms = {name: row["tool_rate"] > 0 for name, row in summary().items()}
    assert zooms == {"base": True, "base (no-tool)": False, "base (crop-withheld)": True}


def test_changed_weights_or_images_are_not_mixed_in(command, learner, capsys):
    shutil.copytree(learner, "copy")
    command += ["--model", "copy/model", "--data", "copy/questions.jsonl", "--budget", "1"]
    main(command)
    tiny.noise(128, 128, 9).save("copy/q3.png")
    assert "image has changed (the first has id 'q3')" in refusal(command, capsys)
    shutil.copy(learner / "q3.png", "copy")
    edit_json("copy/model/config.json", eos_token_id=1)
    assert "configuration was" in refusal(command, capsys)
    tiny.qwen()[0].save_pretrained("copy/model")
    assert "weights was" in refusal(command, capsys)


def test_unusable_adapters_are_named(command, folders, capsys):
    tiny.scripted_trainer(folders["smol"], "other").save_model()
    assert "does not fit this model" in refusal([*command, "--adapter", "other", "--no-base"], capsys)
    os.truncate("other/adapter_model.safetensors", 999)
    assert "is damaged" in refusal([*command, "--adapter", "other"], capsys)


def test_every_checkpoint_is_evaluated_on_one_copy_of_the_base(command, learner, monkeypatch):
    trainer = tiny.scripted_trainer(str(learner / "model"), "run", max_steps=10, save_strategy="steps", save_steps=5)
    trainer.train()
    loads = []
    monkeypatch.setattr(
        "rtwi_train.evaluation.model.load_model", lambda *a, **k: loads.append(a) or load_model(*a, **k)
    )
    main([*command, "--checkpoints", "run", "--budget", "1", "--max-turn-tokens", "4"])
    assert (list(summary()), len(loads)) == (["base", "run/checkpoint-5", "run/checkpoint-10"], 1)


@pytest.mark.parametrize(("name", "expected"), [("qwen", (1.0, 0, 1.0)), ("thinking", (0.6, 20, 0.95))])
def test_sampling_follows_the_paper_for_each_model_type(folders, monkeypatch, name, expected):
    used, draw = set(), local.draw
    monkeypatch.setattr(local, "draw", lambda logits, options, *rest: used.add(options) or draw(logits, options, *rest))
    Reasoner(folders[name], budget=1, max_turn_tokens=2).ask(tiny.noise(64, 64), "What?")
    assert [tuple(vars(each).values()) for each in used] == [expected]


def test_mixed_questions_are_exported_as_a_training_file(command):
    command[command.index("--data") + 1] = source = "signs:count=30,size=640"
    main([*command, "--budget", "2"])
    traces = [
        changed(
            trace,
            pred_answer="AB"[trace.idx * (int(trace.qid.split("-")[-1]) % 3 == 1)],
            ground_truth="A",
            stop_reason="answer",
        )
        for trace in read_traces(TRACES)
    ]
    with TRACES.open("w") as file:
        write_traces(file, traces)
    main([*command, "--budget", "2", "--export-mixed", "elsewhere/mixed.jsonl"])
    exported, originals = load_questions("elsewhere/mixed.jsonl"), load_questions(source)[1::3]
    assert [replace(each, image=None, options=()) for each in exported] == [
        replace(each, image=None) for each in originals
    ]
    assert question_image(exported[0]).tobytes() == originals[0].image().tobytes()


def test_owed_verdicts_give_bounds_and_fail_until_they_are_given(command, learner, judge_server, capsys):
    rows = [
        replace(each, answer="just a cat", image=question_image(each))
        for each in load_questions(learner / "questions.jsonl")
    ]
    tiny.write_questions(Path("free.jsonl"), rows)
    command += ["--data", "free.jsonl", "--budget", "4", "--judge-url", judge_server.url, "--judge-model", "any"]
    judge_server.interfere = lambda candidate: candidate == "A" and 500
    assert "the judge failed on" in refusal([*command, "--export-mixed", "mixed.jsonl"], capsys)
    first = list(read_traces(TRACES))
    owed = sum(trace.answer == "A" for trace in first)
    right = sum(trace.verdict == "right" for trace in first)
    low, high = right / 16, (right + owed) / 16
    assert summary()["base"]["ungraded"] == owed > 0 and not Path("mixed.jsonl").exists()
    assert summary()["base"]["bounds"]["pass@1"] == [low, high] and "pass@1" not in summary()["base"]
    for output in ([], ["--json"], ["--jsonl"], ["--by-category"]):
        assert "the judge failed on" in refusal(["vote", str(TRACES), *output], capsys)
    Path("out/report.html").unlink()
    assert f"pass@1 is {low:.1%} to {high:.1%}" in refusal(["report", "out"], capsys)
    assert f"<td>{100 * low:.1f} to {100 * high:.1f}</td>" in Path("out/report.html").read_text()
    judge_server.interfere = lambda candidate: None
    main(command)
    assert (summary()["base"]["ungraded"], summary()["base"]["pass@1"]) == (0, high)
    assert list(read_traces(TRACES)) == [changed(t, verdict="right") if t.answer == "A" else t for t in first]


def test_asking(learner, tmp_path, capsys):
    image, reasoner = learner / "q0.png", Reasoner(learner / "model", consensus=0.5)
    torch.manual_seed(0)
    result = reasoner.ask(image, "What is it?")
    assert result.answer == "A" and 0.5 <= result.share <= 1
    assert result.crops[0].tobytes() == Image.open(image).crop(result.boxes[0]).tobytes()
    assert result.tokens == sum(len(trace.entropy) for trace in result.traces) < result.tokens_saved

    arguments = ["--model", str(learner / "model"), "--crops", str(tmp_path), "--options", "cat", "dog", "--json"]
    main(["ask", str(image), "What is it?", *arguments])
    printed = json.loads(capsys.readouterr().out)
    assert (printed["answer"], printed["option"]) == ("A", "cat")
    assert printed["crops"] and printed["crops"] == sorted(map(str, tmp_path.iterdir()))
    with pytest.raises(InputError, match="unknown option budgets"):
        Reasoner(learner / "model", budgets=3)


def test_the_files_of_killed_ranks_are_taken_in_once(command):
    main([*command, "--budget", "2"])
    lines = TRACES.read_text().splitlines(keepends=True)
    TRACES.write_text("".join(lines[:4]) + lines[4][:50])
    Path("out/traces.rank-1.part").write_text("".join(lines[2:6]) + lines[6])  # the first was taken in already
    main([*command, "--budget", "2"])
    assert TRACES.read_text().startswith("".join(lines[:6])) and not list(Path("out").glob("*.part"))
    assert sorted(group[0].qid for group in read_groups(TRACES)) == ["q0", "q1", "q2", "q3"]


FOREIGN = {
    "data.json": '[{"question": "What?", "answer": "A"}]',
    "summary.json": '{"mine": {"accuracy": 1}}',
    "report.html": "<!doctype html><title>Mine</title>",
    "run.json": '{"version": 1}',
    "traces.jsonl": '{"qid": "q0", "note": "one line, with no end"}',
    "traces.rank-1.part": "notes",
}


@pytest.mark.parametrize("holds_a_run", [False, True])
def test_files_of_the_user_are_refused_before_any_work(command, capsys, monkeypatch, holds_a_run):
    command += ["--budget", "1"]
    main(command) if holds_a_run else Path("out").mkdir()
    monkeypatch.setattr(EvaluatedModel, "use", None)
    for name, text in FOREIGN.items():
        shutil.copytree("out", folder := Path(f"with-{name}"))
        (folder / name).write_text(text)
        before = contents(folder)
        assert str(folder / name) in refusal([*command, "--out", str(folder), "--controls", "no-tool"], capsys)
        assert contents(folder) == before and (folder / name).read_text() == text


def test_the_report_and_the_export_leave_files_of_the_user_alone(command, capsys):
    main([*command, "--budget", "1"])
    for name in ("data.json", "run.json", "report.html"):
        Path("out", name).write_text(FOREIGN[name])
    Path("mixed-images").write_text("notes")
    before = contents(".")
    assert "report.html already exists" in refusal(["report", "out"], capsys)
    for path in (TRACES, Path("mixed.jsonl")):
        with pytest.raises(InputError, match=r"needs a new|already exists"):
            export_mixed(TRACES, "base", [], path)
    assert contents(".") == before
    Path("out/report.html").unlink()
    main(["report", "out"])
    assert all(Path("out", name).read_text() == FOREIGN[name] for name in ("data.json", "run.json"))


def test_a_truncated_image_costs_only_its_own_question(command, learner, capsys):
    shutil.copytree(learner, "copy")
    command += ["--data", "copy/questions.jsonl", "--budget", "2"]
    os.truncate("copy/q1.png", 500)
    assert "question 'q1': cannot read the image" in refusal(command, capsys)
    assert sorted(group[0].qid for group in read_groups(TRACES)) == ["q0", "q2", "q3"]
    finished = TRACES.read_bytes()
    shutil.copy(learner / "q1.png", "copy")
    main(command)
    assert TRACES.read_bytes().startswith(finished) and summary()["base"]["questions"] == 4


def test_an_adapter_is_one_model_under_any_spelling_and_may_not_be_edited(command, learner, capsys):
    tiny.scripted_trainer(str(learner / "model"), "adapter").save_model()
    Path("link").symlink_to("adapter")
    command += ["--no-base", "--budget", "1", "--max-turn-tokens", "4", "--adapter"]
    main([*command, "adapter", "./adapter"])
    before = TRACES.read_bytes()
    main([*command, "adapter/", "link", str(Path("adapter").absolute())])
    assert list(summary()) == ["adapter"] and TRACES.read_bytes() == before
    edit_json("adapter/adapter_config.json", lora_alpha=256)
    assert re.search(r"lora_alpha was \d+ and is now 256", refusal([*command, "adapter/"], capsys))


def test_a_new_revision_on_the_hub_is_refused(command, learner, capsys, monkeypatch, tmp_path):
    """Offline, with the repositories in a cache of our own."""

    def publish(name, source, commit):
        repository = tmp_path / "hub" / f"models--lab--{name}"
        shutil.copytree(source, repository / "snapshots" / commit)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs/main").write_text(commit)

    monkeypatch.setattr(hub, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(hub, "HF_HUB_OFFLINE", True)
    tiny.scripted_trainer(str(learner / "model"), "adapter").save_model()
    publish("model", learner / "model", "a" * 40)
    publish("adapter", "adapter", "b" * 40)
    command += ["--model", "lab/model", "--adapter", "lab/adapter", "--no-base", "--budget", "1"]
    main(command)
    publish("adapter", "adapter", "c" * 40)
    assert f"revision was '{'b' * 40}' and is now '{'c' * 40}'" in refusal(command, capsys)
    publish("model", learner / "model", "d" * 40)
    assert f"revision was '{'a' * 40}' and is now '{'d' * 40}'" in refusal(command, capsys)


def test_a_folder_of_an_earlier_release_goes_on(command, learner, capsys):
    """Its run.json had one digest for all questions, none of the configuration, and at first no cycles."""
    main(command := [*command, "--budget", "1"])
    manifest, lines = json.loads(Path("out/run.json").read_text()), TRACES.read_text().splitlines(keepends=True)
    assert "questions" not in manifest["shared"]  # it would read every image a second time
    manifest["shared"]["questions"] = questions_digest(load_questions(learner / "questions.jsonl"))
    del manifest["questions"], manifest["shared"]["configuration"], manifest["models"]["base"]["max_cycles"]
    Path("out/run.json").write_text(json.dumps(manifest))
    TRACES.write_text(lines[0])
    assert "questions was" in refusal([*command, "--limit", "3"], capsys)
    assert "max_cycles was 1 and is now 4" in refusal([*command, "--max-cycles", "4"], capsys)
    main(command)
    assert TRACES.read_text().startswith(lines[0]) and summary()["base"]["questions"] == 4


def test_a_passing_fault_of_the_judge_is_made_good_in_the_same_run(command, learner, judge_server):
    rows = [replace(row, answer="just a cat") for row in load_questions(learner / "questions.jsonl")]
    judge_server.interfere = lambda candidate: "blue" not in judge_server.asked and 503  # until it is checked
    arguments = Path("out"), VoteOptions(budget=2), SamplerOptions(), 0, Judge(judge_server.url, "any")
    summaries = evaluate(str(learner / "model"), [Candidate("base")], rows, *arguments)
    assert judge_server.asked[0] != "blue" and summaries["base"]["ungraded"] == 0 < summaries["base"]["judged"]


def test_the_summary_and_the_report_share_one_tally(command, learner, monkeypatch):
    added, add = Counter(), Tally.add
    monkeypatch.setattr(Tally, "add", lambda self, group: added.update([self.options.mode]) or add(self, group))
    arguments = load_questions(learner / "questions.jsonl"), Path("out"), VoteOptions(budget=1), SamplerOptions()
    evaluate(str(learner / "model"), [Candidate("base")], *arguments)
    assert added == {"offline": 4, "online": 4} and "any format" in Path("out/report.html").read_text()
