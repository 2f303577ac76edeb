"""An OpenAI-compatible server that answers every check rightly, until a test gives it a fault."""

import itertools
import json
import re
import sys
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from markertrace.plans.qualification import prompts
from tests.qualify import tiny


@dataclass
class Said:
    """One reply, before it is put into the shape that was asked for."""

    content: str
    model: str
    prompt_tokens: int | None
    reasoning: str = ""
    calls: list = field(default_factory=list)
    finish: str = "stop"
    output_tokens: int = 5
    status: int = 200
    done: bool = True


class Scripted(ThreadingHTTPServer):
    """`fault(path, body, said)` may change a reply before it is sent."""

    request_queue_size = 64

    def __init__(self, model="tiny", fingerprint="scripted"):
        super().__init__(("127.0.0.1", 0), Handler)
        self.model, self.fingerprint, self.health = model, fingerprint, itertools.repeat(200)
        self.fault = lambda path, body, said: None
        self.seen = []
        self.port = self.server_address[1]
        self.url = f"http://127.0.0.1:{self.port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), ConnectionError):  # a client whose deadline passed has hung up
            super().handle_error(request, address)

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()


def text_of(body):
    return body.get("input") or " ".join(message["content"] for message in body["messages"])


def right_answer(body, model):
    text = text_of(body)
    needle = re.search(r"vault code is (\d+)", text)
    answer = needle[1] if needle else next((a for sign, a in tiny.answers().items() if sign in text), "Hello.")
    said = Said(answer, model, len(text.split()) + 7)
    if call := re.fullmatch("<tool_call>(.*)</tool_call>", answer):
        function = json.loads(call[1])
        function["arguments"] = json.dumps(function["arguments"])
        said.content, said.calls, said.finish = "", [{"id": "call-1", "function": function}], "tool_calls"
    if body.get("chat_template_kwargs", {}).get("enable_thinking") is not False and prompts.THINKING.prompt in text:
        said.reasoning = "Twelve a minute."
    return said


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_GET(self):
        if self.path == "/health":
            self.reply(next(self.server.health), "")
        elif self.path == "/v1/models":
            self.reply(200, json.dumps({"data": [{"id": self.server.model}]}))
        else:
            self.reply(404, "")

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append(body)
        said = right_answer(body, self.server.model)
        self.server.fault(self.path, body, said)
        message = {"content": said.content, "reasoning_content": said.reasoning, "tool_calls": said.calls}
        usage = {"prompt_tokens": said.prompt_tokens, "completion_tokens": said.output_tokens}
        head = {"id": f"chatcmpl-{id(body)}", "model": said.model, "system_fingerprint": self.server.fingerprint}
        if said.status != 200:
            self.reply(said.status, json.dumps({"error": {"message": "unexpected token"}}))
        elif self.path == "/v1/responses":
            output = [{"type": "message", "content": [{"text": said.content}]}]
            self.reply(200, json.dumps(head | {"status": "completed", "output": output}))
        elif body.get("stream"):
            chunks = [{"choices": [{"delta": message, "finish_reason": said.finish}]}, {"choices": [], "usage": usage}]
            events = [json.dumps(head | chunk) for chunk in chunks] + ["[DONE]"] * said.done
            self.reply(200, "".join(f"data: {event}\n\n" for event in events), "text/event-stream")
        else:
            choices = [{"index": 0, "message": message, "finish_reason": said.finish}]
            self.reply(200, json.dumps(head | {"choices": choices, "usage": usage}))

    def reply(self, status, text, kind="application/json"):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(text.encode())))
        self.end_headers()
        self.wfile.write(text.encode())
