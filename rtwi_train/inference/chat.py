"""OpenAI's chat format. Requests are untrusted: a field is honoured or refused, and images come only inline."""

import base64
import time
from dataclasses import replace
from string import ascii_uppercase
from typing import Annotated, Any, Literal
from uuid import uuid4

from pydantic import BaseModel, BeforeValidator, Field, PositiveInt, ValidationError, model_validator

from rtwi_train.core.errors import InputError
from rtwi_train.core.question import IMAGE_MARKER, Question
from rtwi_train.data.images import IMAGE_ERRORS, image_size
from rtwi_train.data.rows import MAX_TEXT_CHARACTERS
from rtwi_train.inference.answer import Answer
from rtwi_train.rollout.environment import Prompt
from rtwi_train.rollout.sampler import Sampler

MAX_MESSAGES, MAX_PARTS, MAX_IMAGES, MAX_SIDE = 128, 64, 16, 65_535

Json = dict[str, Any]


class _Strict(BaseModel, extra="forbid"):
    @model_validator(mode="before")
    @classmethod
    def _without_empty_fields(cls, given: object) -> object:
        """Clients send null or an empty list for what they do not ask for."""
        return {key: item for key, item in given.items() if item not in (None, [])} if type(given) is dict else given


class _ImageURL(_Strict):
    url: str
    detail: Literal["auto", "high"] = "auto"

    def content(self) -> bytes:
        header, _, encoded = self.url.partition(",")
        if not (header.startswith("data:") and header.endswith(";base64")):
            raise ValueError("send it as data:image/...;base64,... This server opens no address and no path")
        return base64.b64decode(encoded)


class _Part(_Strict):
    type: Literal["text", "image_url"]
    text: str = ""
    image_url: _ImageURL | None = None


def _as_parts(content: object) -> object:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class _Message(_Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[list[_Part], Field(max_length=MAX_PARTS), BeforeValidator(_as_parts)]
    reasoning_content: str = ""  # of an earlier reply. As in chat templates, the model does not see it again

    def turn(self) -> dict[str, str]:
        text = "".join(IMAGE_MARKER * bool(part.image_url) + part.text for part in self.content)
        return {"role": "system" if self.role == "developer" else self.role, "content": text}


class ChatRequest(_Strict):
    model: str
    messages: list[_Message] = Field(max_length=MAX_MESSAGES)
    options: list[str] = Field([], max_length=len(ascii_uppercase))
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    seed: int | None = None
    stream: bool = False
    stream_options: dict[Literal["include_usage"], bool] = {}
    user: str = ""  # a label that asks for nothing
    # All requests share one batch, so the rest can only have the server's values.
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    n: Literal[1] = 1
    frequency_penalty: Literal[0] = 0
    presence_penalty: Literal[0] = 0

    @classmethod
    def parse(cls, body: bytes) -> "ChatRequest":
        """Raises InputError, which names the field."""
        if body.count(b",") > 2 * MAX_TEXT_CHARACTERS:  # parsing millions of small items would take seconds
            raise InputError("the request has too many fields, or too much text")
        try:
            return cls.model_validate_json(body)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            reason = "this server does not support it" if first["type"] == "extra_forbidden" else first["msg"]
            raise InputError(f"{'.'.join(map(str, first['loc'])) or 'the request':.200}: {reason}") from None

    def prompt(self, sampler: Sampler, max_pixels: float) -> Prompt:
        """Sizes are checked before any image is decoded or any text is tokenised."""
        for name, value in vars(sampler.sampling).items():
            if getattr(self, name) not in (None, value):
                raise InputError(f"{name} is {value} for all requests; leave it out, or start the server with another")
        *earlier, last = (message.turn() for message in self.messages)
        if last["role"] != "user" or not last["content"].replace(IMAGE_MARKER, "").strip():
            raise InputError("the last message must be the user's question")
        name = uuid4().hex[:8] if self.seed is None else f"seed {self.seed}"  # the id decides the random numbers
        question = Question(name, self._images(max_pixels), last["content"], "", self.options, earlier_turns=earlier)
        if sum(len(text) for _, text in question.turns) > MAX_TEXT_CHARACTERS:
            raise InputError(f"the messages can hold at most {MAX_TEXT_CHARACTERS:,} characters")
        environment = sampler.environment
        environment.family.check_questions([question])
        limits = environment.settings.max_turn_tokens, self.max_tokens, self.max_completion_tokens
        settings = replace(environment.settings, max_turn_tokens=min(filter(None, limits)))
        return replace(environment, settings=settings).prompt(question)

    def _images(self, max_pixels: float) -> list[bytes] | None:
        urls = [part.image_url for message in self.messages for part in message.content if part.image_url]
        if len(urls) > MAX_IMAGES:
            raise InputError(f"the messages can hold at most {MAX_IMAGES} images")
        try:
            images = [url.content() for url in urls]
            sizes = [image_size(image) for image in images]
        except IMAGE_ERRORS as error:
            raise InputError(f"cannot read an image: {error}") from None
        if (side := max(map(max, sizes), default=0)) > MAX_SIDE:  # resizing a thin strip takes gigabytes
            raise InputError(f"an image has a side of {side:,} pixels, and this server takes {MAX_SIDE:,}")
        if (pixels := sum(width * height for width, height in sizes)) > max_pixels:
            raise InputError(f"the images have {pixels:,} pixels, and this server takes {max_pixels:,.0f}")
        return images or None


class Reply:
    """The completion for one request, whole or as the chunks of a stream."""

    def __init__(self, request: ChatRequest, prompt: Prompt) -> None:
        self._request, self._prompt = request, prompt
        self._head = {"id": f"chatcmpl-{uuid4().hex}", "created": int(time.time()), "model": request.model}

    def whole(self, answer: Answer) -> Json:
        """If no trace marked an answer, the content is the reply of the first that finished."""
        trace = answer.winner or max(answer.traces, key=lambda trace: trace.finished)
        content = answer.answer or self._prompt.environment.family.read_reply(trace.turns[-1].text).strip()
        reasoning = "\n\n".join(turn.text for turn in trace.turns)
        message = {"role": "assistant", "content": content, "reasoning_content": reasoning}
        choice = {"index": 0, "message": message, "finish_reason": "stop" if trace.finished else "length"}
        read, sampled = len(self._prompt.tokens), answer.tokens + answer.tokens_discarded
        usage = {"prompt_tokens": read, "completion_tokens": sampled, "total_tokens": read + sampled}
        return {**self._head, "object": "chat.completion", "choices": [choice], "usage": usage, "rtwi": answer.record()}

    def chunk(self, delta: Json, finish_reason: str | None = None) -> Json:
        """One event of a stream."""
        choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
        return {**self._head, "object": "chat.completion.chunk", "choices": [choice]}

    def last_chunks(self, answer: Answer) -> list[Json]:
        """No text can come earlier, since only the vote says which trace's it will be."""
        whole = self.whole(answer)
        [choice] = whole["choices"]
        del choice["message"]["role"]  # the first chunk had it
        chunks = [self.chunk(choice["message"]), self.chunk({}, choice["finish_reason"]) | {"rtwi": whole["rtwi"]}]
        if self._request.stream_options.get("include_usage"):
            chunks.append(self.chunk({}) | {"choices": [], "usage": whole["usage"]})
        return chunks
