"""Calling reward functions that were written for trl. docs/rewards.md lists what they are given."""

import asyncio
import inspect
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

import numpy as np
from transformers import TrainerState
from trl.trainer.utils import start_event_loop_in_daemon

from rtwi_train.core.errors import InputError
from rtwi_train.core.plugins import Function, function_name, load_function
from rtwi_train.core.question import Question
from rtwi_train.core.trace import Trace
from rtwi_train.data.images import question_image
from rtwi_train.rollout.environment import Environment
from rtwi_train.rollout.episode import Episode

Row = dict[str, object]
Extras = dict[tuple[str | int, int], Row]  # columns for the table of completions, by qid and idx


class RewardFuncs:
    """Each is called once for all the traces that a rank has sampled."""

    def __init__(self, given: Iterable[str | Function], taken: Iterable[str], questions: Sequence[Question]) -> None:
        self.functions: dict[str, Function] = {}
        for function in map(load_function, given):
            name = function_name(function)
            while name in self.functions or name in taken:  # trl allows two of one name
                name += "_"
            self.functions[name] = function
        self._questions = {question.id: question for question in questions} if self.functions else {}
        self._columns = {name for question in self._questions.values() for name in question.other_columns}
        self._metrics: list[dict[str, float]] = []
        self._extras: Extras = defaultdict(dict)

    def __call__(self, episodes: list[Episode], environment: Environment, state: TrainerState) -> dict[str, np.ndarray]:
        """A value for each trace, by function. NaN stands for None. Async functions run side by side."""
        traces = [episode.trace for episode in episodes]
        if not (traces and self.functions):
            return {}

        def log_extra(column: str, values: Sequence[object]) -> None:
            for trace, value in zip(traces, values, strict=True):
                self._extras[trace.qid, trace.idx][column] = value

        rows = [self._row(trace, environment) for trace in traces]
        keywords = {name: [row[name] for row in rows] for name in rows[0]} | {
            "trainer_state": state,
            "log_extra": log_extra,
            "log_metric": lambda name, value: self._metrics.append({name: value}),
        }
        if instances := [episode.lease.instance for episode in episodes if episode.lease]:
            keywords["environments"] = instances
        results, running, values = {}, {}, {}
        for name, function in self.functions.items():
            signature = inspect.signature(function)
            arguments = keywords | self._images(traces, signature)
            try:
                signature.bind(**arguments)
            except TypeError as error:
                raise InputError(f"reward function {name}: {error}. It is given {', '.join(arguments)}") from None
            with _naming(name):
                results[name] = function(**arguments)
            if inspect.iscoroutine(results[name]):
                running[name] = asyncio.run_coroutine_threadsafe(results[name], self._loop)
        for name, result in results.items():
            with _naming(name):
                values[name] = np.array(running[name].result() if name in running else result, dtype=float)
            if values[name].shape != (len(traces),) or np.isinf(values[name]).any():
                raise InputError(
                    f"reward function {name} must return a finite number or None for each of the {len(traces)} "
                    f"completions, not {values[name].tolist()!r:.200}"
                )
        return values

    def take_logs(self) -> tuple[list[dict[str, float]], Extras]:
        """What the functions have given to `log_metric` and `log_extra` since the last call."""
        logs, self._metrics, self._extras = (self._metrics, self._extras), [], defaultdict(dict)
        return logs

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        """One for the whole run, because async clients stay bound to the loop in which they first ran."""
        _, loop, _ = start_event_loop_in_daemon("reward_funcs")
        return loop

    def _row(self, trace: Trace, environment: Environment) -> Row:
        question, family = trace.asked, environment.family
        prompt: object = question.text_messages
        replies = (family.read_reply(turn.text) for turn in trace.turns if turn.call_spans)
        calls = [call for reply in replies for call in family.read_calls(reply, environment.toolbox.schemas)]
        # One message, since most functions look for the answer in the first, and the rest in the last.
        message: Row = {"role": "assistant", "content": trace.turns[-1].text}
        if calls:
            functions = ({"name": call.name, "arguments": call.arguments} for call in calls)
            message["tool_calls"] = [{"type": "function", "function": function} for function in functions]
        is_text = str(question.other_columns.get("prompt")).strip() == question.question  # trl's standard format
        return {
            **question.named_columns,
            **{name: question.other_columns.get(name) for name in self._columns - {"prompt"}},
            "prompts": question.other_columns["prompt"] if is_text else prompt,
            "completions": message["content"] if is_text else [message],
            "completion_ids": trace.token_ids,
            "traces": trace,
        }

    def _images(self, traces: list[Trace], signature: inspect.Signature) -> Row:
        """They are opened only for a function that names them."""
        if signature.parameters.keys().isdisjoint(("image", "images")):
            return {}
        asked = {trace.qid: self._questions[trace.asked.id] for trace in traces}
        opened = {qid: [question_image(row, at) for at in range(len(row.images))] for qid, row in asked.items()}
        images = [opened[trace.qid] for trace in traces]
        return {"images": images, "image": [of_row[0] if of_row else None for of_row in images]}


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise RuntimeError(f"reward function {name} failed: {error!r}") from error
