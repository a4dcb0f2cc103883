"""Describing tools to the model, and running its calls."""

import asyncio
import inspect
import json
import logging
from collections.abc import Iterable, Iterator
from functools import cache
from threading import Thread
from typing import NamedTuple

import numpy as np
from PIL.Image import Image, fromarray
from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

from rtwi_train.core.errors import InputError
from rtwi_train.core.plugins import Function, named_functions
from rtwi_train.data.images import load_image
from rtwi_train.models.families.base import Call, Schema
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


class Toolbox:
    """The zoom tool and the user's."""

    def __init__(self, user_tools: Iterable[str | Function] = (), boxes_in_pixels: bool = False) -> None:
        self._tools = named_functions([image_zoom_in_tool, *user_tools])
        if boxes_in_pixels:
            self._tools[image_zoom_in_tool.__name__] = zoom_by_pixels
        self._reported: set[str] = set()
        self.names = list(self._tools)
        self.schemas = [_schema(name, tool) for name, tool in self._tools.items()]
        # DeepEyes' models know a zoom without img_idx, so they are told of it only when a question has several images.
        first = [_schema(self.names[0], zoom_first_by_pixels)] if boxes_in_pixels else self.schemas[:1]
        self.schemas_for_one_image = first + self.schemas[1:]
        self._signatures = {name: inspect.signature(tool) for name, tool in self._tools.items()}

    def run(self, calls: list[Call], images: list[View]) -> list[Result]:
        """The results of a turn's calls. A call may name an image that an earlier call of the turn returned."""
        results: list[Result] = []
        for call in calls[:MAX_CALLS_A_TURN]:
            try:
                results += self._run(call, images + [result for result in results if isinstance(result, View)])
            except Exception as error:  # the arguments come from a model, so any failure may be the call's
                results.append(Failure(str(error)[:MAX_ERROR_CHARACTERS] or type(error).__name__))
        if len(calls) > MAX_CALLS_A_TURN:
            results.append(Failure(f"only the first {MAX_CALLS_A_TURN} calls of a turn are run"))
        return results

    def _run(self, call: Call, images: list[View]) -> list[View | str]:
        if not isinstance(call.name, str) or not isinstance(call.arguments, dict):
            raise ValueError("a call needs a name, and arguments in valid JSON")
        if call.name not in self._tools:
            raise ValueError(f"unknown tool; use {', '.join(self._tools)}")
        signature = self._signatures[call.name]
        arguments = {**call.arguments, IMAGES: images} if IMAGES in signature.parameters else call.arguments
        signature.bind(**arguments)  # its errors do not mention Python's names
        try:
            result = self._tools[call.name](**arguments)
            if inspect.iscoroutine(result):
                result = asyncio.run_coroutine_threadsafe(result, _event_loop()).result()
            return _shown(result)
        except Exception as error:
            if not isinstance(error, ValueError) and call.name not in self._reported:
                self._reported.add(call.name)
                _log.exception("The tool %s raised an error, which the model gets as its result", call.name)
            raise


def _shown(result: object) -> list[View | str]:
    """An image or a text stays as it is, a sequence with images is shown part by part, and other data as JSON."""
    if isinstance(result, Iterator):
        result = list(result)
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


def _is_image(value: object) -> bool:
    is_pixels = isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.ndim > 1
    return is_pixels or isinstance(value, Image | View)


def _as_json(value: object) -> object:
    if hasattr(value, "tolist"):  # arrays and tensors
        return value.tolist()
    if isinstance(value, bytes) or type(value).__str__ is object.__str__:  # it would print as Python's repr
        raise TypeError(f"a tool must return text, images or JSON data, not {type(value).__name__}")
    return str(value)


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for the whole process, so that an async tool can keep its connections between calls."""
    loop = asyncio.new_event_loop()
    Thread(target=loop.run_forever, daemon=True).start()
    return loop


def _schema(name: str, tool: Function) -> Schema:
    def described() -> None: ...

    shown = [parameter for parameter in inspect.signature(tool).parameters.values() if parameter.name != IMAGES]
    hints = inspect.get_annotations(tool, eval_str=True)
    described.__name__, described.__doc__ = name, tool.__doc__
    described.__annotations__ = {key: hint for key, hint in hints.items() if key not in (IMAGES, "return")}
    described.__signature__ = inspect.Signature(shown)  # type: ignore[attr-defined]
    try:
        return get_json_schema(described)
    except (DocstringParsingException, TypeHintParsingException) as error:
        raise InputError(f"the tool {name} needs type hints and a docstring with an Args section: {error}") from None
