"""Tools with state for each trace: a class as trl's `environment_factory` takes it."""

import inspect
import weakref
from collections.abc import Mapping, Sequence
from functools import partial
from queue import Empty, SimpleQueue
from threading import TIMEOUT_MAX
from typing import Any

from PIL.Image import Image

from rtwi_train.core.errors import InputError
from rtwi_train.core.plugins import Function
from rtwi_train.core.question import Question
from rtwi_train.rollout.threads import TimeLimitError, call_within


class Factory(partial[Any]):
    """Marks a function that makes an instance of such a class, which could otherwise not be told from a tool."""


def is_factory(tool: Function) -> bool:
    return isinstance(tool, Factory) or inspect.isclass(tool.func if isinstance(tool, partial) else tool)


class Pool:
    """As in trl, an instance is made once and reset for each trace that it serves."""

    def __init__(self, factory: Function) -> None:
        self.factory, self.idle = factory, SimpleQueue[Any]()
        try:
            self.idle.put(first := factory())
        except Exception as error:
            raise InputError(f"the tools' class {factory!r} cannot be made without arguments: {error!r}") from error
        self.name = type(first).__name__
        names = [name for name, _ in inspect.getmembers(type(first), inspect.isfunction) if not name.startswith("_")]
        if "reset" not in names:
            raise InputError(f"the tools' class {self.name} needs a method reset(self, **row), which starts each trace")
        self.has_reward = "get_reward" in names
        self.methods = {name: getattr(first, name) for name in names if name not in ("reset", "get_reward")}

    @staticmethod
    def rewards(environments: Sequence[Any], **_: object) -> list[float | None]:
        """The class's `get_reward` as a reward function. An async one runs on the event loop of its tools."""
        return [call_within(TIMEOUT_MAX, instance.get_reward) for instance in environments]


class Lease:
    """One trace's instance. It returns to the pool only when its episode is dropped, so rewards can still ask it."""

    def __init__(self, pool: Pool, timeout: float) -> None:
        try:
            self.instance = pool.idle.get_nowait()
        except Empty:
            self.instance = call_within(timeout, pool.factory)
        self._timeout, self._return = timeout, weakref.finalize(self, pool.idle.put, self.instance)

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        """A finished episode that is sent to another process leaves its instance here."""
        return type(None), ()

    def call(self, method: str, arguments: Mapping[str, object]) -> object:
        try:
            return call_within(self._timeout, partial(getattr(self.instance, method), **arguments))
        except TimeLimitError:
            self._return.detach()  # the call may yet change the instance, so no other trace gets it
            raise

    def reset(self, question: Question, images: Sequence[Image]) -> str:
        """Shows the instance its row. Returns the text that it adds to the prompt."""
        prompt = question.text_messages
        row = {"prompt": prompt, "image": next(iter(images), None), "images": list(images), **question.named_columns}
        row |= question.other_columns
        parameters = inspect.signature(self.instance.reset).parameters
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        text = self.call("reset", {name: value for name, value in row.items() if takes_all or name in parameters})
        if not isinstance(text, str | None):
            raise TypeError(f"reset must return text or None, not {type(text).__name__}. Images go in the data")
        return text or ""
