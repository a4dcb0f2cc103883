"""Describing tools to the model, and running its calls."""

import inspect
import json
import logging
from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from PIL.Image import Image, fromarray
from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

from rtwi_train.core.errors import InputError
from rtwi_train.core.plugins import Function, named_functions
from rtwi_train.core.question import ZOOM_TOOL, Question
from rtwi_train.data.images import load_image
from rtwi_train.models.families.base import Call, Schema
from rtwi_train.rollout.stateful import Lease, Pool, is_factory
from rtwi_train.rollout.threads import TimeLimitError, call_within
from rtwi_train.rollout.zoom import View, image_zoom_in_tool, zoom_by_pixels, zoom_first_by_pixels

MAX_CALLS_A_TURN = 8
MAX_ERROR_CHARACTERS = 200
IMAGES = "images"  # a parameter of this name gets the conversation's images, and is hidden from the model

_log = logging.getLogger(__name__)


class Failure(NamedTuple):
    """A call that gave no result. The model reads the message."""

    message: str

    def __str__(self) -> str:
        return f"Error: {self.message}"


Result = View | str | Failure


class Caller(NamedTuple):
    """What a trace's calls may see."""

    question: Question
    images: list[View]
    timeout: float  # in seconds, for each call of a user's tool
    lease: Lease | None = None


class Toolbox:
    """The zoom tool and the user's: functions, and the methods of at most one class with state."""

    def __init__(self, user_tools: Iterable[str | Function] = (), boxes_in_pixels: bool = False) -> None:
        given = named_functions(user_tools).values()
        factories = [tool for tool in given if is_factory(tool)]
        if len(factories) > 1:
            raise InputError("tools may hold only one class; put all the methods that need state into it")
        self.pool = Pool(factories[0]) if factories else None
        self._methods = self.pool.methods if self.pool else {}
        self.user_tools = named_functions([*(tool for tool in given if not is_factory(tool)), *self._methods.values()])
        self._user_schemas = [_schema(name, tool) for name, tool in self.user_tools.items()]
        self._zoom: Function = zoom_by_pixels if boxes_in_pixels else image_zoom_in_tool
        self.has_zoom = ZOOM_TOOL not in self.user_tools  # the built-in one. It may be turned off before first use
        self._reported: set[str] = set()

    @property
    def names(self) -> list[str]:
        return list(self._tools)

    @cached_property
    def schemas(self) -> list[Schema]:
        """Of all that the tools take, whatever the prompt says."""
        return self.described(None, several_images=True)

    def described(self, zoom_schema: Schema | None, several_images: bool) -> list[Schema]:
        """The schemas that the prompt shows. `zoom_schema` replaces our words, and changes nothing about the zoom."""
        # DeepEyes' models know a zoom without img_idx, so they hear of it only when a question has several images.
        zoom = zoom_first_by_pixels if self._zoom is zoom_by_pixels and not several_images else self._zoom
        return [zoom_schema or _schema(ZOOM_TOOL, zoom)] * self.has_zoom + self._user_schemas

    def is_users(self, call: Call) -> bool:
        return isinstance(call.name, str) and call.name in self.user_tools

    def run(self, calls: list[Call], caller: Caller) -> list[Result]:
        """The results of a turn's calls. A call may name an image that an earlier call of the turn returned."""
        results: list[Result] = []
        for call in calls[:MAX_CALLS_A_TURN]:
            images = caller.images + [result for result in results if isinstance(result, View)]
            try:
                results += self._run(call, caller._replace(images=images))
            except Exception as error:  # the arguments come from a model, so any failure may be the call's
                results.append(Failure(str(error)[:MAX_ERROR_CHARACTERS] or type(error).__name__))
        if len(calls) > MAX_CALLS_A_TURN:
            results.append(Failure(f"only the first {MAX_CALLS_A_TURN} calls of a turn are run"))
        return results

    @cached_property
    def _tools(self) -> dict[str, Function]:
        return ({ZOOM_TOOL: self._zoom} if self.has_zoom else {}) | self.user_tools

    @cached_property
    def _signatures(self) -> dict[str, inspect.Signature]:
        return {name: inspect.signature(tool, eval_str=True) for name, tool in self._tools.items()}

    def _run(self, call: Call, caller: Caller) -> list[View | str]:
        if not isinstance(call.name, str) or not isinstance(call.arguments, dict):
            raise ValueError("a call needs a name, and arguments in valid JSON")
        if call.name not in self._tools:
            raise ValueError(f"unknown tool; use {', '.join(self._tools) or 'none'}")
        signature, tool = self._signatures[call.name], self._tools[call.name]
        hidden = {name: caller.images if name == IMAGES else caller.question for name in _hidden(signature)}
        arguments = call.arguments | hidden
        signature.bind(**arguments)  # its errors do not mention Python's names
        if not self.is_users(call):
            return [tool(**arguments)]
        try:
            if caller.lease and call.name in self._methods:
                result = caller.lease.call(call.name, arguments)
            else:
                result = call_within(caller.timeout, partial(tool, **arguments))
            if isinstance(result, Iterator):  # a generator does its work only now
                result = call_within(caller.timeout, partial(list, result))
            return _shown(result)
        except Exception as error:
            if not isinstance(error, ValueError) and call.name not in self._reported:
                self._reported.add(call.name)
                cause = "ran past tool_timeout" if isinstance(error, TimeLimitError) else "raised an error"
                _log.exception("The tool %s %s, which the model gets as its result", call.name, cause)
            raise


