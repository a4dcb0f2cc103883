"""The user's own tools: state, sight of the row, running beside sampling, and what a trace keeps of them."""

import asyncio
import pickle
import subprocess
import sys
import threading
from dataclasses import replace
from functools import partial
from itertools import count

import pytest
import torch

import tiny
from launching import ROOT
from rtwi_train import ColdStartConfig, InputError, Question, Reasoner
from rtwi_train.core.settings import SYSTEM_PROMPT, save_settings
from rtwi_train.core.trace_files import read_traces, save_traces
from rtwi_train.models.loading import load_family
from rtwi_train.rollout.environment import Environment
from rtwi_train.rollout.episode import Episode
from rtwi_train.rollout.tools import Toolbox
from rtwi_train.training.demonstrations import Demonstrations, Script, scripts_from_traces
from rtwi_train.training.dry_run import describe_run

PATIENCE = 20  # seconds that a test waits for what should happen at once
ANSWER = "\\boxed{A}"


@pytest.fixture(scope="module")
def family(folders):
    return load_family(folders["qwen"])


def environment_of(family, *tools, adapter=None, **settings):
    return Environment.load(family, adapter, tools, tiny.SETTINGS | settings)


def played(environment, *replies, question=None):
    episode = Episode(environment.prompt(question or tiny.questions(1)[0]), 0)
    episode.reset_tools()
    for reply in replies:
        tiny.say(episode, environment.family, reply)
    return episode


class Counter:
    """As it would be written for trl."""

    def reset(self, start=0, **kwargs):
        self.total = start
        return f" Start at {start}."

    async def add(self, amount: int) -> int:
        """Add to the total.

        Args:
            amount: How much.
        """
        self.total += amount
        return self.total

    def _helper(self):
        raise AssertionError("not a tool")


@pytest.mark.parametrize("name", tiny.BACKENDS)
def test_each_trace_has_its_own_state_and_sees_its_row(folders, name):
    backend, environment = tiny.load(folders["qwen"], [Counter], name)
    family = environment.family
    asked = [replace(question, other_columns={"start": 10 * n}) for n, question in enumerate(tiny.questions(2))]
    with tiny.forced(family, lambda idx: [tiny.call(family, "add", amount=idx + 1)] * 2 + [ANSWER]):
        groups = tiny.sample(backend, environment, asked, 2, batch_size=3)
    results = [[[turn.results for turn in episode.trace.turns] for episode in group] for group in groups]
    assert results == [
        [[["1"], ["2"], []], [["2"], ["4"], []]],
        [[["11"], ["12"], []], [["12"], ["14"], []]],
    ]
    assert environment.toolbox.names == ["image_zoom_in_tool", "add"]
    first, second = groups[1]
    assert first.prompt is second.prompt and first.trace.reset_text == " Start at 10."
    assert (
        first.prompt.ids == environment.prompt(replace(asked[1], question="What is it? Say. Start at 10.")).tokens.ids
    )


def test_an_instance_serves_another_trace_only_when_its_episode_is_gone(family):
    environment = environment_of(family, Counter)
    first, second = played(environment, ANSWER), played(environment, ANSWER)
    instance = first.lease.instance
    assert instance is not second.lease.instance and pickle.loads(pickle.dumps(first.lease)) is None
    del first
    assert played(environment, ANSWER).lease.instance is instance


def test_a_function_sees_the_row_through_a_parameter_that_the_model_does_not(family):
    def cell(row: int, asked: Question) -> str:
        """Read the table.

        Args:
            row: Which row.
        """
        return asked.other_columns["table"][row]

    environment = environment_of(family, cell)
    question = replace(tiny.questions(1)[0], other_columns={"table": ["a", "b"]})
    episode = played(environment, tiny.call(family, "cell", row=1, asked="forged"), question=question)
    assert episode.trace.turns[0].results == ["b"]
    assert list(environment.toolbox.schemas[1]["function"]["parameters"]["properties"]) == ["row"]


class NoReset:
    pass


class NeedsArguments(Counter):
    def __init__(self, address):
        self.address = address


class ShowsAnImage(Counter):
    def reset(self):
        return [{"type": "image", "image": tiny.noise(8, 8)}]


class NeedsAColumn(Counter):
    def reset(self, board):
        pass


