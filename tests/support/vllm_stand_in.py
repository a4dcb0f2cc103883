"""A loopback server with vLLM's protocol, which samples by plain forward passes and fails when told to."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from io import BytesIO

import torch
from peft import PeftModel
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor


class StandIn(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.folder = f"http://127.0.0.1:{self.server_port}", folder
        self.processor, self.lock = AutoProcessor.from_pretrained(folder), threading.Lock()
        names = {"model": folder, "served_model_name": folder}
        limits = {"logprobs_mode": "raw_logprobs", "max_logprobs": 21, "max_model_len": 2048, "dtype": "torch.float32"}
        self.config = {
            "model_config": names | limits,
            "lora_config": {"max_lora_rank": 16, "target_modules": None},
            "parallel_config": {"data_parallel_size": 1},
        }
        self.requests, self.resizes, self.down, self.key = [], False, False, None
        self.on_token = lambda request, count: None  # may wait, or raise ConnectionError to cut the stream
        self.paths, self.keys, self.asleep = [], set(), False
        self.refusal = None  # (status, content, headers): the answer to every request
        self.last_words = b""  # sent when a stream is cut
        self.restart()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def restart(self):
        self.models, self.images = {self.folder: AutoModelForImageTextToText.from_pretrained(self.folder)}, {}

    def handle_error(self, *_):
        """Clients hang up on purpose."""

    def load(self, adapter):
        return PeftModel.from_pretrained(AutoModelForImageTextToText.from_pretrained(self.folder), adapter)

    def read(self, request, images):
        """The prompt's tokens, with each image's placeholder expanded, and the images' tensors."""
        image_id = self.processor.image_token_id
        inputs = self.processor.image_processor(images, do_resize=self.resizes, return_tensors="pt")
        sizes = iter((inputs["image_grid_thw"].prod(-1) // 4).tolist())
        ids = [each for token in request["token_ids"] for each in [token] * (next(sizes) if token == image_id else 1)]
        return ids, inputs

    def chunks(self, request, model, images):
        parameters, image_id = request["sampling_params"], self.processor.image_token_id
        ids, inputs = self.read(request, images)
        generator, first = torch.Generator(), {"prompt_token_ids": list(ids)}
        for count in range(parameters["max_tokens"]):
            self.on_token(request, count)
            with self.lock, torch.no_grad():
                tokens = torch.tensor([ids])
                output = model(
                    input_ids=tokens, mm_token_type_ids=(tokens == image_id).int(), use_cache=False, **inputs
                )
            raw = output.logits[0, -1].log_softmax(-1)
            scores = raw.index_fill(0, torch.tensor(list(map(int, parameters["logit_bias"]))), -torch.inf)
            generator.manual_seed(parameters["seed"] + count)
            ids.append(int(torch.multinomial((scores / parameters["temperature"]).softmax(-1), 1, generator=generator)))
            listed = list(dict.fromkeys([ids[-1], *raw.argsort(descending=True).tolist()]))[: parameters["logprobs"]]
            top = [{"token_id": token, "logprob": raw[token].item()} for token in listed]
            yield {
                "choices": [{"logprobs": {"content": [{**top[0], "top_logprobs": top}]}}],
                **({} if count else first),
            }
            if ids[-1] in parameters["stop_token_ids"]:
                return


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.is_let_in():
            cards = [{"id": name} for name in self.server.models]
            self.reply(200, {"data": cards} if self.path == "/v1/models" else {"vllm_config": self.server.config})

    def do_POST(self):
        server, request = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if not self.is_let_in():
            return
        if self.path in ("/sleep?level=1", "/wake_up"):
            server.asleep, server.images = self.path != "/wake_up", {}
            return self.reply(200, "done")
        if server.asleep:  # vLLM would hold a request for ever, and write an adapter to memory that it has given up
            return self.reply(400, "asleep")
        if self.path == "/v1/load_lora_adapter":
            with server.lock:
                server.models[request["lora_name"]] = server.load(request["lora_path"])
            return self.reply(200, "loaded")
        if self.path == "/v1/unload_lora_adapter":
            return self.reply(200 if server.models.pop(request["lora_name"], None) else 404, "unloaded")
        if request["model"] not in server.models:
            return self.reply(404, "no such model")
        for part in request["content_parts"]:
            if "url" in part:
                server.images[part["uuid"]] = Image.open(BytesIO(base64.b64decode(part["url"].split(",")[1]))).copy()
        images = [server.images.get(part["uuid"]) for part in request["content_parts"]]
        if None in images:
            return self.reply(400, "cache miss")
        server.requests.append(request)
        self.send_response(200)
        self.end_headers()
        try:
            for chunk in server.chunks(request, server.models[request["model"]], images):
                self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())
        except ConnectionError:
            self.wfile.write(server.last_words)
        else:
            self.wfile.write(b"data: [DONE]\n\n")

    def is_let_in(self):
        self.server.paths.append(self.path)
        self.server.keys.add(self.headers["Authorization"])
        if self.server.refusal:
            return self.reply(*self.server.refusal)
        if self.server.key and self.headers["Authorization"] != f"Bearer {self.server.key}":
            return self.reply(401, f"bad key {self.headers['Authorization']}")
        return not self.server.down

    def reply(self, status, content, headers=()):
        self.send_response(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    def log_message(self, *_):
        pass
