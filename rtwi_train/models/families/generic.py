"""Any vision-language model of transformers. All that we know of it comes from its processor and chat template."""

import re
from collections.abc import Sequence
from contextlib import suppress

from jinja2 import TemplateError
from PIL.Image import Image, Resampling, new
from transformers import GenerationConfig, PreTrainedConfig
from trl.chat_template_utils import add_response_schema

from rtwi_train.core.errors import InputError
from rtwi_train.models.families.base import (
    IMAGE_PART,
    REPLY,
    ZOOM_TOOL,
    Call,
    Family,
    Message,
    Processor,
    Schema,
    fit_grid,
    message,
    text_part,
)
from rtwi_train.models.segment import Picture

MIN_SIDE, MAX_ASPECT_RATIO = 32, 100  # processors refuse images that are smaller than a patch, or very thin


class GenericFamily(Family):
    """With our one-line calls."""

    def __init__(self, config: PreTrainedConfig, processor: Processor) -> None:
        super().__init__(config, processor)
        self.name = config.model_type
        self.stop_ids |= _end_ids(config)
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        sample = self.process([new("RGB", (64, 64))])
        if unknown := [name for name in sample if name.endswith("attention_mask") and "cross" in name]:
            raise InputError(f"it sees images through cross-attention ({unknown[0]}), not as tokens of the text")
        without, shown = (self._render([message("user", *parts, text_part("?"))]) for parts in ([], [IMAGE_PART]))
        around_images = set(self.tokens.special_in(shown + self.tokens.decode(sample["input_ids"][0].tolist())))
        self.placeholders = around_images.union(processor.all_special_multimodal_tokens)
        self.placeholders -= set(self.tokens.special_in(without))
        unwritten = self.stop_ids.union(self.banned_ids)
        self.markup = [text for text, number in self.tokens.special.items() if number not in unwritten]
        self.prompt_template("", [])
        self.observation([self.blank_picture(), ""])  # both raise if the chat template drops an image

    def picture(self, image: Image, min_pixels: int, max_pixels: int) -> Picture:
        """Within our limits. The processor may then resize it again, to a size of its own."""
        size = fit_grid(image.size, 1, min_pixels, max_pixels)
        shortest = max(MIN_SIDE, max(size) // MAX_ASPECT_RATIO)
        resized = image.resize((max(size[0], shortest), max(size[1], shortest)), Resampling.BICUBIC)
        return Picture(resized, self.tokens.decode(self.process([resized])["input_ids"][0].tolist()))

    def _render_with_system(self, system: str, turns: list[Message], **options: object) -> str:
        with suppress(TemplateError):
            if REPLY in super()._render_with_system(REPLY, turns, **options) or not system:
                return super()._render_with_system(system, turns, **options)
        # The template has no system turn, so the text opens the user's.
        first = message(turns[0]["role"], text_part(system and f"{system}\n\n"), *turns[0]["content"])
        return self._render([first, *turns[1:]], **options)

    def _render(self, messages: list[Message], **options: object) -> str:
        """With the start token, which some templates leave to the tokenizer."""
        text, start = super()._render(messages, **options), self.tokenizer.bos_token
        adds_start = start and self.tokenizer("")["input_ids"][:1] == [self.tokenizer.bos_token_id]
        return start + text.removeprefix(start) if adds_start else text


class ToolCallingFamily(GenericFamily):
    """With the calls of the model's own chat template. Raises ValueError unless trl or the model can parse them."""

    def __init__(self, config: PreTrainedConfig, processor: Processor) -> None:
        if not getattr(processor.tokenizer, "response_template", None):
            add_response_schema(processor)
        super().__init__(config, processor)
        opening = self.tokenizer.response_template["fields"].get("tool_calls", {})
        self._call_opening = re.compile(opening.get("open_pattern") or re.escape(opening.get("open") or "\0"))
        if [call.name for call in self.read_calls(self.write_zooms([[0, 0, 1, 1]] * 2), [])] != [ZOOM_TOOL] * 2:
            raise ValueError("the calls that its chat template writes cannot be read back")
        self.end_of_call_id = self.observation([""]).ids[0]

    def read_calls(self, reply: str, schemas: list[Schema]) -> list[Call]:
        """Each is parsed apart, so that a broken call costs only itself."""
        starts = [match.start() for match in self._call_opening.finditer(reply)]
        calls = []
        for span in zip(starts, [*starts[1:], len(reply)], strict=False):
            try:
                parsed = self.tokenizer.parse_response(reply[slice(*span)], prefix="", tools=schemas)["tool_calls"]
                calls += [Call(call["function"]["name"], call["function"]["arguments"], span) for call in parsed]
            except (ValueError, TypeError, LookupError, RecursionError):
                calls.append(Call(None, None, span))
        return calls

    def write_calls(self, calls: Sequence[tuple[str, Message]]) -> str:
        text = self._render_calls(calls, [[text_part("")]] * len(calls))
        text = text[opening.start() :] if (opening := self._call_opening.search(text)) else ""
        return text[: self._first_stop(text)].strip()

    def _render_prompt(self, system: str, schemas: list[Schema], turns: list[Message]) -> str:
        return self._render_with_system(system, turns, tools=schemas or None)

    def _render_results(self, results: list[list[Message]]) -> str:
        calls = [(ZOOM_TOOL, {"label": "last-argument"})] * len(results)
        text = self._render_calls(calls, results).rpartition("last-argument")[2]
        return text[self._first_stop(text) :]

    def _render_calls(self, named: Sequence[tuple[str, Message]], results: list[list[Message]]) -> str:
        """A turn of calls and their results, which some templates show only together."""
        ids = [f"call{number:05d}" for number in range(len(results))]
        calls = [
            {"type": "function", "id": call_id, "function": {"name": name, "arguments": given}}
            for call_id, (name, given) in zip(ids, named, strict=True)
        ]
        answers = [
            {**message("tool", *result), "name": name, "tool_call_id": call_id}
            for call_id, (name, _), result in zip(ids, named, results, strict=True)
        ]
        turn = {**message("assistant", text_part("")), "tool_calls": calls}
        return self._render([message("user", text_part("?")), turn, *answers])

    def _first_stop(self, text: str) -> int:
        stops = (token for token in self.tokens.special_in(text) if self.tokens.special[token] in self.stop_ids)
        return text.index(next(stops, "\0no token ends a call\0"))


def generic_family(config: PreTrainedConfig, processor: Processor) -> Family:
    """With the model's own calls if they work, and else with ours."""
    with suppress(ValueError, TypeError, TemplateError):
        return ToolCallingFamily(config, processor)
    return GenericFamily(config, processor)


def _end_ids(config: PreTrainedConfig) -> set[int]:
    """The tokens at which the model's makers stop it."""
    sources = [config, config.get_text_config()]
    with suppress(OSError):  # it need not have this file
        sources.append(GenerationConfig.from_pretrained(config.name_or_path))
    named = (getattr(source, "eos_token_id", None) or [] for source in sources)
    return {number for ids in named for number in ([ids] if isinstance(ids, int) else ids)}
