"""`rtwi serve` on a loopback port, through the official client and in Chromium."""

import base64
import json
import shutil
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from io import BytesIO
from unittest import mock

import httpx
import numpy as np
import openai
import pytest
import torch
import uvicorn
from PIL import ExifTags, Image
from playwright.sync_api import expect, sync_playwright

import tiny
from rtwi_train import InputError, Reasoner
from rtwi_train.backends.base import Request
from rtwi_train.backends.shared_prefix.cache import bytes_a_token
from rtwi_train.backends.shared_prefix.engine import SharedPrefixEngine
from rtwi_train.cli import main
from rtwi_train.models.loading import load_family
from vllm_stand_in import StandIn

pytestmark = pytest.mark.slow

KEY = "a secret"
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
IMAGE = tiny.noise(128, 128)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextmanager
def serving(learner, *options, key=KEY):
    """The real command, in a thread. Gives a client of it."""
    server = uvicorn.Server(None)

    def configured(config):
        server.config = config
        return server

    command = ["serve", "--model", str(learner / "model"), "--port", "0", "--budget", "4", *options]
    variables = {"RTWI_API_KEY": key, "no_proxy": "127.0.0.1"}
    with mock.patch.dict("os.environ", variables), ThreadPoolExecutor(1) as pool:
        with mock.patch("uvicorn.Server", configured):
            running = pool.submit(main, command)
            wait_until(lambda: server.started or running.done())
        try:
            host, port = server.servers[0].sockets[0].getsockname()
            assert host == "127.0.0.1"
            with openai.OpenAI(base_url=f"http://{host}:{port}/v1", api_key=KEY, max_retries=0) as client:
                yield client
        finally:
            server.should_exit = True
            running.result()


@pytest.fixture(scope="module")
def client(learner):
    with serving(learner, "--max-requests", "16", "--max-request-mb", "1", "--max-megapixels", "1") as client:
        yield client


def encoded(image, **options):
    image.save(file := BytesIO(), "PNG", **options)
    return file.getvalue()


def asking(*images, text="What is it?"):
    """Each image is a URL, bytes or a PIL image."""
    contents = [encoded(image) if isinstance(image, Image.Image) else image for image in images or [IMAGE]]
    urls = [
        url if isinstance(url, str) else f"data:image/png;base64,{base64.b64encode(url).decode()}" for url in contents
    ]
    parts = [*({"type": "image_url", "image_url": {"url": url}} for url in urls), {"type": "text", "text": text}]
    return {"model": "rtwi", "messages": [{"role": "user", "content": parts}]}


@contextmanager
def connection(client, body, *headers):
    """A client that we can hang up, or that sends less than it announces."""
    lines = ["POST /v1/chat/completions HTTP/1.1", "Host: localhost", f"Authorization: Bearer {KEY}"]
    lines += ["Content-Type: application/json", *(headers or [f"Content-Length: {len(body)}"])]
    with socket.create_connection((client.base_url.host, client.base_url.port), timeout=60) as link:
        link.sendall("\r\n".join([*lines, "", body]).encode())
        yield link


@pytest.fixture
def endless(monkeypatch):
    """Turns that end only if they are aborted, for questions with that word. Gives those turns."""
    add, turns = Request.add, set()

    def without_end(request, *token):
        add(request, *token)
        if "endless" in request.transcript.trace.question:
            turns.add(request)
            request.max_tokens, request.is_over = 10**6, request.sample.aborted

    monkeypatch.setattr(Request, "add", without_end)
    return turns


def test_the_answer_is_that_of_ask_also_on_vllm(learner):
    expected = Reasoner(learner / "model", top_k=1, budget=4).ask(IMAGE, "What is it?")
    with serving(learner, "--top-k", "1", key="") as client:
        completion = client.chat.completions.create(**asking())
        assert httpx.get(f"{client.base_url}models", headers={"Host": "rebound.example"}).status_code == 400
    assert completion.choices[0].message.content == expected.answer is not None
    assert completion.rtwi == expected.record() and completion.usage.completion_tokens == expected.tokens
    with StandIn(str(learner / "model")) as vllm, serving(learner, "--vllm-url", vllm.url, "--budget", "2") as client:
        assert client.chat.completions.create(**asking()).rtwi["traces"] == 2 <= len(vllm.requests)
        vllm.shutdown()


def test_a_stream_adds_up_to_the_whole_completion(client):
    assert [model.id for model in client.models.list()] == ["rtwi"]
    whole = client.chat.completions.create(**asking(), seed=1, temperature=1, n=1, stop=None)
    with client.chat.completions.stream(**asking(), seed=1, stream_options={"include_usage": True}) as stream:
        streamed = stream.get_final_completion()
    for part in ("role", "content", "reasoning_content"):
        assert getattr(streamed.choices[0].message, part) == getattr(whole.choices[0].message, part)
    assert (streamed.usage, streamed.choices[0].finish_reason) == (whole.usage, "stop")
    chunks = list(client.chat.completions.create(**asking(), seed=1, stream=True))
    assert chunks[-1].rtwi == whole.rtwi and whole.rtwi["boxes"]

    cut = client.chat.completions.create(**asking(), max_tokens=2)
    assert (cut.choices[0].finish_reason, cut.usage.completion_tokens, cut.rtwi["answer"]) == ("length", 4 * 2, None)
    history = [{"role": "developer", "content": "Hi"}, *asking()["messages"], whole.choices[0].message.model_dump()]
    later = client.chat.completions.create(model="rtwi", messages=[*history, {"role": "user", "content": "Sure?"}])
    assert later.usage.prompt_tokens > whole.usage.prompt_tokens


