"""Turning rows into questions, and collecting what is wrong with them."""

import ast
import base64
import json
import os
import re
from collections import Counter
from dataclasses import dataclass, field
from decimal import Decimal
from itertools import takewhile
from pathlib import Path
from string import ascii_lowercase, ascii_uppercase
from typing import Any

from rtwi_train.core.question import IMAGE_MARKER, ImageSource, Question, WrittenTurn, lettered
from rtwi_train.data.chats import Chat, read_chat
from rtwi_train.data.columns import PLAIN, Columns, is_blank
from rtwi_train.data.images import IMAGE_ERRORS, Encoded, Spool, as_source, image_size, looks_like_image
from rtwi_train.data.tables import Row, Table
from rtwi_train.grading import extract_answer
from rtwi_train.grading.spelling import is_letters, normalise

HEADERS_READ = 10_000  # rows whose images' headers are checked. After them, only those of rows with boxes are
MAX_TEXT_CHARACTERS = 100_000
_BASE64 = re.compile(r"data:[\w/.+-]*;base64,(.*)|([A-Za-z0-9+/\r\n]{64,}=*\s*)", re.DOTALL)
_LEADING_MARKERS = re.compile(rf"(?:{IMAGE_MARKER}\s*)*")
_SPELT_CHAT = re.compile(r"""\[\s*\{\s*["'](?:role|content|from|value)["']""")
_NAMES_OPTIONS = re.compile("option|choice")


@dataclass
class Reading:
    """The questions of a source, and a line for each row that is not among them."""

    questions: dict[str, Question] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    layouts: Counter[str] = field(default_factory=Counter)  # how many questions came in each
    spool: Spool = field(default_factory=Spool)

    def add(self, table: Table, folder: Path, names: Columns) -> None:
        """Image paths start from `folder`."""
        start = str(folder.absolute())
        for place, raw in table:
            try:
                if isinstance(raw, ValueError):
                    raise raw
                row, layout = names.rename(raw)
                position = len(self.questions) + len(self.problems)
                row["id"] = _text("id", row["id"]) if "id" in row else str(position)
                if row["id"] in self.questions:
                    if layout == PLAIN:
                        raise ValueError(f"the id {row['id']!r} is used twice")
                    row["id"] += f"#{position}"  # other trainers do not read ids, and LLaVA's repeat
                # ms-swift and verl start paths from the working directory.
                chat = self._chat(row, [start] if layout == PLAIN else [start, os.getcwd()], names)
                self.questions[row["id"]] = _question(row, chat, layout, names, position < HEADERS_READ)
                self.layouts[layout] += 1
            except ValueError as error:
                self.problems.append(f"{place}: {error}")

    def _chat(self, row: Row, folders: list[str], names: Columns) -> Chat:
        """The row's prompt, images and written turns, from whichever columns hold them."""
        given = [] if names.without_images else _listed(row.get("image", []))
        images = [self._image_source(image, folders) for image in given if image is not None]
        question, written = _messages(row.get("question")), _messages(row.get("messages"))
        chat = Chat([], row.get("question", ""), images, [WrittenTurn(*turn) for turn in row.get("written_turns", ())])
        if question or written:
            opening = question or [{"role": "user", "content": chat.question}]
            read = read_chat([*opening, *written], images, lambda image: self._image_source(image, folders))
            chat = read if question else chat._replace(images=read.images, written_turns=read.written_turns)
        if row.get("earlier_turns"):
            turns = [*as_list("earlier_turns", row["earlier_turns"]), {"role": "user", "content": "?"}]
            chat.earlier_turns[:0] = read_chat(turns, [], Path).earlier_turns
        if "system" in row and not any(turn["role"] == "system" for turn in chat.earlier_turns):
            chat.earlier_turns.insert(0, {"role": "system", "content": _text("system", row["system"])})
        return chat._replace(images=[]) if names.without_images else chat

    def _image_source(self, value: Any, folders: list[str]) -> ImageSource:
        if isinstance(value, dict):  # as `datasets`, verl and OpenAI's messages hold an image
            value = next(filter(None, map(value.get, ("bytes", "path", "image", "url"))), None)
        if not isinstance(value, str | Path):
            source = as_source(value)
            return self.spool.store(source) if isinstance(source, bytes) else source
        text = str(value).strip().removeprefix("file://")
        for folder in folders:
            if len(text) < 4096 and (path := _find_file(text, folder)):
                return path
        if embedded := _BASE64.fullmatch(text):
            return self.spool.store(base64.b64decode(embedded[1] or embedded[2] or ""))
        where = os.path.join(folders[0], text)
        raise ValueError(f"no image file at {where:.300}" + "; addresses are not fetched" * ("://" in text))


