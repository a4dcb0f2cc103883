"""The report, in Chromium."""

import json
import re
import shutil
from dataclasses import asdict, replace

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

import tiny
from rtwi_train.cli import main
from rtwi_train.core.trace import Turn
from rtwi_train.core.trace_files import read_groups, save_traces
from rtwi_train.data import Origin
from rtwi_train.rtwi.rewards import Reward
from rtwi_train.rtwi.voting import VoteOptions
from traces import changed, make_trace

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on the PATH")]
HOSTILE = "</script><img src=x onerror=alert(1)>$title 🔍"


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=30_000)  # for a busy machine
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def report(browser):
    """Writes a folder's report and opens it, offline. No error or request may follow."""
    page, problems = browser.new_context(offline=True).new_page(), []
    page.set_default_timeout(120_000)
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: problems.append(message.text))
    page.on(
        "request", lambda request: request.url.startswith(("file:", "data:", "blob:")) or problems.append(request.url)
    )

    def write_and_open(folder, *arguments):
        main(["report", str(folder), *arguments])
        page.goto((folder / "report.html").as_uri())
        return page

    yield write_and_open
    page.context.close()
    assert problems == []


def save(folder, traces, images=None, question="?"):
    """An evaluation's folder, in which every question is about the same images."""
    images = images or {"a.png": tiny.noise(256, 256)}
    for name, image in images.items():
        image.save(folder / name)
    qids = dict.fromkeys(trace.qid for trace in traces)
    rows = [{"id": qid, "images": list(images), "question": question, "answer": "A"} for qid in qids]
    (folder / "questions.jsonl").write_text("\n".join(map(json.dumps, rows)))
    Origin.of(folder / "questions.jsonl").save(folder)
    save_traces(folder / "traces.jsonl", traces)
    return folder


def answering(models):
    """`models` maps a name to each question's answers, one letter a trace."""
    return [
        make_trace([0.2], [0.1], answer=answer, idx=idx, qid=qid, model=name, control=control)
        for name, questions in models.items()
        for control in [name.partition(" (")[2].rstrip(")") or None]
        for qid, answers in questions.items()
        for idx, answer in enumerate(answers)
    ]


def listed(page):
    return page.eval_on_selector_all("#list option", "options => options.map((option) => option.value)")


def cells(table):
    return table.evaluate("table => [...table.rows].map((row) => [...row.cells].map((cell) => cell.textContent))")


def chart(page, title):
    return page.locator("figure", has=page.get_by_text(title, exact=True)).first


def test_a_question_shows_its_image_crops_entropy_and_what_tools_returned(report, tmp_path):
    traces = [
        make_trace([0.0, 2.0 + n / 10], [0.1], answer=HOSTILE, idx=n, qid=HOSTILE, model=HOSTILE, question=HOSTILE)
        for n in range(3)
    ]
    for trace in traces:
        trace.asked = replace(trace.asked, category=HOSTILE, options=["red", HOSTILE])
        trace.turns[0] = Turn("🔍" + HOSTILE, [1, len(HOSTILE)], boxes=[[64, 0, 128, 64]], errors=[HOSTILE])
    traces[1].turns[0].results = [f"OCR: {HOSTILE}", None, None, f"Error: {HOSTILE}"]
    traces[1].turns[0].other_images = 1
    page = report(save(tmp_path, traces, question=HOSTILE))
    expect(page.locator("#detail h3")).to_have_text(f"{HOSTILE}\nA. red\nB. {HOSTILE}")
    expect(page.locator(".turn").first).to_have_text("🔍" + HOSTILE)
    unsure = page.locator(".turn").first.locator("span")
    expect(unsure).to_have_text(HOSTILE)
    expect(unsure).to_have_css("background-color", "rgba(255, 120, 0, 0.8)")
    for selector, width in ((".frame img", 256), (".crop", 64)):
        expect(page.locator(selector).first).to_have_js_property("naturalWidth", width)
    frame, box = (page.locator(selector).first.bounding_box() for selector in (".frame", ".box"))
    assert (box["x"] - frame["x"]) / frame["width"] == pytest.approx(0.25, abs=0.01)
    expect(page.locator(".result")).to_have_text(
        [f"{label} {HOSTILE}" for label in ("Error:", "Tool: OCR:", "Tool: Error:")]
    )
    expect(page.locator(".trace").nth(1)).to_contain_text("A tool returned 1 image")
    expect(page.locator(".trace summary").last).to_contain_text("unreliable mining")
    expect(page.locator(".outcome")).to_contain_text(f"RTWI vote: {HOSTILE}")
    assert page.locator("img[src=x]").count() == 0
    assert "The MIT License (MIT)\n\nCopyright (c) 2022 Leon Sorokin" in (tmp_path / "report.html").read_text()


