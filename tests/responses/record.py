"""Records what a real server sends on each route, as asked by the official SDKs: python -m tests.responses.record

Sampling is greedy, so a stream says the same as its whole twin. Each file holds a body as it came off the wire.
"""

import dataclasses
import json
import subprocess
import tempfile
from pathlib import Path

import anthropic
import httpx
import openai

from markertrace.rehearsal.model import OPEN, TURN_END, alphabet, path, write_model
from markertrace.rehearsal.server import CpuServer

RECORDED = Path(__file__).parent / "recorded"
MESSAGES = [{"role": "user", "content": "hi"}]
CALL = '<tool_call>{"name": "look", "arguments": {}}</tool_call>'
NO_ARGUMENTS = {"type": "object", "properties": {}}
SCHEMA = {"type": "object", "properties": {"x": {"const": 1}}, "required": ["x"], "additionalProperties": False}
FLAGS = ["--enable-scale-out", "--enable-auto-tool-choice", "--tool-call-parser", "hermes"]

NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
#: vLLM fails a request whose budget forces a close that its grammar forbids.
FAILING = {
    "thinking_token_budget": 3,
    "include_reasoning": False,
    "chat_template_kwargs": {"lead": OPEN},
    "structured_outputs": {"json": SCHEMA},
}
BUDGET = {"thinking_token_budget": 3}
WITH_USAGE = {"stream_options": {"include_usage": True}}

#: By route, then by situation.
REQUESTS = {
    "chat": {
        "ended": BUDGET,
        "capped": {"max_tokens": 6},
        "stop-string": BUDGET | {"stop": ["C"]},
        "tool-call": NO_THINKING | {"tools": [{"type": "function", "function": {"name": "look"}}]},
        "failed": FAILING,
        "refused": {"max_tokens": 9999},
    },
    "completions": {"ended": BUDGET, "capped": {"max_tokens": 6}, "stop-string": BUDGET | {"stop": ["C"]}},
    "responses": {
        "ended": BUDGET,
        "capped": {"max_output_tokens": 6},
        "tool-call": NO_THINKING | {"tools": [{"type": "function", "name": "look", "parameters": NO_ARGUMENTS}]},
        "refused": {"top_p": 7},
    },
    "messages": {
        "ended": {},
        "capped": {"max_tokens": 6},
        "stop-string": {"stop_sequences": ["C"]},
        "tool-call": NO_THINKING | {"tools": [{"name": "look", "input_schema": NO_ARGUMENTS}]},
        "refused": {"max_tokens": 9999},
    },
    "generate": {"ended": BUDGET, "capped": {"max_tokens": 6}},
}


def chain():
    """The alphabet, but for a prompt with tools, which ends in a cue for a call."""
    usual = alphabet()
    template = usual.chat_template + "{% if tools %}@{% endif %}{{ lead or '' }}"
    edges = dict(usual.edges) | path("@", CALL, TURN_END)
    return dataclasses.replace(usual, edges=edges, words=(CALL,), chat_template=template)


def ask(url, route, settings, stream):
    greedy = {"temperature": 0} | settings
    usage = WITH_USAGE if stream else {}
    if route == "generate":
        body = {"token_ids": [71, 72, 198], "sampling_params": {"max_tokens": 40} | greedy, "stream": stream} | usage
        return httpx.post(f"{url}/inference/v1/generate", json=body, trust_env=False, timeout=600).content
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0)
    claude = anthropic.Anthropic(base_url=url, api_key="unused", max_retries=0)
    resource, arguments = {
        "chat": (client.chat.completions, {"messages": MESSAGES, "max_tokens": 40} | usage),
        "completions": (client.completions, {"prompt": "hi\n", "max_tokens": 40} | usage),
        "responses": (client.responses, {"input": "hi", "max_output_tokens": 40}),
        "messages": (claude.messages, {"messages": MESSAGES, "max_tokens": 40}),
    }[route]
    create = resource.with_streaming_response.create
    try:
        with create(model="tiny", stream=stream, extra_body=greedy, **arguments) as response:
            return response.read()
    except (openai.APIStatusError, anthropic.APIStatusError) as error:
        return error.response.content


def curl_with_head(url, request):
    command = ["curl", "-si", "--noproxy", "*", f"{url}/v1/chat/completions", "-H", "X-Request-Id: ticket-7"]
    return subprocess.check_output([*command, "-H", "Content-Type: application/json", "-d", json.dumps(request)])


def main():
    RECORDED.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        model = write_model(Path(folder, "tiny"), chain())
        flags = [*FLAGS, "--enable-request-id-headers"]
        with CpuServer(model, Path(folder, "server.log"), traced=False, flags=flags) as server:
            for route, situations in REQUESTS.items():
                for situation, settings in situations.items():
                    (RECORDED / f"{route}-{situation}.json").write_bytes(ask(server.url, route, settings, False))
                    if situation != "refused":
                        (RECORDED / f"{route}-{situation}.sse").write_bytes(ask(server.url, route, settings, True))
            failing = {"messages": MESSAGES, "max_tokens": 40, "temperature": 0} | FAILING
            (RECORDED / "chat-failed.http").write_bytes(curl_with_head(server.url, failing))


if __name__ == "__main__":
    main()
