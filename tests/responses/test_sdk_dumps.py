"""What the official SDKs make of a real server's bytes, saved in the ways that people save it."""

import dataclasses
import json
from pathlib import Path

import anthropic
import httpx2
import openai
import pytest

from markertrace.analyzers.analysis import analyze
from tests.conftest import ROOT
from tests.responses.reading import choices, only_choice, recorded

pytestmark = pytest.mark.filterwarnings("ignore:deprecated", "ignore:Pydantic serializer warnings")

ARGUMENTS = {"model": "tiny", "max_tokens": 40, "messages": [{"role": "user", "content": "hi"}]}
ROUTES = ("chat", "completions", "responses", "messages")
FORMS = {
    "lines": lambda events: "\n".join(event.model_dump_json() for event in events),
    "lines without nulls": lambda events: "\n".join(event.model_dump_json(exclude_none=True) for event in events),
    "sorted keys": lambda events: "\n".join(json.dumps(event.model_dump(), sort_keys=True) for event in events),
    "pretty": lambda events: "\n".join(event.to_json() for event in events),
    "run together": lambda events: "".join(event.model_dump_json() for event in events),
    "a list": lambda events: json.dumps([event.model_dump() for event in events]),
    "a pretty list": lambda events: json.dumps([event.model_dump() for event in events], indent=2),
}


def resource(route, body, content_type):
    """The SDK's handle on a route whose server always sends `body`."""
    reply = httpx2.Response(200, content=body, headers={"content-type": content_type})
    options = {
        "base_url": "http://127.0.0.1",
        "api_key": "unused",
        "http_client": httpx2.Client(transport=httpx2.MockTransport(lambda request: reply), trust_env=False),
    }
    if route == "messages":
        return anthropic.Anthropic(**options).messages
    client = openai.OpenAI(**options)
    return {"chat": client.chat.completions, "completions": client.completions, "responses": client.responses}[route]


def arguments(route):
    own = {"completions": {"model": "tiny", "prompt": "hi"}, "responses": {"model": "tiny", "input": "hi"}}
    return own.get(route, ARGUMENTS)


def streamed(route, stream):
    return list(resource(route, stream, "text/event-stream").create(**arguments(route), stream=True))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("route", ROUTES)
def test_dumped_events_read_as_the_streams_did(route, form):
    streams = recorded(f"{route}-ended.sse"), recorded(f"{route}-capped.sse")
    events = [event for stream in streams for event in streamed(route, stream)]
    assert choices(FORMS[form](events).encode()) == list(map(only_choice, streams))


@pytest.mark.parametrize("route", ROUTES)
def test_a_dumped_response_reads_as_its_body_did_beside_a_dumped_stream(route):
    body, stream = recorded(f"{route}-ended.json"), recorded(f"{route}-capped.sse")
    whole = resource(route, body, "application/json").create(**arguments(route))
    dump = FORMS["lines"]([whole, *streamed(route, stream), whole])
    assert choices(dump.encode()) == [only_choice(body), only_choice(stream), only_choice(body)]


@pytest.mark.parametrize("route", ["chat", "responses", "messages"])
def test_the_events_and_the_result_of_a_stream_helper_read_as_the_stream_did(route):
    stream = recorded(f"{route}-ended.sse")
    with resource(route, stream, "text/event-stream").stream(**arguments(route)) as helper:
        dump = FORMS["lines"](helper)
        final = {"chat": "get_final_completion", "responses": "get_final_response", "messages": "get_final_message"}
        result = getattr(helper, final[route])().model_dump_json()
    assert only_choice(dump.encode()) == only_choice(stream)
    assert only_choice(result.encode()) == dataclasses.replace(only_choice(stream), was_streamed=False)


def test_a_damaged_line_spoils_its_stream_and_not_the_one_before():
    events = streamed("chat", recorded("chat-capped.sse")) + streamed("chat", recorded("chat-ended.sse"))
    lines = FORMS["lines"](events).splitlines()
    lines[-4] = lines[-4][:50]
    whole, damaged = choices("\n".join(lines).encode())
    assert whole == only_choice(recorded("chat-capped.sse"))
    assert "what follows response 1 in file is malformed" in damaged.flaw.description


def test_dumped_chunks_with_token_ids_reconcile():
    dump = Path(__file__).with_name("cases") / "sdk-chunks.jsonl"
    (entry,) = analyze(logs=ROOT / "examples" / "demo" / "logs", responses=dump).entries()
    assert (entry["status"], entry["forced_indices"]) == ("reconciled", [6])