def test_a_shared_box_has_the_colour_of_most_of_its_traces(report, tmp_path):
    traces = answering({"m": {"q": "A" * 15 + "BB"}})
    traces[-1].turns[0].boxes = [[0, 0, 9, 10]]  # all but the same box, which must not cover the other
    page = report(save(tmp_path, traces))
    expect(page.locator(".box")).to_have_class(["box wrong", "box right"])
    expect(page.locator(".box.right")).to_have_text("15✓ 1✗")


def test_the_vote_shows_its_weights_and_why_it_dropped_a_trace(report, tmp_path):
    """Two traces with a leap outweigh three without. A sixth misses the threshold by 0.00002."""
    rows = [("A", 1.0, 0.1)] * 2 + [("B", 1.0, 1.0)] * 3 + [("B", 1.00002, 0.1)]
    traces = [make_trace([first], [last], answer=answer, idx=n) for n, (answer, first, last) in enumerate(rows)]
    page = report(save(tmp_path, traces))
    share = 100 * (leaping := 2 * np.exp(0.9 / 1.1)) / (leaping + 3)
    assert cells(page.locator(".answers"))[1:] == [
        ["✓ A", "2", "2", f"{share:.1f}%"],
        ["✗ B", "4", "3", f"{100 - share:.1f}%"],
    ]
    expect(page.locator(".trace summary").first).to_contain_text(f"weight {share / 2:.1f}%")
    page.locator(".trace summary").last.click()
    expect(page.locator(".trace").last).to_contain_text("reliability, -1.00002, is under the threshold of -1.00000")
    for text in ("k = 1", "eta_mining = -1.00000", "its k largest token entropies", "threshold, eta"):
        expect(page.locator("#detail")).to_contain_text(text)


def test_a_live_run_shows_scores_at_the_k_of_its_warm_up_and_its_aborts(report, tmp_path):
    live = asdict(VoteOptions("online", budget=4, warmup=2))
    traces = [make_trace([0.5, 0.1], [0.1], answer=answer, idx=n, live=live) for n, answer in enumerate("ABCA")]
    traces[2] = make_trace([2.0, 2.0], answer=None, idx=2, stop_reason="aborted", live=live)
    page = report(save(tmp_path, traces))
    expect(page.locator(".trace .tag")).to_have_text(["weight 33.3%", "weight 33.3%", "aborted", "weight 33.3%"])
    expect(page.locator(".trace summary").first).to_contain_text("mining -0.500, reasoning -0.100, leap 0.400")
    expect(page.get_by_text("a live run")).to_be_visible()


def test_scores_are_at_the_k_that_the_vote_used(report, tmp_path):
    """Over all traces k is 11, and over the two of the budget it is 1."""
    traces = [make_trace([0.9, 0.1] * (1 if n < 2 else 50), [0.1] * (2 if n < 2 else 60), idx=n) for n in range(6)]
    page = report(save(tmp_path, traces), "--budget", "2")
    expect(page.locator("#detail")).to_contain_text("k = 1.")
    expect(page.locator(".trace summary").first).to_contain_text("mining -0.900")
    expect(page.locator(".trace summary").last).to_contain_text("not needed")


@pytest.fixture
def compared(tmp_path):
    """Training fixed q2 and broke q10. The questions finished in another order for each model."""
    models = {
        "base": {"q10": "AA", "q1": "AA", "q2": "BB", "xq1": "BB"},
        "tuned": {"xq1": "BB", "q2": "AA", "q1": "AA", "q10": "BB"},
        "tuned (crop-withheld)": {"q1": "BB", "q2": "AA", "q10": "BB", "xq1": "BB"},
    }
    return save(tmp_path, answering(models))