def _question(row: Row, chat: Chat, layout: str, names: Columns, read_headers: bool) -> Question:
    earlier, text, images, written = chat
    answers = _answers(row, written, layout, names)
    if images or (layout != PLAIN and IMAGE_MARKER not in str(text)):
        names.found.add("image")
    present = {"image": images, "question": not is_blank(text), "answer": answers}
    if missing := [name for name in names.required if not present[name]]:
        has = [name for name in row if name not in ("id", "other_columns", *missing)]
        raise ValueError(f"no {' and no '.join(missing)}; the row has {', '.join(has) or 'nothing'}")
    options = _options(row, answers[0] if answers else None, names.seen)
    if options and len(answers) > 1:
        raise ValueError('with options, a list of answers is ambiguous; write "A, C" if both must be chosen')
    text, boxes = _text("question", text), as_list("boxes", row["boxes"]) if "boxes" in row else []
    if names.without_images:
        text = text.replace(IMAGE_MARKER, "").strip()
        earlier = [{**turn, "content": turn["content"].replace(IMAGE_MARKER, "")} for turn in earlier]
    elif text.startswith(IMAGE_MARKER) and all(turn["role"] == "system" for turn in earlier):
        rest = _LEADING_MARKERS.sub("", text, count=1)  # images come first anyway
        text = rest if rest and text.count(IMAGE_MARKER) == len(images) and IMAGE_MARKER not in rest else text
    sizes = [_checked_size(image, read_headers or bool(boxes)) for image in images]
    answer = ""
    if answers:
        answer = _choice(answers[0], options, names.answer_kind) if options else _text("answer", answers[0])
    question = Question(
        id=row["id"],
        image=tuple(images) if len(images) > 1 else next(iter(images), None),
        question=text,
        answer=answer,
        options=[_text("an option", option) for option in options],
        category=_text("category", row["category"]) if "category" in row else None,
        boxes=_boxes(boxes, sizes[0] if sizes else None) if boxes else [],
        free_text=_switch("free_text", row["free_text"]) if "free_text" in row else None,
        cluster=_text("cluster", row["cluster"]) if "cluster" in row else None,
        other_answers=tuple(_text("an answer", answer) for answer in answers[1:]),
        earlier_turns=tuple(earlier),
        written_turns=tuple(written),
        other_columns=row["other_columns"],
    )
    if earlier or IMAGE_MARKER in question.text:
        question.check_markers()
    return question


def _answers(row: Row, written: list[WrittenTurn], layout: str, names: Columns) -> list[Any]:
    """The accepted answers, the commonest first. Without a column for them, the one that the written turns end on."""
    given = row.get("answer", [])
    if "answer" not in row and written and written[-1].reply and not written[-1].calls:
        given, layout = written[-1].reply, "written"
        names.found.add("answer")
    elif isinstance(given, str) and given == row.get("answers"):  # a table's cell
        given = _listed(given)
    answers = given if isinstance(given, list) else [given]
    answers = [item.get("answer") if isinstance(item, dict) else item for item in answers]  # as VQAv2 has them
    if layout != PLAIN:  # other trainers keep the answer in the markup that their rewards look for
        answers = [(isinstance(item, str) and extract_answer(item)) or item for item in answers]
    if len(answers) > 1:
        answers = [item for item in answers if not is_blank(item)]
        answers.sort(key=answers.copy().count, reverse=True)
    return answers + _listed(row["other_answers"]) if answers and "other_answers" in row else answers


def _listed(value: Any) -> list[Any]:
    """A list, a cell that spells one, or else a single item."""
    if isinstance(value, str) and value.startswith(('["', "['", "[{", "[]")):
        return as_list("this cell", value)
    return list(value) if isinstance(value, list | tuple) else [value]


def _messages(value: Any) -> list[Any]:
    """The value as a conversation; empty if it is something else."""
    if isinstance(value, str) and _SPELT_CHAT.match(value):
        return as_list("a conversation", value)
    return value if isinstance(value, list) and value and isinstance(value[0], dict) else []


def _checked_size(image: ImageSource, read_header: bool) -> tuple[int, int] | None:
    try:
        if (callable(image) and not isinstance(image, Encoded)) or (not read_header and looks_like_image(image)):
            return None
        return image_size(image)
    except IMAGE_ERRORS as error:
        raise ValueError(f"cannot read the image: {error}") from None


def _find_file(text: str, folder: str) -> Path | None:
    parts = text.replace("\\", "/")
    ends = [parts]
    if parts[1:3] == ":/":  # from a Windows drive: the longest end of it that is beside the file
        ends = [parts.split("/", start)[-1] for start in range(1, parts.count("/") + 1)]
    for end in ends:
        if os.path.isfile(path := os.path.join(folder, end)):  # unlike Path.is_file, it accepts names that are too long
            return Path(path)
    return None


def _text(name: str, value: Any) -> str:
    if not isinstance(value, str | int | float | Decimal) or is_blank(value):
        raise ValueError(f"{name} must be text or a number, not {value!r:.60}")
    if len(text := str(value).strip()) > MAX_TEXT_CHARACTERS:
        raise ValueError(f"{name} is longer than {MAX_TEXT_CHARACTERS:,} characters")
    return text


def _switch(name: str, value: Any) -> bool:
    if (word := str(value).strip().lower()) not in ("true", "false"):
        raise ValueError(f"{name} must be true or false, not {value!r:.60}")
    return word == "true"


