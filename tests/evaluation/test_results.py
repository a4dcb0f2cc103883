"""What an evaluation's summary, its terminal output and its report have in common."""

import json

import numpy as np
import pytest

from rtwi_train.core.trace_files import read_traces, save_traces
from rtwi_train.evaluation.results import Results
from rtwi_train.metrics import table
from rtwi_train.metrics.measures import Group
from rtwi_train.rtwi.voting import VoteOptions, vote
from traces import make_trace


@pytest.mark.parametrize(("warmup", "budget"), [(2, None), (3, 10), (8, 8), (20, None)])
def test_each_point_of_the_curves_is_the_vote_at_that_budget(tmp_path, warmup, budget):
    rng = np.random.default_rng(warmup)
    groups = [
        [make_trace(*rng.random((2, 12)).tolist(), answer="AAAB"[rng.integers(4)], idx=n, qid=qid) for n in range(size)]
        for qid, size in enumerate([12, 12, 14, 12, 5])  # the last is too small for the curves
    ]
    groups = groups[:4] if budget else groups  # a budget that is named must be met
    save_traces(tmp_path / "traces.jsonl", [trace for group in groups for trace in group])
    (model,) = Results(tmp_path / "traces.jsonl", VoteOptions(warmup=warmup, budget=budget)).models.values()
    assert len(model.curves()) == 5 * len(model.budgets) and model.budgets[-1] == (budget or 12)
    for (mode, method, size), point in model.curves().items():
        votes = [vote(method, Group(group).ballots, VoteOptions(mode, size, warmup)) for group in groups[:4]]
        assert point == pytest.approx(np.mean([[result.answer == "A", result.tokens] for result in votes], axis=0))


def summaries_of(folder, models):
    """`models` maps a name to how many of four questions it gets right, and its control."""
    traces = [
        make_trace([0.1], answer="A" if qid < right else "B", qid=qid, model=name, control=control)
        for name, (right, control) in models.items()
        for qid in range(4)
    ]
    save_traces(folder / "traces.jsonl", traces)
    return Results(folder / "traces.jsonl", VoteOptions()).summaries


def test_a_control_is_compared_with_its_own_model(tmp_path):
    models = {"base": (1, None), "a": (4, None), "b": (3, None), "blind": (2, "crop-withheld")}
    adapters = {"base": None, "a": "/a", "b": "/b", "blind": "/a"}
    described = {name: {"adapter": adapters[name], "control": control} for name, (_, control) in models.items()}
    (tmp_path / "run.json").write_text(json.dumps({"version": 1, "shared": {}, "models": described}))
    header, *rows = table.model_rows(summaries_of(tmp_path, models))
    changes = [(row[header.index("pass@1 change")].split()[0], row[header.index("from")]) for row in rows]
    assert changes == [("-", "-"), ("+75.0", "base"), ("+50.0", "base"), ("-50.0", "a")]


def test_the_terminal_leads_with_one_curve_and_the_best_checkpoint(tmp_path):
    models = {"base": (0, None)}
    for step, right in ((100, 4), (20, 0), (50, 3), (150, 1)):
        models |= {f"runs/a/checkpoint-{step}": (right, None), f"runs/a/checkpoint-{step} (no-tool)": (1, "no-tool")}
    lines = table.format_evaluation(summaries_of(tmp_path, models)).splitlines()
    assert lines[0] == "runs/a: pass@1 from step 20 to 150  ▁▆█▃  lowest 0.0, best 100.0 at step 100"
    names = [line.split("  ")[0] for line in lines if line.startswith(("base", "runs/a/"))]
    assert names == ["base", "runs/a/checkpoint-100", "runs/a/checkpoint-100 (no-tool)", "runs/a/checkpoint-100"]
    assert "-75.0" in next(line for line in lines if "(no-tool)" in line)


def test_without_checkpoints_the_terminal_lists_every_model_and_method(tmp_path):
    text = table.format_evaluation(summaries_of(tmp_path, {"base": (0, None), "a/checkpoint-5": (1, None)}))
    assert [text.count(name) for name in ("\nbase ", "\na/checkpoint-5 ", " asc ", "best")] == [2, 2, 2, 0]


def test_half_an_emoji_in_a_trace_file_is_read(tmp_path):
    save_traces(tmp_path / "traces.jsonl", [make_trace([0.1], question="Cut \ud83d")])
    assert [trace.question for trace in read_traces(tmp_path / "traces.jsonl")] == ["Cut \ud83d"]