def _shown(result: object) -> list[View | str]:
    """An image or a text stays as it is, a sequence with images is shown part by part, and other data as JSON."""
    if isinstance(result, list) and result and all(map(_is_content_block, result)):
        return [shown for block in result for shown in _shown(block[block["type"]])]
    if isinstance(result, tuple | list) and any(map(_is_image, result)):
        return [shown for part in result for shown in _shown(part)]
    if not _is_image(result):
        return [result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=_as_json)]
    if isinstance(result, View):
        return [result]
    image = load_image(result if isinstance(result, Image) else fromarray(np.asarray(result)))
    if not image.width or not image.height:
        raise ValueError("the image is empty")
    return [View.whole(image)]


def _is_content_block(value: object) -> bool:
    """As in chat templates and trl: {"type": "text", "text": ...} or {"type": "image", "image": ...}."""
    match value:
        case {"type": "image", "image": image}:
            return _is_image(image)
        case {"type": "text", "text": str(), **more}:
            return not more  # with more keys, it is the tool's own data
    return False


def _is_image(value: object) -> bool:
    is_pixels = isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.ndim > 1
    return is_pixels or isinstance(value, Image | View)


def _as_json(value: object) -> object:
    if hasattr(value, "tolist"):  # arrays and tensors
        return value.tolist()
    if isinstance(value, bytes) or type(value).__str__ is object.__str__:  # it would print as Python's repr
        raise TypeError(f"a tool must return text, images or JSON data, not {type(value).__name__}")
    return str(value)


def _hidden(signature: inspect.Signature) -> list[str]:
    """The parameters that the model does not fill in."""
    return [name for name, item in signature.parameters.items() if name == IMAGES or item.annotation is Question]


def _schema(name: str, tool: Function) -> Schema:
    def described() -> None: ...

    signature = inspect.signature(tool, eval_str=True)
    shown = [item for item in signature.parameters.values() if item.name not in _hidden(signature)]
    described.__name__, described.__doc__ = name, tool.__doc__
    described.__annotations__ = {item.name: item.annotation for item in shown if item.annotation is not item.empty}
    described.__signature__ = inspect.Signature(shown)  # type: ignore[attr-defined]
    try:
        return get_json_schema(described)
    except (DocstringParsingException, TypeHintParsingException) as error:
        raise InputError(f"the tool {name} needs type hints and a docstring with an Args section: {error}") from None