def as_list(name: str, value: Any) -> list[Any]:
    """A list, or a cell that spells one as JSON or as Python prints it."""
    if isinstance(value, str) and len(value) <= MAX_TEXT_CHARACTERS:
        for read in (lambda text: json.loads(text, parse_float=Decimal), _python_list):
            try:
                value = read(value.strip())
                break
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    if not isinstance(value, list | tuple):
        raise ValueError(f"{name} must be a list in square brackets, not {value!r:.60}")
    return list(value)


def _python_list(text: str) -> Any:
    if re.search(r"""['"]\s+['"]""", text):  # as NumPy prints arrays; Python would join the items into one
        raise ValueError
    return ast.literal_eval(text)  # literals only: nothing is run


def _options(row: Row, answer: object, columns: set[str]) -> list[Any]:
    """From `options` or `choices`, or else from columns named A, B, C and so on."""
    if given := [name for name in ("options", "choices") if name in row]:
        options = as_list(given[0], row[given[0]])
    else:
        count = len(list(takewhile(columns.__contains__, ascii_lowercase)))
        letters = "".join(filter(row.__contains__, ascii_lowercase[: max(count + 2, 7)]))  # h, x or y is no option
        if not ascii_lowercase.startswith(letters) and (count or len(letters) > 1):
            raise ValueError(
                f"its option columns {', '.join(letters.upper())} have a gap. Fill it (pandas saves an option None as "
                "an empty cell), or move the options left and correct the answer's letter"
            )
        options = [row[letter] for letter in letters if count]
    unread = [name for name in row if _NAMES_OPTIONS.search(name)] if not options and not given else []
    if unread and (answer is None or is_letters(normalise(str(answer)))):
        raise ValueError(
            f"its options seem to be in {', '.join(unread)}. Map a list with --columns options=NAME, "
            "or name the columns A, B, C"
        )
    if len(options) > len(ascii_uppercase):
        raise ValueError(f"options must be a list of at most {len(ascii_uppercase)} texts")
    return options


def _choice(given: Any, options: list[Any], kind: str) -> str:
    """The answer among options. One that can name two of them needs a `kind`, and becomes `letter. text`."""
    answer = _text("answer", given)
    if kind != "answer_index" and _is_plain_letter(answer, options):
        return answer
    texts = lettered(_text("an option", option) for option in options)
    by_index = {str(index): letter for index, letter in enumerate(texts)}.get(answer)
    if kind == "answer_index":
        if not by_index:
            raise ValueError(f"the answer {answer!r} is not an index from 0 to {len(options) - 1}")
        return f"{by_index}. {texts[by_index]}"
    key = normalise(answer, list(texts.values()))
    if not set(key.split(",")) <= texts.keys():
        raise ValueError(f"the answer {answer!r} is neither the letter nor the text of one of {len(options)} options")
    meanings = {}
    if normalise(answer) == key:  # a letter, which may also be another option's text
        alike = [letter for letter, text in texts.items() if len(key) == 1 and normalise(text) == key]
        meanings = {"answer_letter": key, "answer_text": alike[0] if alike and key not in alike else key}
    elif by_index and type(given) is int and isinstance(options[0], str):
        meanings = {"answer_text": key, "answer_index": by_index}
    if len(set(meanings.values())) < 2:
        return answer
    if kind not in meanings:
        ways = " or ".join(f"{name}=answer for {key}. {texts[key]:.40}" for name, key in meanings.items())
        raise ValueError(f"the answer {answer!r} is ambiguous. Write both letter and text, or give --columns {ways}")
    return f"{meanings[kind]}. {texts[meanings[kind]]}"


def _is_plain_letter(answer: str, options: list[Any]) -> bool:
    """The commonest case, which needs no parsing: an option's letter, which no option's text spells."""
    joined = " ".join(map(str, options)).upper()
    return answer in lettered(options) and joined.isascii() and not re.search(f"(?<![A-Z]){answer}(?![A-Z])", joined)


def _boxes(boxes: list[Any], size: tuple[int, int] | None) -> list[list[float]]:
    if len(boxes) == 4 and not any(isinstance(value, list | tuple) for value in boxes):
        boxes = [boxes]
    try:
        if not all(isinstance(box, list | tuple) and len(box) == 4 for box in boxes):
            raise TypeError
        numbers = [[int(n) if n == int(n) else n for n in map(float, box)] for box in boxes]
    except (TypeError, ValueError, OverflowError):
        raise ValueError(f"boxes must be a list of [x1, y1, x2, y2] in numbers, not {boxes!r:.60}") from None
    for box in numbers:
        x1, y1, x2, y2 = box
        if not (x1 + 1 <= x2 and y1 + 1 <= y2):
            raise ValueError(f"the box {box} is under a pixel wide or high; boxes are x1, y1, x2, y2 in pixels")
        if size and not (x2 > 0 and y2 > 0 and x1 < size[0] and y1 < size[1]):
            raise ValueError(f"the box {box} lies outside the {size[0]} x {size[1]} image")
    return numbers
