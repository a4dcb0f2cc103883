import os
import socket
from contextlib import closing, suppress
from dataclasses import dataclass
from ipaddress import ip_address
from typing import Annotated

import uvicorn
from pydantic import Field, PositiveFloat, PositiveInt

from rtwi_train.cli.options import ReasonerOptions, parse_for_reasoner
from rtwi_train.core.errors import InputError
from rtwi_train.core.options import option

KEY_VARIABLE = "RTWI_API_KEY"
SHUTDOWN_SECONDS = 10  # that open requests get to finish


@dataclass
class ServeOptions(ReasonerOptions):
    host: str = option("127.0.0.1", f"The address to listen on. Any but loopback needs a key in {KEY_VARIABLE}.")
    port: Annotated[int, Field(ge=0, le=65535)] = option(8080, "The port. 0 takes any that is free.")
    name: str = option("rtwi", "The model's name in requests.")
    max_requests: PositiveInt = option(64, "Requests that may be open at once. More are told to try again.")
    max_request_mb: PositiveFloat = option(32.0, "The size of a request, with its images as base64.")
    max_megapixels: PositiveFloat = option(64.0, "Of all the images in a request.")


def run(argv: list[str]) -> None:
    args, given = parse_for_reasoner("serve", ServeOptions, argv)
    key = os.environ.get(KEY_VARIABLE, "").strip()
    listener = _listen(args.host, args.port, bool(key))  # before the model loads, in case the port is taken
    from rtwi_train.inference.batcher import Batcher
    from rtwi_train.inference.reasoner import Reasoner
    from rtwi_train.inference.server import ChatServer

    host = f"[{args.host}]" if ":" in args.host else args.host
    url = f"http://{host}:{listener.getsockname()[1]}"
    with (
        listener,
        closing(Batcher(Reasoner(args.model, args.adapter, seed=args.seed, **given))) as batcher,
        suppress(KeyboardInterrupt),
    ):
        server = ChatServer(batcher, args.name, key, args.max_requests, args.max_megapixels * 1e6)
        app = server.app(host, int(args.max_request_mb * 1e6))
        print(f"Serving the model {args.name!r} at {url}/v1, and a page at {url}/", flush=True)
        uvicorn.Server(uvicorn.Config(app, timeout_graceful_shutdown=SHUTDOWN_SECONDS)).run([listener])


def _listen(host: str, port: int, has_key: bool) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not has_key and not ip_address(address[0]).is_loopback:
            raise InputError(f"other machines can reach {host}, so put a key in {KEY_VARIABLE}")
        listener = socket.create_server(address, family=family)
    except OSError as error:
        raise InputError(f"cannot listen on {host}, port {port}: {error.strerror}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or every reply would wait 40 ms
    return listener