def test_models_are_compared_side_by_side(report, compared):
    page = report(compared)
    assert listed(page) == ["q1", "q2", "q10", "xq1"]
    for name, qids in (("fixed", ["q2"]), ("wrong", ["q10", "xq1"]), ("broken", ["q10"])):
        page.select_option("#show", name)
        assert listed(page) == qids
    expect(page.locator(".outcome")).to_contain_text(["✓ RTWI vote: A", "✗ RTWI vote: B"])
    expect(page.locator(".column h4")).to_have_text(["base", "tuned"])
    left, right = (column.bounding_box() for column in page.locator(".column").all())
    assert left["y"] == right["y"] and left["x"] + left["width"] <= right["x"]

    page.select_option("#model", "tuned (crop-withheld)")
    expect(page.locator(".column h4")).to_have_text(["tuned", "tuned (crop-withheld)"])
    expect(page.locator(".about a")).to_have_text("q10")
    assert listed(page) == ["q1"]
    seen, withheld = page.locator(".column").all()
    expect(seen.locator("img.crop")).to_have_count(2)
    expect(withheld.locator(".crop")).to_have_text(["Withheld: the model saw plain grey"] * 2)
    assert withheld.locator("img.crop").count() == 0


def test_a_question_is_found_linked_and_reached_by_keyboard(report, compared):
    page = report(compared)
    page.select_option("#show", "wrong")
    page.fill("#search", " q1 ")
    assert listed(page) == ["q1", "q10", "xq1"]  # an exact id, though the filter would hide it
    page.select_option("#list", "xq1")
    expect(page.locator(".about a")).to_have_text("xq1")
    page.reload()
    expect(page.locator(".about a")).to_have_text("xq1")
    expect(page.locator("#detail h3")).to_be_in_viewport()
    assert listed(page) == ["q1", "q10", "xq1"]
    for qid, text in (("q2", "Truth: A · q2"), ("q7", "tuned has no question q7")):
        page.goto((compared / "report.html").as_uri() + f"#question={qid}")
        expect(page.locator("#detail")).to_contain_text(text)

    page.goto((compared / "report.html").as_uri())
    for key in ("Tab", "Enter", "ArrowDown"):
        page.keyboard.press(key)
    expect(page.locator(".about a")).to_have_text("q2")
    for key in ("Tab", "Tab"):
        page.keyboard.press(key)
    expect(page.locator(".trace summary").first).to_be_focused()


def test_checkpoints_lead_with_a_curve_and_the_best_and_methods_keep_their_colours(report, tmp_path):
    runs = {f"a/checkpoint-{step}": {"q": answers} for step, answers in ((5, "ABBB"), (10, "AAAB"), (15, "AABB"))}
    page = report(save(tmp_path, answering({"base": {"q": "BBBB"}, **runs})))
    assert [row[0] for row in cells(page.locator(".scroll table").first)] == ["", "base", "a/checkpoint-10"]
    expect(page.locator(".column h4")).to_have_text(["base", "a/checkpoint-10"])
    curve = chart(page, "Accuracy (%) of the checkpoints of a")
    expect(curve.locator(".u-value")).to_have_text(["15", "50", "100", "100"])
    curve.locator(".u-over").hover()
    expect(curve.locator(".u-value")).to_have_text(["10", "75", "100", "100"])

    page.get_by_text("Charts of accuracy against cost").click()
    expect(chart(page, "Accuracy (%) against tokens, online").locator("canvas")).to_be_visible()
    colours = {}
    for line in page.locator(".u-series:not(:first-child)").all():
        colour = line.locator(".u-marker").evaluate("marker => marker.style.borderColor")
        colours.setdefault(line.locator(".u-label").text_content(), set()).add(colour)
    assert [len(colours[method]) for method in ("majority", "asc", "rtwi")] == [1, 1, 1]
    assert len(colours["majority"] | colours["asc"] | colours["rtwi"]) == 3


def test_at_the_size_limit_changed_questions_come_first_for_every_model(report, compared, monkeypatch, capsys):
    monkeypatch.setattr("rtwi_train.evaluation.report.DETAIL_BYTES", 1)
    for arguments, expected in (([], ["q10"]), (["--questions", "q1", "xq1"], ["q1", "xq1"])):
        page = report(compared, *arguments)
        entries = json.loads(page.locator("#entries").text_content())
        assert sorted(entry["qid"] for entry in entries if entry["blobs"]) == sorted(expected * 3)
    page.select_option("#list", "q2")
    expect(page.locator(".column")).to_contain_text(["--questions q2"] * 2)
    with pytest.raises(SystemExit):
        main(["report", str(compared), "--questions", "q7"])
    assert "no traces of the question 'q7'" in capsys.readouterr().err


