"""An OpenAI-compatible judge on loopback. It accepts a candidate that the reference contains."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class JudgeServer(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.asked, self.bodies, self.headers = [], [], []
        self.interfere = lambda candidate: None  # may return an HTTP status, or a reply
        self.retry_after = "0.001"  # seconds; short, so that tests of failures are quick
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        case = json.loads(body["messages"][1]["content"])
        self.server.asked.append(case["candidate"])
        self.server.bodies.append(body)
        self.server.headers.append(self.headers)
        verdict = "Yes." if case["candidate"].lower() in case["reference"].lower() else "<think>yes?</think> no"
        reply = self.server.interfere(case["candidate"]) or verdict
        self.send_response(404 if self.path != "/v1/chat/completions" else reply if isinstance(reply, int) else 200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Retry-After", self.server.retry_after)
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": {"content": reply}}]}).encode())

    def log_message(self, *arguments):
        pass
