"""The HTTP side of `rtwi serve`: routes, guards and streams."""

import asyncio
import json
import secrets
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import FileResponse, JSONResponse, Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from rtwi_train.inference.answer import Answer
from rtwi_train.inference.batcher import Batcher
from rtwi_train.inference.chat import ChatRequest, Reply

KEEP_ALIVE_SECONDS = 5  # between the comments that keep a waiting stream from timing out
FAILURE = {"error": {"message": "sampling failed; the server's log says why", "type": "server_error"}}


@dataclass
class ChatServer:
    batcher: Batcher
    name: str  # of the model, in requests
    key: str  # empty for none
    max_requests: int
    max_pixels: float
    open_requests: int = 0

    def app(self, host: str, max_bytes: int) -> Starlette:
        """Without a key, it answers only under loopback names, which no other site's page can have."""
        routes = [
            Route("/", lambda _: FileResponse(Path(__file__).with_name("page.html"))),
            Route("/health", lambda _: Response(status_code=200 if self.batcher.engine else 503)),
            Route("/v1/models", self._models),
            Route("/v1/chat/completions", self, methods=["POST"]),
        ]
        app = Starlette(routes=routes, exception_handlers={HTTPException: _refusal}, max_body_size=max_bytes)
        app.add_middleware(TrustedHostMiddleware, ["*"] if self.key else ["localhost", "127.0.0.1", "[::1]", host])
        return app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """A completion. It sends its response itself, so that a request counts as open until its stream ends."""
        self._check_key(request := Request(scope, receive))
        # Any site's page can make a browser post other types here.
        if not request.headers.get("content-type", "").lower().startswith("application/json"):
            raise HTTPException(415, "the content type must be application/json")
        if self.open_requests >= self.max_requests:
            raise HTTPException(429, f"{self.open_requests} requests are open already", {"Retry-After": "1"})
        self.open_requests += 1
        try:
            with suppress(ClientDisconnect):
                await self._complete(request, send)
        finally:
            self.open_requests -= 1

    async def _complete(self, request: Request, send: Send) -> None:
        try:
            chat = await asyncio.to_thread(ChatRequest.parse, await request.body())
            if chat.model != self.name:
                raise HTTPException(404, f"this server's model is named {self.name!r}")
            prompt = await asyncio.to_thread(chat.prompt, self.batcher.sampler, self.max_pixels)
        except ValueError as error:
            raise HTTPException(400, str(error)) from None
        reply, future = Reply(chat, prompt), asyncio.wrap_future(self.batcher.submit(prompt))
        try:
            if chat.stream:
                response: Response = StreamingResponse(_events(reply, future), media_type="text/event-stream")
            elif answer := await _unless_client_leaves(request, future):
                response = JSONResponse(reply.whole(answer))
            else:
                response = JSONResponse(FAILURE, 500)
            await response(request.scope, request.receive, send)
        finally:
            future.cancel()

    async def _models(self, request: Request) -> Response:
        self._check_key(request)
        model = {"id": self.name, "object": "model", "created": 0, "owned_by": "rtwi-train"}
        return JSONResponse({"object": "list", "data": [model]})

    def _check_key(self, request: Request) -> None:
        given = request.headers.get("authorization", "").encode("latin-1")
        if self.key and not secrets.compare_digest(given, f"Bearer {self.key}".encode()):
            raise HTTPException(401, "the key is missing or wrong", {"WWW-Authenticate": "Bearer"})


async def _unless_client_leaves(request: Request, future: asyncio.Future[Answer | None]) -> Answer | None:
    # After the body, the only message that can come is the disconnect.
    left: asyncio.Future[Any] = asyncio.ensure_future(request.receive())
    await asyncio.wait([future, left], return_when=asyncio.FIRST_COMPLETED)
    left.cancel()
    if not future.done():
        raise ClientDisconnect
    return future.result()


async def _events(reply: Reply, future: asyncio.Future[Answer | None]) -> AsyncIterator[str]:
    yield f"data: {json.dumps(reply.chunk({'role': 'assistant', 'content': ''}))}\n\n"
    while not future.done():
        yield ": sampling\n\n"
        await asyncio.wait([future], timeout=KEEP_ALIVE_SECONDS)
    chunks = reply.last_chunks(answer) if (answer := future.result()) else [FAILURE]
    for data in [*map(json.dumps, chunks), "[DONE]"]:
        yield f"data: {data}\n\n"


async def _refusal(_: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    content = {"error": {"message": error.detail, "type": "invalid_request_error"}}
    return JSONResponse(content, error.status_code, error.headers)
