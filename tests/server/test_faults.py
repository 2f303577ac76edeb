"""The faults that people report, and the healthy replies that look like them, on one real server."""

import dataclasses
import json

import pytest

from markertrace.analyzers.analysis import analyze
from markertrace.analyzers.logs import InMemory
from markertrace.rehearsal.model import CHAT_TEMPLATE, CLOSE, LIKELY, TURN_END, TURN_START, alphabet, path, write_model
from markertrace.rehearsal.server import CpuServer
from tests.server.client import Client, Reply
from tests.server.seeded_findings import faults_of

pytestmark = pytest.mark.server

CALL = ("<tool_call>", '{"name": "f", "arguments": {}}', "</tool_call>")
OPEN_ID, TURN_START_ID, TURN_END_ID, CALL_ID = 258, 256, 257, 260
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object", "properties": {}}}}]
SCHEMA = {"type": "object", "properties": {"x": {"const": 1}}, "required": ["x"], "additionalProperties": False}
JSON = {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}}


def write_wayward_model(folder):
    """The alphabet model, with other paths that a prompt's `lead` or a small logit_bias takes it down."""
    chain = alphabet()
    edges = chain.edges | path(*"456", TURN_END) | path(*"XYZX") | path(*"123", *CALL, TURN_END) | path(TURN_START, "z")
    edges |= dict.fromkeys([(CLOSE, TURN_END), (CLOSE, CALL[0]), (CLOSE, "<think>"), ("H", TURN_START)], LIKELY - 2)
    edges["H", "z"] = LIKELY - 1  # where min_tokens holds back the stop
    template = CHAT_TEMPLATE + "{% if enable_thinking is false and add_generation_prompt %}<think></think>{% endif %}"
    chain = dataclasses.replace(chain, edges=edges, words=CALL, chat_template=template + "{{ lead }}")
    return write_model(folder / "model", chain)


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    flags = ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    with CpuServer(write_wayward_model(folder), folder / "server.log", drafts=3, flags=flags) as server:
        yield Client(server)


def lead(text):
    return {"chat_template_kwargs": {"lead": text}}


def favour(token):
    return {"logit_bias": {str(token): 3}}


def prefilled(text):
    messages = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": text}]
    return {"messages": messages, "continue_final_message": True, "add_generation_prompt": False}


OFF = {"chat_template_kwargs": {"enable_thinking": False}}
#: Name -> the budget, the other fields, and the faults.
REQUESTS = {
    "stop token in reasoning": (20, lead("<think>4"), ["stopped_in_reasoning"]),
    "stop string in reasoning": (20, {"stop": ["c"]}, ["stopped_in_reasoning"]),
    "empty answer": (3, favour(TURN_END_ID), ["empty_answer"]),
    "stop string at the answer": (1, {"stop": ["A"]}, ["empty_answer"]),
    "answer cut": (6, {"max_tokens": 9}, ["answer_cut"]),
    "never opened, and closed": (2, lead("v"), ["span_never_opened"]),
    "never opened, to the cap": (2, lead("X") | {"max_tokens": 6}, ["span_never_opened"]),
    "JSON escapes": (3, lead("4") | {"response_format": JSON}, ["format_not_enforced", "text_split_mismatch"]),
    "JSON field misplaced": (1, {"extra_body": {"response_format": JSON}}, ["format_not_enforced"]),
    "switch misplaced": (None, lead("<think>v") | {"enable_thinking": False}, ["thinking_switch_ignored"]),
    "new turn": (1, favour(TURN_START_ID) | {"max_tokens": 15}, ["unexpected_turn", "repeated_close"]),
    "min_tokens": (1, {"min_tokens": 14}, ["repeated_close", "text_split_mismatch"]),
    "reopened": (1, favour(OPEN_ID) | {"max_tokens": 9}, ["reasoning_exhausted"]),
    "prefill filed as reasoning": (5, prefilled("E"), ["text_split_mismatch"]),
    "thinking off": (2, OFF, []),
    "echo": (1, prefilled("Sure:") | {"echo": True}, []),
    "prefill with thinking off": (5, prefilled("E") | OFF, []),
    "prefill after a close": (5, prefilled("<think>a</think>E") | {"echo": True}, []),
    "tool call with no close": (20, lead("<think>1") | {"tools": TOOLS}, []),
    "tool call after a close": (1, favour(CALL_ID) | {"tools": TOOLS}, []),
    "JSON after a forced close": (1, {"response_format": JSON}, []),
    "streamed with a stop string": (3, {"stream": True, "stop": ["a long stop string"]}, []),
}


