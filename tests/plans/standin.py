"""A server for faults that vLLM will not produce on demand. Its replies and trace are recorded from real runs."""

import contextlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from markertrace.format import records
from markertrace.plans.servers.incumbent import SMOKE_OBJECT, SMOKE_PROMPT

ROOT = Path(__file__).parents[2]
DEMO = ROOT / "examples/demo"
EVIDENCE = ROOT.parent / "shared/evidence/2026-10-26-marker-gpu-trace"
needs_evidence = pytest.mark.skipif(not EVIDENCE.is_dir(), reason="the GPU evidence is not beside the checkout")


def recorded(name):
    lines = [records.parse(line) for log in ("startup", "trace") for line in read_lines(DEMO / f"logs/{log}.log")]
    return [record for record in lines if record.request == name]


def read_lines(path):
    return path.read_bytes().splitlines()


def demo_startup():
    return b"".join(record.line() for record in recorded(records.NO_REQUEST))


def demo_exchange(budget, response_id):
    """The demo's reply for this budget, and its trace, under a new id."""
    response = json.loads(next(DEMO.glob(f"responses/*-budget-{budget}.json")).read_bytes())
    trace = b"".join(record._replace(request=response_id).line() for record in recorded(response["id"]))
    return response | {"id": response_id}, trace


class StandIn:
    """It is up while `switch` exists, so `touch` and `rm` start and stop it."""

    def __init__(self, folder, name):
        self.log, self.switch = folder / f"{name}.log", folder / f"{name}.up"
        self.switch.touch()
        self.log.write_bytes(b"INFO an ordinary line\n" + demo_startup())
        self.probes, self.smokes, self.keys = [], [], set()
        self.smoke_replies = [json.dumps(SMOKE_OBJECT)]
        self.behave, self.running, self.models, self.key = self.replay, 0, ["tiny"], None
        self.closing = threading.Event()
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), type("Handler", (_Handler,), {"standin": self}))
        self.url = f"http://127.0.0.1:{self._http.server_port}"
        threading.Thread(target=self._http.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        self.closing.set()
        self._http.shutdown()
        self._http.server_close()

    def append(self, content):
        with self.log.open("ab") as log:
            log.write(content)

    def replay(self, handler, body):
        response, trace = demo_exchange(body["thinking_token_budget"], f"chatcmpl-{handler.headers['X-Request-Id']}")
        self.append(trace)
        handler.reply(response)

    def fail(self, handler, body):
        handler.reply({"error": f"EngineCore died. You sent {handler.headers['Authorization']}"}, 500)

    def hang(self, handler, body):
        self.closing.wait()

    def drip(self, handler, body):
        handler.send_response(200)
        handler.end_headers()
        with contextlib.suppress(OSError):
            while not self.closing.is_set():
                handler.wfile.write(b" ")
                time.sleep(0.05)

    def die(self, handler, body):
        """Halfway through the request's trace, and with no reply."""
        _, trace = demo_exchange(body["thinking_token_budget"], f"chatcmpl-{handler.headers['X-Request-Id']}")
        self.append(trace[: len(trace) // 2])
        self.switch.unlink()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def reply(self, content, status=200, content_type="application/json"):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        with contextlib.suppress(OSError):
            self.send_response(status)
            self.send_header("Content-Type", content_type)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

    def admitted(self):
        self.standin.keys.add(self.headers["Authorization"])
        if self.standin.key and self.headers["Authorization"] != f"Bearer {self.standin.key}":
            return self.reply({"error": "Unauthorized"}, 401)
        return self.standin.switch.exists()

    def do_GET(self):
        standin = self.standin
        pages = {"/health": b"", "/v1/models": {"data": [{"id": name} for name in standin.models]}}
        if standin.running is not None:
            pages["/metrics"] = b'vllm:num_requests_running{engine="0"} %d.0\n' % standin.running
        if self.admitted():
            self.reply(pages.get(self.path, b""), 200 if self.path in pages else 404)

    def do_POST(self):
        standin, body = self.standin, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        is_smoke = body["messages"][0]["content"] == SMOKE_PROMPT
        (standin.smokes if is_smoke else standin.probes).append(body)
        if not self.admitted():
            return
        if is_smoke:
            content = standin.smoke_replies[min(len(standin.smokes), len(standin.smoke_replies)) - 1]
            self.reply({"choices": [{"message": {"content": content}}]})
        else:
            standin.behave(self, body)