def test_requests_share_a_batch_and_each_gets_its_own_answer(client, monkeypatch):
    def ask(seed):
        return client.chat.completions.create(**asking(tiny.noise(128 + 8 * seed, 128, seed)), seed=seed).rtwi

    alone, decode, batches = [ask(seed) for seed in range(6)], SharedPrefixEngine._decode, []

    def counted(engine, rows):
        time.sleep(0 if batches else 1)  # while the others arrive
        batches.append(len({row.prompt for row in rows}))
        decode(engine, rows)

    monkeypatch.setattr(SharedPrefixEngine, "_decode", counted)
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(ask, range(6))) == alone
    assert max(batches) >= 4


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_stops_its_work(client, endless, stream):
    with connection(client, json.dumps({**asking(text="endless"), "stream": stream})):
        wait_until(lambda: len(endless) == 4)
        assert client.chat.completions.create(**asking()).rtwi["traces"] == 4  # it joins the running batch
        assert not any(turn.is_over for turn in endless)
    wait_until(lambda: all(turn.sample.aborted for turn in endless))
    client.chat.completions.create(**asking())
    assert len(endless) == 4


def test_a_failure_in_the_batch_reaches_only_the_request_that_caused_it(client, monkeypatch):
    collect, seen = SharedPrefixEngine.collect, threading.Event()

    def failing(engine):
        questions = {transcript.trace.question for transcript in engine._rows if not transcript.trace.stop_reason}
        if any("bad" in question for question in questions):
            raise InputError("/a/private/path")
        if questions and not seen.is_set():
            seen.set()
            time.sleep(1)  # while the bad one arrives
        return collect(engine)

    monkeypatch.setattr(SharedPrefixEngine, "collect", failing)
    with ThreadPoolExecutor(1) as pool:
        good = pool.submit(client.chat.completions.create, **asking())
        seen.wait()
        with pytest.raises(openai.InternalServerError, match="log says why"):
            client.chat.completions.create(**asking(text="bad"))
        assert good.result().rtwi["traces"] == 4
    with pytest.raises(openai.APIError, match="log says why"):
        list(client.chat.completions.create(**asking(text="bad"), stream=True))


@pytest.mark.filterwarnings("ignore:the cache holds")
def test_a_prompt_that_the_cache_cannot_hold_is_told_so_and_disturbs_nobody(learner, capsys):
    gigabytes = 512 * bytes_a_token(load_family(str(learner / "model")).config, torch.float32) / 0.8e9
    with (
        serving(learner, "--cache-gb", str(gigabytes)) as client,
        mock.patch.object(SharedPrefixEngine, "close") as close,
    ):
        for stream in (False, True):
            with pytest.raises(openai.BadRequestError, match=r"its prompt has .* the cache holds"):
                client.chat.completions.create(**asking(text="Why? " * 600), stream=stream)
        assert client.chat.completions.create(**asking()).rtwi["traces"] == 4 and not close.called
    with mock.patch("uvicorn.Server"), pytest.raises(SystemExit):
        main(["serve", "--model", str(learner / "model"), "--port", "0", "--cache-gb", "1e-9"])
    assert "raise cache_gb" in capsys.readouterr().err


def test_health_fails_while_no_engine_can_be_started(client):
    def health():
        return httpx.get(str(client.base_url).replace("v1/", "health")).status_code

    assert health() == 200
    with mock.patch.object(SharedPrefixEngine, "collect", side_effect=RuntimeError):
        with pytest.raises(openai.InternalServerError):
            client.chat.completions.create(**asking())
        assert health() == 200
        with mock.patch.object(SharedPrefixEngine, "__init__", side_effect=RuntimeError):
            for _ in range(2):
                with pytest.raises(openai.InternalServerError):
                    client.chat.completions.create(**asking())
                assert health() == 503
    assert client.chat.completions.create(**asking()).rtwi["traces"] == 4 and health() == 200


def test_no_address_is_fetched_and_no_path_is_read(client, tmp_path):
    IMAGE.save(path := tmp_path / "image.png")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"http://127.0.0.1:{listener.getsockname()[1]}/image.png"
        for url in (address, f"{address};base64,AAAA", str(path), path.as_uri()):
            with pytest.raises(openai.BadRequestError, match="opens no address and no path"):
                client.chat.completions.create(**asking(url))
        with pytest.raises(openai.BadRequestError, match="it is none of JPEG"):
            client.chat.completions.create(**asking(str(path).encode()))
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


