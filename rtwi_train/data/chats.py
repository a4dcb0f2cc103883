"""Reading the conversations that other trainers store: a prompt, and perhaps the written turns that answer it."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rtwi_train.core.question import IMAGE_MARKER, ZOOM_TOOL, ImageSource, WrittenTurn
from rtwi_train.data.images import image_size
from rtwi_train.data.tables import Row, as_floats

_ROLES = {
    **{role: role for role in ("system", "user", "assistant", "tool")},
    **{"developer": "system", "human": "user", "gpt": "assistant", "model": "assistant"},
    **{"tool_call": "call", "function_call": "call", "tool_response": "tool", "observation": "tool"},
}
_TAGGED_CALL = re.compile(r"<(tool_call|grounding)>(.*?)</\1>", re.DOTALL)
_OTHER_ZOOM_TOOLS = re.compile(r'<grounding>|"crop_image')  # Mini-o3's and Pixel-Reasoner's


class Chat(NamedTuple):
    earlier_turns: list[dict[str, str]]
    question: str
    images: list[ImageSource]  # of the two above
    written_turns: list[WrittenTurn]


def read_chat(messages: Sequence[Any], images: list[ImageSource], find_image: Callable[[Any], ImageSource]) -> Chat:
    """The question is the last user message that is no tool result. `images` are the row's, crops included."""
    inline: list[Any] = []
    turns: list[Row] = []
    for message in messages:
        turn, last = _turn(message, inline), turns[-1] if turns else {}
        if turn["role"] == "user" and last.get("calls"):
            turn["role"] = "tool"
        if turn["role"] == last.get("role") == "assistant":
            turns[-1] = {name: last[name] + turn[name] for name in turn} | {"role": "assistant"}
        else:
            turns.append(turn)
    images = list(map(find_image, inline)) or images
    end = max((number for number, turn in enumerate(turns, 1) if turn["role"] == "user"), default=0)
    if any(turn["calls"] for turn in turns[:end]):
        raise ValueError("tool calls can only follow the last question")
    asked, shown = (sum(turn["content"].count(IMAGE_MARKER) for turn in part) for part in (turns[:end], turns[end:]))
    # A row need not hold its crops, since they can be made again.
    count = len(images) - shown if len(images) >= max(asked, 1) + shown else len(images)
    prompt = [
        {"role": turn["role"], "content": turn["content"]}
        for turn in turns[:end]
        if turn["content"] and not (turn["role"] == "system" and _OTHER_ZOOM_TOOLS.search(turn["content"]))
    ]
    question = prompt.pop()["content"] if end and turns[end - 1]["content"] else ""
    return Chat(prompt, question, images[:count], _written_turns(turns[end:], images, count))


def _turn(message: Any, inline: list[Any]) -> Row:
    """A message's text, with a marker for each image. Images that it names itself are added to `inline`."""
    speaker = isinstance(message, dict) and (message.get("role") or message.get("from"))
    if not (role := _ROLES.get(str(speaker).strip().lower())):
        raise ValueError(f"a message needs a role, of {', '.join(_ROLES)}; this is {message!r:.80}")
    content, text, reasoning, calls = message.get("content", message.get("value")), "", "", []
    for part in content if isinstance(content, list) else [content]:
        if not isinstance(part, dict):
            text += "" if part is None else str(part)
        elif (image := part.get("image") or part.get("image_url") or part.get("path")) or part.get("type") == "image":
            inline += [image] if image else []
            text += IMAGE_MARKER
        elif isinstance(part.get("text"), str):
            text += part["text"]
        else:
            raise ValueError(f"a message can hold only text and images, not {part!r:.80}")
    if role == "call":
        role, text = "assistant", f"<tool_call>{text}</tool_call>"
    if role == "assistant":
        reasoning, _, text = text.rpartition("</think>")
        reasoning = message.get("reasoning_content") or message.get("thinking") or reasoning.replace("<think>", "")
        given = [*(_json(match[2]) for match in _TAGGED_CALL.finditer(text)), message.get("tool_calls") or []]
        calls = [call for item in map(_json, given) for call in (item if isinstance(item, list) else [item])]
        text = _TAGGED_CALL.sub("", text)
    return {"role": role, "reasoning": str(reasoning).strip(), "content": text.strip(), "calls": calls}


def _json(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else as_floats(value)
    except (ValueError, RecursionError):
        raise ValueError(f"a tool call is not JSON: {value!r:.80}") from None


def _written_turns(turns: list[Row], images: list[ImageSource], count: int) -> list[WrittenTurn]:
    """`count` of the images are the question's, and any others are results."""
    written: list[WrittenTurn] = []
    unused = images[count:]
    for turn in turns:
        if turn["role"] == "assistant":
            calls = [_call(call, images) for call in turn["calls"]]
            written.append(WrittenTurn(turn["reasoning"], turn["content"], calls, []))
        elif turn["role"] != "tool" or not written or not written[-1].calls:
            raise ValueError(f"a {turn['role']} message is out of place: {turn['content']!r:.60}")
        else:
            for part in filter(str.strip, re.split(f"({IMAGE_MARKER})", turn["content"])):
                written[-1].results.append(part if part != IMAGE_MARKER else {"image": unused and unused.pop(0)})
    return written


def _call(call: Any, images: list[ImageSource]) -> tuple[str, Row]:
    """Its name and arguments. Other trainers' zooms become ours, with boxes from 0 to 1000."""
    try:
        call = call.get("function") or call
        name, given = call.get("name"), _json(call.get("arguments") or {})
        arguments = {key: value for key, value in given.items() if value is not None}  # Arrow fills in other calls'
        scale: Sequence[float] = (1, 1)
        if name is None:  # Mini-o3
            source = call.get("source", "original_image")
            index = 0 if source == "original_image" else int(source.removeprefix("observation_"))
            arguments, scale = {"bbox_2d": call["bbox_2d"], "img_idx": index}, (1000, 1000)
        elif name in ("crop_image", "crop_image_normalized"):  # Pixel-Reasoner: from 0 to 1, or else in pixels
            box, index = arguments["bbox_2d"], int(arguments.get("target_image", 1)) - 1
            size = (1, 1) if max(box) <= 1 else image_size(images[index])
            arguments = {"bbox_2d": [min(n, side) for n, side in zip(box, size * 2, strict=True)], "img_idx": index}
            scale = [1000 / side for side in size]
        elif name != ZOOM_TOOL:
            return name, arguments
        x1, y1, x2, y2 = box = [round(n * scale[at % 2]) for at, n in enumerate(arguments["bbox_2d"])]
    except (AttributeError, LookupError, TypeError, ValueError, OverflowError):
        raise ValueError(f"cannot read the tool call {call!r:.120}") from None
    if not (0 <= x1 < x2 <= 1000 and 0 <= y1 < y2 <= 1000) or max(box) == 1:
        raise ValueError(f"the zoom {call!r:.120} needs a box x1, y1, x2, y2 on a scale from 0 to 1000")
    return ZOOM_TOOL, {**arguments, "bbox_2d": box}
