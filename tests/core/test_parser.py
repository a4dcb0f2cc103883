from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pytest
from pydantic import PositiveInt

from rtwi_train import InputError
from rtwi_train.core.options import option, options_of
from rtwi_train.core.parser import Parser
from rtwi_train.core.sampling import SamplerOptions, Sampling
from rtwi_train.core.settings import Settings
from rtwi_train.rtwi.voting import VoteOptions


@dataclass
class Example:
    max_steps: PositiveInt = option(1, "")
    rate: float | None = option(0.5, "")
    name: str = option("", "")
    use_it: bool = option(True, "")
    fast: bool = option(False, "")
    words: Sequence[str] = option((), "")
    keywords: dict | None = option(None, "")


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def parse(text, *arguments):
    Path("a.yaml").write_text(text)
    return Parser("try", "").parse(Example, arguments or ["a.yaml"], {"": [*options_of(Example).values()]})[0]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        *((line, Example(3)) for line in ("--max_steps 3", "--max-steps=3", "--max_steps 2 --max-steps 3")),
        *((line, Example(use_it=False)) for line in ("--no_use_it", "--no-use-it", "--use_it False", "--use-it=0")),
        *((line, Example(fast=True)) for line in ("--fast", "--fast yes", "--fast --use_it")),
        *((line, Example(7, words=["b", "c"])) for line in ("a.yaml --words b c", "--words b c --config=a.yaml")),
    ],
)
def test_spellings_on_the_command_line(arguments, expected):
    assert parse("max_steps: 7\nwords: [a]", *arguments.split()) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("rate: 1e-5\nmax_steps: 010", Example(10, 0.00001)),
        ("name: no\nuse_it: no\nfast: On", Example(name="no", use_it=False, fast=True)),
        ("name: 1.10\nwords: [2024-01-02, 007]", Example(name="1.10", words=["2024-01-02", "007"])),
        ("words: a b\nmax-steps: 1_000", Example(1000, words=["a b"])),
        ("rate: null\nmax_steps:", Example(rate=None)),
        ("keywords: {a: 1e-6, b: 2, c: false}", Example(keywords={"a": 0.000001, "b": 2, "c": False})),
        ('{"max_steps": 4, "fast": true}', Example(4, fast=True)),
    ],
)
def test_spellings_in_a_file(text, expected):
    assert parse(text) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("fast: true\nmax_steps: yes", "a.yaml, line 2: max_steps must be a whole number, not 'yes'"),
        ("rate: 0,5", "a.yaml, line 1: rate must be a number, not '0,5'"),
        ("rate: nan", "a.yaml, line 1: rate must be a finite number, not 'nan'"),
        ("words: [a, [b]]", "a.yaml, line 1: words must be text, not ['b']"),
        ("rate: 1\nrate: 2", "a.yaml: rate is set twice, the second time on line 2"),
        ("max_step: 1", "a.yaml, line 1: unknown key 'max_step'; did you mean max_steps?"),
        ("name: !!python/name:os.getcwd ''", "a.yaml: not valid YAML"),
        ("extends: b.yaml", "a.yaml, line 1: extends must name one file, relative to ./, not 'b.yaml'"),
        ("extends: a.yaml", "a.yaml, line 1: extends a.yaml makes a circle"),
    ],
)
def test_an_error_names_the_place_the_key_the_value_and_the_cause(text, message):
    with pytest.raises(InputError) as caught:
        parse(text)
    assert str(caught.value).startswith(message)


def test_a_file_extends_others_relative_to_itself():
    Path("base").mkdir()
    Path("base/b.yaml").write_text("extends: c.yaml\nname: b\nmax_steps: 2")
    Path("base/c.yaml").write_text("name: c\nfast: true\nrate: 3\nwords: [c]")
    assert parse("extends: base/b.yaml\nmax_steps: 3\nwords:", "a.yaml", "--rate", "4") == Example(3, 4, "b", fast=True)
    Path("base/c.yaml").write_text("rate: high")
    with pytest.raises(InputError, match=r"^base/c\.yaml, line 1: rate"):
        parse("extends: base/b.yaml")


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        (Settings, "max_turns", True),
        (Settings, "system_prompt", 3),
        (Sampling, "temperature", float("inf")),
        (Sampling, "top_k", 2.5),
        (SamplerOptions, "batch_size", 0),
        (SamplerOptions, "tools", "mine:tool"),
        (SamplerOptions, "dtype", "int8"),
        (VoteOptions, "alpha", float("nan")),
        (VoteOptions, "mode", "live"),
    ],
)
def test_shared_options_are_checked_from_python_too(kind, name, value):
    with pytest.raises(InputError, match=f"^{name} must be"):
        kind(**{name: value})
