"""Loopback servers for the sampling tests, and the small test set and model that they run."""

import json
import os
import socket
import subprocess
import sys
import threading
import urllib.request
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from sif_nb.evaluate.freeze import freeze
from support.common import wait_until, write_rows

BIN_DIRECTORY = Path(sys.executable).parent
CHAT_TEMPLATE = "{% for m in messages %}{{ m.content }}\n{% endfor %}{% if enable_thinking %}<think>{% endif %}"


def freeze_numbers(directory, dev_count=5, held_out_count=2, name="set", changes=None, **options):
    """Freeze a set in which `p3` has the prompt `Say 3` and the answer 3. `changes` maps an id to other fields."""
    set_names = ["dev"] * dev_count + ["h_frontier"] * held_out_count
    rows = [
        {"id": f"p{index}", "prompt": f"Say {index}", "kind": "math", "answer": str(index), "set": set_name}
        for index, set_name in enumerate(set_names)
    ]
    rows = [row | (changes or {}).get(row["id"], {}) for row in rows]
    return freeze([str(write_rows(directory / "numbers.jsonl", rows))], directory / name, **options)


def read_stored_rows(directory, kind="samples"):
    """Return every row on disk, sorted. A truncated line fails."""
    lines = [line for path in directory.glob(f"{kind}_*.jsonl") for line in path.read_text().splitlines()]
    return sorted(map(json.loads, lines), key=lambda row: (row["id"], row["k"]))


def read_stored_keys(directory, kind="samples"):
    return [(row["id"], row["k"]) for row in read_stored_rows(directory, kind)]


def make_keys(indexes, n):
    """Return the (id, k) of `n` samples of each problem in `indexes`."""
    return sorted((f"p{index}", k) for index in indexes for k in range(n))


def build_environment(**variables):
    """Return the environment of a single-threaded `sif` process, with `variables` added."""
    return os.environ | {"OMP_NUM_THREADS": "1"} | {name: str(value) for name, value in variables.items()}


def start_cli(*arguments, **variables):
    command = [BIN_DIRECTORY / "sif", *map(str, arguments)]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, env=build_environment(**variables), stdout=pipe, stderr=pipe, text=True)


def run_cli(*arguments, **variables):
    process = start_cli(*arguments, **variables)
    stdout, stderr = process.communicate(timeout=600)
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def make_completion(content, finish_reason="stop", model="toy", token_count=5, **message):
    """Return the status and the body of a chat completion."""
    choice = {"message": {"role": "assistant", "content": content, **message}, "finish_reason": finish_reason}
    return 200, {"model": model, "choices": [choice], "usage": {"prompt_tokens": 3, "completion_tokens": token_count}}


def get_prompt(request):
    return request["prompt"] if "prompt" in request else request["messages"][-1]["content"]


class MockServer(ThreadingHTTPServer):
    """Answers `Say 3` correctly under even seeds, unless `on_sample(request)` returns (status, body) or "drop".

    `on_sample` sees the test set's prompts, which are kept in `requests`, and `on_probe` sees all others.
    """

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), MockHandler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.requests, self.model_name, self.listed_models = [], "toy", None
        self.on_sample = self.on_probe = lambda request: None

    def answer(self, request):
        model = self.model_name or request["model"]
        if "Say " not in get_prompt(request):
            text = f"Planet {request['seed'] if request['temperature'] else 0}"
            return self.on_probe(request) or make_completion(text, model=model)
        self.requests.append(request)
        number = int(get_prompt(request).rpartition("Say ")[2].split()[0]) + request["seed"] % 2
        return self.on_sample(request) or make_completion(rf"\boxed{{{number}}}", model=model)


class MockHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        assert self.path == ("/v1/completions" if "prompt" in request else "/v1/chat/completions")
        answer = self.server.answer(request)
        if answer == "drop":
            return
        if "prompt" in request and answer[0] == 200:
            choice = answer[1]["choices"][0]
            choice["text"] = choice.pop("message")["content"]
        self.send_body(*answer)

    def do_GET(self):
        names = self.server.listed_models
        self.send_body(*((404, "") if names is None else (200, {"data": [{"id": name} for name in names]})))

    def send_body(self, status, body):
        data = (body if isinstance(body, str) else json.dumps(body)).encode()
        with suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(data)))
            self.send_header("Retry-After-Ms", "1")
            self.end_headers()
            self.wfile.write(data)

    def log_message(self, *arguments):
        pass


@contextmanager
def run_mock_server():
    with MockServer() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextmanager
def run_transformers_serve(model_directory, log_path):
    """Yield the URL of a real server for the model in `model_directory`."""
    with socket.socket() as free_socket:
        free_socket.bind(("127.0.0.1", 0))
        port = free_socket.getsockname()[1]

    def is_healthy():
        with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=5):
            return True

    options = ["--host", "127.0.0.1", "--port", str(port), "--device", "cpu"]
    command = [BIN_DIRECTORY / "transformers", "serve", model_directory, *options]
    with (
        log_path.open("w") as log,
        subprocess.Popen(command, env=build_environment(HF_HUB_OFFLINE=1), stdout=log, stderr=log) as process,
    ):
        try:
            wait_until(is_healthy, process)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            process.terminate()


def save_toy_model(directory, seed=0, generation=None, chat_template=CHAT_TEMPLATE, **settings):
    """Save a model with random weights, a byte tokenizer and `chat_template`, and return `directory`."""
    from sif_nb.model.toy import make_toy_model, make_toy_tokenizer

    model, tokenizer = make_toy_model(seed=seed, **settings), make_toy_tokenizer()
    model.generation_config.update(**generation or {})
    tokenizer.chat_template = chat_template
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return directory