@pytest.mark.parametrize(
    ("tools", "cause"),
    [
        ([NoReset], "NoReset needs a method reset"),
        ([NeedsArguments], "cannot be made without arguments.*address"),
        ([Counter, partial(NeedsArguments, "here")], "only one class"),
        ([ShowsAnImage], "'q0'.*reset must return text or None, not list"),
        ([NeedsAColumn], "'q0': NeedsAColumn could not be reset.*board"),
    ],
)
def test_a_class_that_cannot_work_is_refused_with_the_reason(family, tools, cause):
    with pytest.raises(InputError, match=cause):
        played(environment_of(family, *tools))


def test_a_text_model_refuses_tools(folders):
    with pytest.raises(InputError, match="makes no calls"):
        environment_of(load_family(folders["text"]), Counter)


@pytest.mark.parametrize("is_async", [False, True])
def test_the_calls_of_64_traces_run_at_once(folders, is_async):
    """No call returns until all 64 have begun."""
    threads, tasks = threading.Barrier(64, timeout=PATIENCE), asyncio.Barrier(64)

    def block() -> str:
        """Wait."""
        return f"{threads.wait()}"

    async def suspend() -> str:
        """Wait."""
        return f"{await tasks.wait()}"

    backend, environment = tiny.load(folders["smol"], [block, suspend], tool_timeout=PATIENCE)
    family = environment.family
    with tiny.forced(family, lambda idx: [tiny.call(family, "suspend" if is_async else "block"), ANSWER]):
        [group] = tiny.sample(backend, environment, tiny.questions(1), 64)
    assert {episode.trace.turns[0].results[0] for episode in group} == set(map(str, range(64)))


def test_no_more_traces_start_than_the_batch_holds(folders):
    running, peaks = [], []

    async def nap() -> str:
        """Wait."""
        running.append(1)
        await asyncio.sleep(0.2)
        peaks.append(len(running))
        return f"{running.pop()}"

    backend, environment = tiny.load(folders["smol"], [nap])
    with tiny.forced(environment.family, lambda idx: [tiny.call(environment.family, "nap"), ANSWER]):
        tiny.sample(backend, environment, tiny.questions(1), 4, batch_size=2)
    assert len(peaks) == 4 and max(peaks) == 2


@pytest.mark.parametrize("name", tiny.BACKENDS)
def test_sampling_goes_on_beside_a_slow_tool_and_draws_the_same(folders, name, monkeypatch):
    """The held question's calls return only after the other question is done. The turns after a call are free."""
    released, request = threading.Event(), Episode.request

    def look(asked: Question) -> str:
        """Wait."""
        return "seen" if asked.id != held or released.wait(PATIENCE) else "sampling stood still"

    def calling_first(episode, watch):
        script = () if episode.trace.turns else tiny.turn_ids(family, tiny.call(family, "look"))
        return replace(request(episode, watch), script=script, max_tokens=len(script) or 6)

    backend, environment = tiny.load(folders["qwen"], [look], name)
    family, runs = environment.family, []
    monkeypatch.setattr(Episode, "request", calling_first)
    for held in (None, "q0", "q1"):
        released.clear()
        torch.manual_seed(0)
        traces = {}
        for group in tiny.Sampler(environment, backend.engine, tiny.Sampling(), 8).sample(tiny.questions(2), 2):
            assert released.is_set() or group[0].trace.qid != held
            released.set()
            traces |= {(episode.trace.qid, episode.trace.idx): episode.trace for episode in group}
        runs.append(traces)
    assert len({tuple(trace.token_ids) for trace in runs[0].values()}) == 4
    for traces in runs[1:]:
        for key, trace in traces.items():
            assert trace.token_ids == runs[0][key].token_ids and trace.turns[0].results == ["seen"]
            assert trace.logprob == pytest.approx(runs[0][key].logprob, abs=1e-4)


def test_a_call_past_the_time_limit_fails_and_its_instance_is_not_used_again(family):
    over, cancelled = threading.Event(), threading.Event()

    class Stuck(Counter):
        def hang(self) -> str:
            """Wait."""
            over.wait()

    async def sleep() -> str:
        """Wait."""
        try:
            await asyncio.sleep(PATIENCE)
        finally:
            cancelled.set()

    environment = environment_of(family, Stuck, sleep, tool_timeout=0.3)
    episode = played(environment, tiny.call(family, "hang") + tiny.call(family, "sleep"), ANSWER)
    assert episode.trace.turns[0].errors == ["no result within 0.3 seconds"] * 2 and episode.trace.answer == "A"
    assert cancelled.wait(PATIENCE)
    instance = episode.lease.instance
    del episode
    assert played(environment).lease.instance is not instance
    over.set()