def test_a_report_that_fills_its_limit_keeps_to_it_and_opens(report, tmp_path, monkeypatch):
    monkeypatch.setattr("rtwi_train.evaluation.report.DETAIL_BYTES", limit := 2 * 2**20)
    traces = answering({"m": {f"q{n}": "A" for n in range(300)}})
    for n, trace in enumerate(traces):
        trace.turns[0].boxes = [[n, 0, n + 200, 200]]
    page = report(save(tmp_path, traces, {"a.png": tiny.noise(500, 200)}))
    assert limit < (tmp_path / "report.html").stat().st_size < 1.15 * limit
    expect(page.locator("img.crop")).to_have_js_property("naturalWidth", 200)
    page.select_option("#list", "q299")
    expect(page.locator("#detail")).to_contain_text("left out to keep this file small")


def test_long_traces_on_a_large_photograph(report, tmp_path):
    """The photograph is stored on its side, as phones do, and is blue but for the box."""
    photo, exif = Image.new("RGB", (3000, 4000), "blue"), Image.Exif()
    photo.paste("red", (2000, 3000, 2600, 3300))
    exif[0x0112] = 6
    entropy = np.random.default_rng(0).exponential(0.2, 25_000).round(3).tolist()
    traces = [make_trace(entropy, entropy, idx=n) for n in range(2)]
    for trace in traces:
        trace.turns = [Turn("word " * 25_000, [5] * 25_000, boxes=boxes) for boxes in ([[2000, 3000, 2600, 3300]], [])]
    save(tmp_path, traces, {"a.jpg": Image.new("RGB", (1, 1))})
    photo.rotate(90, expand=True).save(tmp_path / "a.jpg", exif=exif)
    page = report(tmp_path)
    expect(page.locator(".turn")).to_have_count(4)
    assert page.locator(".turn").last.text_content() == "word " * 25_000
    assert page.locator(".trace").first.bounding_box()["height"] < 1200  # the next trace is within reach
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    frame, box = (page.locator(selector).bounding_box() for selector in (".frame", ".box"))
    assert frame["height"] <= 720 and (box["y"] - frame["y"]) / frame["height"] == pytest.approx(0.75, abs=0.01)
    red, _, blue, _ = page.locator(".crop").first.evaluate(
        """(crop) => {
          const canvas = new OffscreenCanvas(1, 1).getContext("2d");
          canvas.drawImage(crop, 0, 0, 1, 1);
          return [...canvas.getImageData(0, 0, 1, 1).data];
        }"""
    )
    assert red > 200 > 50 > blue and (tmp_path / "report.html").stat().st_size < 300_000


def test_each_of_several_images_has_its_own_boxes(report, tmp_path):
    trace = make_trace([0.1], [0.1])
    trace.turns[0] = Turn("", boxes=[[50, 0, 90, 40]], box_images=[1])
    page = report(save(tmp_path, [trace], {"a.png": tiny.noise(200, 80), "b.png": tiny.noise(100, 80)}))
    second = page.locator(".frame").nth(1)
    expect(second.locator("img")).to_have_js_property("naturalWidth", 100)
    assert page.locator(".box").count() == 1 and "left: 50%" in second.locator(".box").get_attribute("style")
    expect(page.locator(".crop")).to_have_js_property("naturalWidth", 40)


def test_a_real_runs_pay_adds_up_to_its_advantages(report, folders, tmp_path):
    tiny.scripted_trainer(folders["qwen"], tmp_path, max_steps=2, scale_rewards="group").train()
    page = report(tmp_path)
    for title in ("reward", "rewards/correctness/mean"):
        expect(chart(page, title).locator("canvas")).to_be_visible()
    trace = next(group for group in read_groups(tmp_path / "traces/step-000000.jsonl") if group[0].qid == "q0")[0]
    rows = {row[0]: row[2:] for row in cells(page.locator(".pay").first)[1:]}
    for column in range(len(rows["reward"])):
        shown = {name: float(re.sub(".*= |not paid", "", row[column]) or 0) for name, row in rows.items()}
        assert sum(shown[name] for name in trace.rewards) == pytest.approx(shown["reward"], abs=0.003)
        expected = (shown["reward"] - shown["less the group's mean"]) / shown["divided by its deviation"]
        assert shown["advantage"] == pytest.approx(expected, abs=0.01) and expected
    paid = page.locator(".trace").first.locator(".turn-pay").all_text_contents()
    assert [float(text.split()[-1]) for text in paid] == pytest.approx(trace.turn_advantages, abs=0.001)


