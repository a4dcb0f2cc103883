"""A `vllm` command that starts at once: it notes how it was started, has a child, and relays to a stand-in."""

import json
import os
import socket
import socketserver
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path


def install(folder, stand_in):
    """Returns the value for VLLM_PYTHON."""
    folder.mkdir(parents=True)
    command = f'exec "{sys.executable}" -I "{__file__}" "{folder}" {stand_in.server_port} "$@"'
    (folder / "vllm").write_text(f"#!/bin/sh\n{command}\n")
    (folder / "vllm").chmod(0o755)
    return str(folder / "python")


def starts(folder):
    """For each start: the last value of each option, the variables, and the ids of the server and its child."""
    return [json.loads(line) for line in (folder / "starts.jsonl").read_text().splitlines()]


def copy(source, target):
    with suppress(OSError):
        while data := source.recv(65536):
            target.sendall(data)
        target.shutdown(socket.SHUT_WR)


class Relay(socketserver.BaseRequestHandler):
    def handle(self):
        with socket.create_connection(("127.0.0.1", int(sys.argv[2]))) as stand_in:
            threading.Thread(target=copy, args=(self.request, stand_in), daemon=True).start()
            copy(stand_in, self.request)


if __name__ == "__main__":
    options = dict(zip(sys.argv[3:], [*sys.argv[4:], None], strict=True))
    child = subprocess.Popen(["sleep", "300"])
    with Path(sys.argv[1], "starts.jsonl").open("a") as file:
        print(
            json.dumps({"options": options, "variables": dict(os.environ), "pids": [os.getpid(), child.pid]}), file=file
        )
    print("the key is", os.environ["VLLM_API_KEY"], flush=True)
    if "--unknown" in options:
        sys.exit("unrecognized arguments: --unknown")
    socketserver.ThreadingTCPServer.request_queue_size = 128
    socketserver.ThreadingTCPServer((options["--host"], int(options["--port"])), Relay).serve_forever()