REFUSALS = {
    "temperature is 1.0": {"temperature": 0},
    "stop: this server does not support it": {"stop": ["x"]},
    "n: Input should be 1": {"n": 2},
    "messages: Field required": {"messages": []},
    "is named 'rtwi'": {"model": "other"},
    "needs an image": {"messages": [{"role": "user", "content": "What?"}]},
    "the user's question": asking(text=" "),
    "2 <image> markers for 1": asking(text="<image>?"),
    "at most 100,000 characters": asking(text="a" * 100_001),
    "at most 16 images": asking(*[tiny.noise(8, 8)] * 17),
    "1,280,000 pixels": asking(*[encoded(Image.new("1", (800, 800)))[:60]] * 2),  # only headers, so nothing is decoded
    "a side of 70,000": asking(Image.new("1", (70_000, 1))),
    "too many fields": {"messages": [{}] * 200_001},
    "cannot read the image": asking(encoded(IMAGE)[:200]),
    "cannot read an image": asking("data:image/png;base64,A"),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_bad_request_is_told_why(client, message):
    with pytest.raises((openai.BadRequestError, openai.NotFoundError), match=message):
        client.chat.completions.create(**asking() | REFUSALS[message])


def test_the_guards_act_before_the_body_has_come(client):
    with connection(client, "", "Content-Length: 1000001") as link:
        assert b" 413 " in link.recv(100)
    with connection(client, f"{2**21:x}\r\n" + "a" * 1_000_001, "Transfer-Encoding: chunked") as link:
        assert b" 413 " in link.recv(100)
    for call in (lambda other: other.models.list(), lambda other: other.chat.completions.create(**asking())):
        with pytest.raises(openai.AuthenticationError):
            call(client.with_options(api_key="wrong"))
    url, key = f"{client.base_url}chat/completions", {"Authorization": f"Bearer {KEY}"}
    assert httpx.post(url, json=asking()).status_code == 401
    assert httpx.post(url, content=json.dumps(asking()), headers=key).status_code == 415
    with ExitStack() as stack:
        for _ in range(16):
            stack.enter_context(connection(client, "", "Content-Length: 9"))
        wait_until(lambda: httpx.post(url, json={}, headers=key).status_code == 429)
    wait_until(lambda: httpx.post(url, json={}, headers=key).status_code == 400)


def test_an_open_address_needs_a_key_and_a_taken_port_is_named(client, monkeypatch, capsys):
    monkeypatch.setenv("RTWI_API_KEY", "")
    for options, message in [(["--host", "0.0.0.0"], "put a key"), (["--port", str(client.base_url.port)], "in use")]:
        with pytest.raises(SystemExit):
            main(["serve", *options])
        assert message in capsys.readouterr().err


@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on the PATH")
def test_the_page_shows_the_boxes_and_crops_of_a_dropped_image(client, endless, learner):
    upright, exif, hostile = tiny.noise(4, 3).resize((440, 330)), Image.Exif(), "<img src=x onerror=alert(1)>"
    exif[ExifTags.Base.Orientation] = 6
    sideways = encoded(upright.transpose(Image.Transpose.ROTATE_90), exif=exif)
    drop = """bytes => {
        const dataTransfer = new DataTransfer();
        dataTransfer.items.add(new File([new Uint8Array(bytes)], "photo.png", {type: "image/png"}));
        document.dispatchEvent(new DragEvent("drop", {dataTransfer}));
    }"""
    with sync_playwright() as playwright:
        page, problems = playwright.chromium.launch(executable_path=CHROMIUM).new_page(), []
        page.on("pageerror", lambda error: problems.append(error))
        page.goto(str(client.base_url).removesuffix("v1/"))
        page.evaluate(drop, list(sideways))
        expect(page.locator(".frame img")).to_be_visible()
        page.fill("#key", KEY)
        page.fill("#question", "endless")
        page.click("#ask")
        wait_until(lambda: len(endless) == 4)
        page.click("#stop")
        wait_until(lambda: all(turn.sample.aborted for turn in endless))

        page.fill("#question", "What is it?")
        page.fill("#options", "\n".join(hostile + letter for letter in "abc"))
        family = load_family(str(learner / "model"))
        with tiny.forced(family, lambda idx: [family.write_zooms([[500, 0, 1000, 400]]), "\\boxed{B}"]):
            page.press("#question", "Enter")
            expect(page.locator("#answer")).to_have_text(f"B. {hostile}b", timeout=60_000)
        expect(page.locator("#vote")).to_contain_text("100% of the traces agree")
        box, frame = (page.locator(name).bounding_box() for name in (".box", ".frame img"))
        place = [box["x"] - frame["x"], box["y"] - frame["y"], box["width"], box["height"]]
        assert place == pytest.approx([220, 0, 220, 132], abs=1)
        shown = page.locator("canvas").evaluate("canvas => canvas.toDataURL()").partition(",")[2]
        crop = Image.open(BytesIO(base64.b64decode(shown))).convert("RGB")
        assert np.array_equal(crop, upright.crop((220, 0, 440, 132))) and problems == []