@pytest.fixture(scope="module")
def replies(client):
    asked = [{"budget": budget, "max_tokens": 30} | fields for budget, fields, _ in REQUESTS.values()]
    return dict(zip(REQUESTS, client.ask_all(asked, at_once=8), strict=True))


@pytest.fixture(scope="module")
def entries(client, replies):
    receipt = client.receipt(*replies.values(), tokenizer=str(client.server.model))
    assert receipt["status"] == "reconciled"
    return dict(zip(replies, receipt["requests"], strict=True))


@pytest.mark.parametrize("name", REQUESTS)
def test_each_reply_gets_its_faults(entries, name):
    assert faults_of(entries[name]) == REQUESTS[name][-1], entries[name]["findings"]


@pytest.mark.parametrize("name", REQUESTS)
def test_each_reply_gets_the_same_with_no_log(client, replies, name):
    reply = replies[name]
    sent = {"responses": InMemory("response", reply.text.encode())}
    sent["requests"] = InMemory("request", json.dumps(reply.request).encode())
    (entry,) = analyze(**sent, tokenizer=str(client.server.model)).entries()
    assert faults_of(entry) == REQUESTS[name][-1], entry["findings"]


@pytest.mark.parametrize(
    "name",
    ["stop token in reasoning", "stop string in reasoning", "never opened, and closed", "tool call with no close"],
)
def test_reasoning_tokens_are_what_vllm_counts(replies, entries, name):
    usage = replies[name].bodies[0]["usage"]
    assert entries[name]["reasoning_tokens"] == usage["completion_tokens_details"]["reasoning_tokens"]


def test_a_close_forced_against_the_grammar_fails_the_request(client):
    body = {"model": "tiny", "messages": [{"role": "user", "content": "hi"}], "max_tokens": 20, "temperature": 0}
    body |= lead("<think>") | {"thinking_token_budget": 3, "response_format": JSON, "include_reasoning": False}
    response = client.http.post("/v1/chat/completions", json=body, headers={"X-Request-Id": "grammar"})
    assert response.status_code == 500
    client.settle()
    (entry,) = [entry for entry in analyze(logs=client.trace).entries() if "grammar" in entry["id"]]
    assert (entry["findings"][0]["code"], entry["findings"][0]["index"]) == ("force_against_grammar", 3)


@pytest.mark.parametrize(
    ("route", "body", "faults"),
    [
        ("responses", {"input": "hi", "max_output_tokens": 20, "thinking_token_budget": 2}, []),
        ("responses", {"input": "hi", "max_output_tokens": 7, "thinking_token_budget": 4}, ["answer_cut"]),
        ("messages", {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 5}, ["reasoning_exhausted"]),
    ],
)
def test_routes_with_no_token_ids_get_findings_with_and_without_the_log(client, route, body, faults):
    body = body | {"model": "tiny", "temperature": 0}
    reply = Reply(body, client.http.post(f"/v1/{route}", json=body).text)
    assert faults_of(client.entry(reply, tokenizer=str(client.server.model))) == faults
    sent = {"responses": InMemory("a", reply.text.encode()), "requests": InMemory("b", json.dumps(body).encode())}
    assert [faults_of(entry) for entry in analyze(**sent).entries()] == [faults]


@pytest.mark.slow
def test_a_forced_end_that_lacks_the_close_is_forced_to_the_cap(tiny, tmp_path):
    markers = json.dumps({"reasoning_start_str": "<think>", "reasoning_end_str": "ok"})
    with CpuServer(tiny, tmp_path / "log", flags=["--reasoning-config", markers]) as server:
        client = Client(server)
        entry = client.entry(client.ask(2, max_tokens=8))
    assert faults_of(entry) == ["forced_end_lacks_close", "reasoning_exhausted"]
    assert entry["forced_indices"] == [3, 4, 5, 6, 7]
