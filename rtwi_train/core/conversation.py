"""The settings that word a conversation. A template is text with one placeholder, and is never evaluated."""

import ast
import json
from importlib.metadata import PackageNotFoundError, distribution
from typing import Any

from rtwi_train.core.question import IMAGE_MARKER, ZOOM_TOOL

QUESTION, OPTIONS = "{question}", "{options}"
ZOOM_DEFAULTS = {"label": "detail", "img_idx": 0}  # all that a zoom takes besides bbox_2d

Schema = dict[str, Any]  # a tool's JSON schema


def checked_template(placeholder: str, template: str) -> str:
    if [name for name in (QUESTION, OPTIONS, IMAGE_MARKER) for _ in range(template.count(name))] != [placeholder]:
        raise ValueError(
            f"it must hold {placeholder} once, and no other placeholder. Images come first, and {QUESTION} includes "
            f"the options, which options_template words around {OPTIONS}"
        )
    return template


def read_zoom_schema(given: object) -> Schema:
    """As chat templates take it, from `qwen-agent`, a mapping or its JSON. The function alone will do."""
    given = _qwen_agent_zoom() if given == "qwen-agent" else given
    try:
        read = json.loads(given if isinstance(given, str) else json.dumps(given))
    except (json.JSONDecodeError, TypeError) as error:
        raise ValueError(f"it is neither qwen-agent nor a schema in JSON ({error})") from None
    schema = read if isinstance(read, dict) and "function" in read else {"type": "function", "function": read}
    match schema["function"]:
        case {"name": name, "parameters": {"properties": {"bbox_2d": _, **others}}}:
            if name == ZOOM_TOOL and others.keys() <= ZOOM_DEFAULTS.keys():
                return schema
    raise ValueError(f"it must describe {ZOOM_TOOL}, with the parameter bbox_2d and at most label and img_idx besides")


def _qwen_agent_zoom() -> Schema:
    """Read from the package's source: importing it would replace the handlers of SIGINT and SIGTERM."""
    try:
        path = distribution("qwen-agent").locate_file("qwen_agent/tools/image_zoom_in_qwen3vl.py")
        source = ast.parse(path.read_text())
    except (PackageNotFoundError, FileNotFoundError):
        raise ValueError("it needs the extra of that name: pip install -e '.[qwen-agent]'") from None
    [tool] = (node for node in source.body if isinstance(node, ast.ClassDef))
    values = {ast.unparse(node.targets[0]): node.value for node in tool.body if isinstance(node, ast.Assign)}
    return {"name": ZOOM_TOOL, **{name: ast.literal_eval(values[name]) for name in ("description", "parameters")}}


def as_described(arguments: dict[str, object], schema: Schema) -> dict[str, object]:
    """The same zoom, with the arguments that a schema requires, and without those that it lacks and that do nothing."""
    parameters = schema["function"]["parameters"]
    given = {name: value for name, value in ZOOM_DEFAULTS.items() if name in parameters.get("required", ())} | arguments
    needed = [*parameters["properties"], "img_idx"] if given.get("img_idx") else parameters["properties"]
    return {name: given[name] for name in needed if name in given}
