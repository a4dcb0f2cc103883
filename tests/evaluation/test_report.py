"""The report, in Chromium."""

import json
import shutil
from dataclasses import replace

import pytest
from playwright.sync_api import expect, sync_playwright

import tiny
from rtwi_train.cli import main
from rtwi_train.core.trace import Turn
from rtwi_train.core.trace_files import write_traces
from rtwi_train.data import Origin
from traces import make_trace

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on the PATH")]
HOSTILE = "</script><img src=x onerror=alert(1)>$title 🔍"


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def report(browser):
    page, problems = browser.new_context(offline=True).new_page(), []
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
    assert problems == []


@pytest.fixture
def folder(tmp_path):
    """Two questions. In the first the vote is right; in the second it is wrong."""
    tiny.write_questions(tmp_path / "questions.jsonl", [replace(each, question=HOSTILE) for each in tiny.questions(2)])
    Origin.of(tmp_path / "questions.jsonl").save(tmp_path)
    with (tmp_path / "traces.jsonl").open("w") as file:
        for qid, answer in (("q0", "A"), ("q1", HOSTILE)):
            traces = [make_trace([0.0, 2.0 + n / 10], [0.1], answer=answer, idx=n, qid=qid) for n in range(3)]
            for trace in traces:
                trace.asked, trace.provenance.model = replace(trace.asked, question=HOSTILE, category=HOSTILE), HOSTILE
                trace.turns[0] = Turn("🔍" + HOSTILE, [1, len(HOSTILE)], boxes=[[64, 0, 128, 64]], errors=[HOSTILE])
            write_traces(file, traces)
    return tmp_path


def test_a_question_shows_its_image_crops_entropy_and_dropped_traces(report, folder):
    page = report(folder)
    expect(page.locator("#detail h3")).to_have_text(HOSTILE)
    expect(page.locator(".trace .tag")).to_have_text(["voted", "voted", "unreliable mining"])
    calm, unsure = (page.locator(".turn").first.locator("span").nth(n) for n in (0, 1))
    expect(calm).to_have_text("🔍")
    expect(unsure).to_have_text(HOSTILE)
    expect(unsure).to_have_css("background-color", "rgba(255, 120, 0, 0.8)")
    for selector, width in ((".frame img", 256), (".crop", 64)):
        expect(page.locator(selector).first).to_have_js_property("naturalWidth", width)
    frame, box = (page.locator(selector).first.bounding_box() for selector in (".frame", ".box.right"))
    assert (box["x"] - frame["x"]) / frame["width"] == pytest.approx(0.25, abs=0.01)
    assert page.locator("img[src=x]").count() == 0
    assert "50.0 [" in page.locator("table").first.inner_text()
    expect(page.get_by_text("against tokens")).to_be_visible()

    page.select_option("#outcome", "wrong")
    expect(page.locator("#list button")).to_have_count(1)
    expect(page.locator("#detail")).to_contain_text(f"RTWI vote: {HOSTILE}")


def test_past_the_size_limit_wrong_and_named_questions_come_first(report, folder, monkeypatch):
    monkeypatch.setattr("rtwi_train.evaluation.report.DETAIL_BYTES", 1)
    for arguments, expected in (([], [False, True]), (["--questions", "q0"], [True, False])):
        page = report(folder, *arguments)
        assert ["detail" in entry for entry in json.loads(page.locator("#entries").text_content())] == expected
    page.locator("#list button").last.click()
    expect(page.locator("#detail")).to_contain_text("--questions q1")


def test_a_training_run_shows_curves_and_reward_terms(report, folders, tmp_path):
    tiny.scripted_trainer(folders["qwen"], tmp_path, max_steps=3).train()
    page = report(tmp_path)
    expect(page.get_by_text("Stage entropy", exact=True)).to_be_visible()
    expect(page.locator(".trace summary").first).to_contain_text("correctness 1, mining 0")
    expect(page.locator(".trace summary").first).to_contain_text("advantage 0.")


def test_each_of_several_images_has_its_own_boxes(report, tmp_path):
    for name, width in (("a.png", 200), ("b.png", 100)):
        tiny.noise(width, 80).save(tmp_path / name)
    (tmp_path / "q.jsonl").write_text('{"id": "q", "images": ["a.png", "b.png"], "question": "?", "answer": "A"}')
    Origin.of(tmp_path / "q.jsonl").save(tmp_path)
    trace = make_trace([0.1], [0.1])
    trace.turns[0] = Turn("", boxes=[[50, 0, 90, 40]], box_images=[1])
    with (tmp_path / "traces.jsonl").open("w") as file:
        write_traces(file, [trace])
    page = report(tmp_path)
    second = page.locator(".frame").nth(1)
    expect(second.locator("img")).to_have_js_property("naturalWidth", 100)
    assert page.locator(".box").count() == 1 and "left: 50%" in second.locator(".box").get_attribute("style")
    expect(page.locator(".crop")).to_have_js_property("naturalWidth", 40)