def test_a_training_folder_shows_any_logged_figure_and_old_and_unlabelled_groups(report, tmp_path):
    log = [
        {"step": step, "reward": step / 8, f"rewards/{HOSTILE}/mean": 0.5, "health/new": -step} for step in (1, 2, 3)
    ]
    log[1]["reward"] = float("nan")
    (tmp_path / "trainer_state.json").write_text(json.dumps({"log_history": [*log, {"step": 3, "train_runtime": 9}]}))
    old = [make_trace([0.1], idx=n, rewards={"tool": 1.0}, reward=n / 2, advantage=n / 2 - 0.25) for n in range(2)]
    unlabelled = [
        changed(
            make_trace(
                [0.1], [0.1], idx=n, ground_truth="", rewards={"zoom_vote": n, "mine": 0.5}, scores={"mining": -0.3}
            ),
            **{"weights": {}, "reward": 0.0, "advantage": 0.0, "zoom_weights": {"zoom_vote": 2.0, "mine": 0.1}},
            **{"zoom_reward": 2 * n + 0.05, "zoom_advantage": 2 * n - 1.0},
        )
        for n in range(2)
    ]
    for trace in unlabelled:
        trace.turns[0].call_spans = [[0, 1]]
    save_traces(tmp_path / "traces/step-000000.jsonl", old)
    save_traces(tmp_path / "traces/step-000050.jsonl", unlabelled)
    page = report(tmp_path)
    expect(chart(page, "reward").locator(".u-value")).to_have_text(["3", "0.375"])
    expect(chart(page, f"rewards/{HOSTILE}/mean").locator("canvas")).to_be_visible()
    page.get_by_text("Every other logged figure").click()
    expect(chart(page, "health/new").locator(".u-value")).to_have_text(["3", "-3"])
    assert page.locator("figure").count() == 3

    assert listed(page) == ["step 0: q", "step 50: q"]
    expect(page.locator(".trace").first).to_contain_text("This file does not hold the weights")
    assert [row[-1] for row in cells(page.locator(".pay").first)[-3:]] == ["0.000", "0.250", "-0.250"]
    page.select_option("#list", "step 50: q")
    expect(page.locator(".outcome")).to_have_text("Step 50 · 2 traces, neither right nor wrong")
    expect(page.locator(".turn-pay").nth(2)).to_have_text("Call: advantage +1.000")
    for text in ("Scores: mining -0.300", "zoom_vote: 1 for the answer that won", "No term pays the answer"):
        expect(page.locator("#detail")).to_contain_text(text)
    assert cells(page.locator(".pay").last) == [
        ["term", "value", "calls", "answer"],
        ["zoom_vote", "1.000", "× 2 = 2.000", "not paid"],  # noqa: RUF001
        ["mine", "0.500", "× 0.1 = 0.050", "not paid"],  # noqa: RUF001
        ["reward", "", "2.050", "0.000"],
        ["less the group's mean", "", "1.050", "0.000"],
        ["advantage", "", "+1.000", "0.000"],
    ]


@pytest.mark.parametrize(("credits", "divisor"), [((1, 0), "0.707"), ((1, 1), None)])
def test_the_calls_pay_is_divided_by_the_deviation_of_the_answers(report, tmp_path, credits, divisor):
    group = [make_trace([0.1], [0.1 + n], idx=n, answer="BA"[credit]) for n, credit in enumerate(credits)]
    Reward(shaping="zoom", slope=0.25, divide_by_deviation=True).assign(group)
    assert group[0].zoom_reward != group[0].reward
    save_traces(tmp_path / "traces/step-000000.jsonl", group)
    rows = {row[0]: row[2:] for row in cells(report(tmp_path).locator(".pay").first)}
    assert rows.get("divided by its deviation") == (divisor and [divisor] * 2)


def test_vote_options_that_cannot_apply_are_refused(tmp_path, capsys):
    live = asdict(VoteOptions("online", budget=1))
    save_traces(tmp_path / "live/traces.jsonl", [make_trace([0.1], live=live)])
    save_traces(tmp_path / "training/traces/step-000000.jsonl", [make_trace([0.1])])
    for name, message in (("live", "alpha was 0.4 and is now 0.2"), ("training", "--alpha needs an evaluation")):
        with pytest.raises(SystemExit):
            main(["report", str(tmp_path / name), "--alpha", "0.2"])
        assert message in capsys.readouterr().err and not (tmp_path / name / "report.html").exists()
    main(["report", str(tmp_path / "live"), "--mode", "online"])