def test_hung_calls_do_not_keep_the_process_from_exiting():
    program = """
import asyncio, threading
from rtwi_train.rollout.threads import TimeLimitError, call_within
forever = threading.Event().wait
async def in_a_thread(): await asyncio.to_thread(forever)
async def blocking_the_loop(): forever()
for function in (forever, in_a_thread, blocking_the_loop):
    try: call_within(0.1, function)
    except TimeLimitError: print("given up")
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, timeout=60, check=True)
    assert done.stdout.count(b"given up") == 3


def test_a_trace_file_keeps_the_results_and_a_cold_start_replays_them(family, tmp_path):
    numbers = count()

    def draw() -> str:
        """Another number each time."""
        return f"number {next(numbers)}"

    environment, zoom = environment_of(family, draw), tiny.call(family, bbox_2d=[0, 0, 500, 500])
    episode = played(environment, tiny.call(family, "draw"), zoom, ANSWER)
    save_traces(tmp_path / "traces.jsonl", [episode.trace])
    [trace] = read_traces(tmp_path / "traces.jsonl")
    assert [turn.results for turn in trace.turns] == [["number 0"], [None], []]
    replayed = Demonstrations(environment, scripts_from_traces(tiny.questions(1), tmp_path / "traces.jsonl"))[0]
    assert replayed.suffix.ids == episode.suffix.ids


def test_the_zoom_can_be_left_out(family):
    environment = environment_of(family, Counter, zoom=False, describe_tools=True, system_prompt=SYSTEM_PROMPT)
    episode = played(environment, tiny.call(family, bbox_2d=[0, 0, 500, 500]))
    prompt = family.tokens.decode(episode.prompt.ids)
    assert "zoom" not in prompt and "Add to the total." in prompt
    assert episode.trace.turns[0].errors == ["unknown tool; use add"]
    assert len(Demonstrations(environment, [Script(tiny.questions(1)[0])])[0].trace.turns) == 1  # its box is not taught


def image_zoom_in_tool(images: list, bbox_2d: list[int]) -> tuple:
    """Mine.

    Args:
        bbox_2d: In pixels.
    """
    return "my crop", images[0].image.crop(bbox_2d)


def test_the_zoom_can_be_replaced_and_an_adapter_remembers_that(family, tmp_path):
    environment = environment_of(family, image_zoom_in_tool)
    episode = played(environment, tiny.call(family, bbox_2d=[0, 0, 64, 64]))
    assert episode.suffix.pictures[0].image.tobytes() == tiny.questions(1)[0].image.crop((0, 0, 64, 64)).tobytes()
    assert episode.trace.turns[0].results == ["my crop", None]
    assert [schema["function"]["description"] for schema in Toolbox([image_zoom_in_tool]).schemas] == ["Mine."]
    save_settings(tmp_path, environment.settings, environment.toolbox.names)
    assert environment_of(family, image_zoom_in_tool, adapter=str(tmp_path)).settings == environment.settings
    with pytest.raises(InputError, match="trained with the tool image_zoom_in_tool"):
        environment_of(family, adapter=str(tmp_path))
    with pytest.raises(InputError, match="one of the tools has that name"):
        environment_of(family, image_zoom_in_tool, zoom=True)


def test_ask_votes_online_with_a_class(folders, family):
    reasoner = Reasoner(folders["qwen"], tools=[Counter], budget=3, **tiny.SETTINGS)
    with tiny.forced(family, lambda idx: [tiny.call(family, "add", amount=idx), ANSWER]):
        answer = reasoner.ask(tiny.noise(64, 64), "What?")
    assert answer.answer == "A" and [trace.turns[0].results for trace in answer.traces] == [["0"], ["1"], ["2"]]


def test_a_dry_run_calls_each_tool_once(folders, tmp_path):
    calls = []

    def broken(words: str) -> str:
        """Fail.

        Args:
            words: Any.
        """
        calls.append(words)
        raise ConnectionError("no server")

    tiny.write_questions(tmp_path / "rows.jsonl", tiny.questions(1))
    options = {"model_name_or_path": folders["qwen"], "data": str(tmp_path / "rows.jsonl"), "use_cpu": True}
    text = describe_run(ColdStartConfig(output_dir=str(tmp_path / "run"), tools=[broken, Counter], **options), 1)
    assert 'Tool add with {"amount": 0} returned: 0' in text and "FAILED: Error: no server" in text and len(calls) == 1
