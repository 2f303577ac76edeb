"""Bodies from a real server, which record.py saved, give the same facts on every route."""

import dataclasses
import json
import string

import pytest

from markertrace.analyzers.facts.client import Route, Stated
from markertrace.analyzers.facts.flaws import FlawKind
from tests.responses.reading import choices, events_of, jsonl, only_choice, recorded, sse

LETTERS = string.ascii_lowercase
#: Reasoning, content, finish_reason, stop_reason, and the tokens that usage states.
FACTS = {
    "chat-ended": ("abc", "ABCDEFGH", "stop", None, Stated(21, 14, 3)),
    "chat-capped": ("abcde", "", "length", None, Stated(21, 6, 5)),
    "chat-stop-string": ("abc", "AB", "stop", "C", Stated(21, 8, 3)),
    "chat-tool-call": ("", "", "tool_calls", None, Stated(22, 2, 0)),
    "completions-ended": ("", "<think>abc</think>ABCDEFGH", "stop", None, Stated(3, 14)),
    "completions-capped": ("", "<think>abcde", "length", None, Stated(3, 6)),
    "completions-stop-string": ("", "<think>abc</think>AB", "stop", "C", Stated(3, 8)),
    "generate-ended": ("", "", "stop", None, Stated(3, 14)),
    "generate-capped": ("", "", "length", None, Stated(3, 6)),
    "responses-ended": ("abc", "ABCDEFGH", "stop", None, Stated(21, 14, 3)),
    "responses-capped": ("abcde", "", "length", None, Stated(21, 6, 5)),
    "responses-tool-call": ("", "", "tool_calls", None, Stated(22, 2, 0)),
    "messages-ended": (LETTERS, "ABCDEFGH", "stop", None, Stated(21, 37)),
    "messages-capped": ("abcde", "", "length", None, Stated(21, 6)),
    "messages-stop-string": (LETTERS, "AB", "stop", "C", Stated(21, 31)),
    "messages-tool-call": ("", "", "tool_calls", None, Stated(22, 2)),
}
ID_PREFIXES = {
    Route.CHAT: "chatcmpl-",
    Route.COMPLETIONS: "cmpl-",
    Route.GENERATE: "generate-tokens-",
    Route.RESPONSES: "resp_",
    Route.MESSAGES: "chatcmpl-",
}
STREAMS = [f"{route.name.lower()}-ended.sse" for route in Route]
SERVER_ERROR = {"error": {"message": "Internal server error", "type": "InternalServerError", "code": 500}}


@pytest.mark.parametrize("form", ["json", "sse"])
@pytest.mark.parametrize("name", FACTS)
def test_every_route_gives_its_facts_in_chats_words(name, form):
    choice = only_choice(recorded(f"{name}.{form}"))
    assert (choice.reasoning, choice.content, choice.finish_reason, choice.stop_reason, choice.stated) == FACTS[name]
    assert choice.route == Route[name.partition("-")[0].upper()]
    assert choice.id.startswith(ID_PREFIXES[choice.route])
    assert (choice.was_streamed, choice.has_tool_calls) == (form == "sse", name.endswith("tool-call"))
    assert (choice.flaw, choice.has_token_ids) == (None, choice.route == Route.GENERATE)


@pytest.mark.parametrize("name", STREAMS)
def test_a_stream_that_breaks_off_keeps_its_id_and_has_no_ending(name):
    whole, events = only_choice(recorded(name)), events_of(recorded(name))
    for count in range(1, len(events) - 2):
        choice = only_choice(sse(*events[:count]))
        assert (choice.id, choice.route, choice.flaw) == (whole.id, whole.route, None)
        assert (choice.finish_reason, choice.stated.output_tokens) == (None, None)
    assert choice.reasoning == whole.reasoning
    assert whole.content.removesuffix("H") == choice.content.removesuffix("H")  # it may come with the ending


@pytest.mark.parametrize("write", [sse, jsonl])
@pytest.mark.parametrize("name", STREAMS)
def test_a_stream_that_ends_in_an_error_or_inside_an_event_has_failed(name, write):
    whole, events = only_choice(recorded(name)), events_of(recorded(name))
    endings = {FlawKind.API_ERROR: write(SERVER_ERROR), FlawKind.MALFORMED: write(events[4])[:20]}
    for kind, ending in endings.items():
        choice = only_choice(write(*events[:4]) + ending)
        assert (choice.id, choice.route, choice.flaw.kind) == (whole.id, whole.route, kind)
        assert (choice.server_failed, choice.tokens) == (True, [])


@pytest.mark.parametrize("write", [sse, jsonl])
@pytest.mark.parametrize("name", STREAMS)
def test_two_streams_with_one_id_stay_two(name, write):
    assert choices(write(*events_of(recorded(name))) * 2) == [only_choice(recorded(name))] * 2


@pytest.mark.parametrize("route", ["chat", "completions", "generate", "responses"])
def test_mixed_streams_are_told_apart(route):
    streams = recorded(f"{route}-capped.sse"), recorded(f"{route}-ended.sse")
    short, long = map(events_of, streams)
    mixed = [event for pair in zip(short, long, strict=False) for event in pair] + long[len(short) :]
    assert choices(sse(*mixed)) == list(map(only_choice, streams))


def test_mixed_messages_cannot_be_told_apart():
    first, second = events_of(recorded("messages-capped.sse")), events_of(recorded("messages-ended.sse"))
    assert (
        "several streams are mixed" in only_choice(sse(first[0], second[0], *first[1:], *second[1:])).flaw.description
    )


def test_an_error_after_a_finished_message_is_another_requests():
    overloaded = {"type": "error", "error": {"type": "overloaded_error", "message": "busy"}}
    finished, failed = choices(recorded("messages-ended.sse") + sse(overloaded))
    assert (finished.flaw, failed.id, failed.server_failed) == (None, None, True)


@pytest.mark.parametrize(
    ("body", "said"),
    [
        (recorded("chat-failed.json"), "Internal server error"),
        (recorded("chat-failed.sse"), "Internal server error"),
        (recorded("chat-failed.http"), "x-request-id: ticket-7"),
        (b"Internal Server Error", "Internal Server Error"),
        (b"HTTP/2 502\r\n\r\n<html>upstream died</html>", "upstream died"),
        ({"type": "error", "error": {"type": "api_error", "message": "no"}}, "no"),
        ({"object": "error", "message": "no", "type": "Error", "code": 503}, "no"),
        ({"error": {"message": "no", "type": "None", "code": "500"}}, "no"),
        ({"custom_id": "a", "response": {"status_code": 500, "body": None}, "error": SERVER_ERROR}, "Internal"),
        ({"custom_id": "a", "response": {"status_code": 500, "body": None}, "error": "no"}, "no"),
        (sse({"error": {"message": "no"}}), "no"),
        (b'error: {"code":500,"message":"no","type":"server_error"}\n\n', "no"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_5xx_is_a_failure(body, said):
    choice = only_choice(body)
    assert (choice.flaw.kind, choice.server_failed, choice.tokens) == (FlawKind.API_ERROR, True, [])
    assert said in choice.flaw.description.partition("the server failed: ")[2]


@pytest.mark.parametrize(
    "body",
    [
        *(recorded(f"{route}-refused.json") for route in ("chat", "responses", "messages")),
        b"HTTP/1.1 429 Too Many Requests\r\n\r\n" + json.dumps(SERVER_ERROR).encode(),
        {"error": {"message": "no", "type": "api_error", "code": 400}},
        {"detail": "Not Found"},
        sse(json.loads(recorded("chat-refused.json"))),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_4xx_is_a_refusal(body):
    choice = only_choice(body)
    assert (choice.flaw.kind, choice.server_failed) == (FlawKind.API_ERROR, False)
    assert "the request was refused" in choice.flaw.description


@pytest.mark.parametrize("head", [b"", b"HTTP/1.1 500 Internal Server Error\r\n\r\n"])
def test_a_plain_500_does_not_swallow_the_response_appended_to_it(head):
    following = (b"HTTP/1.1 200 OK\r\n\r\n" if head else b"") + recorded("chat-ended.json")
    failed, healthy = choices(head + b"Internal Server Error" + following)
    assert (failed.server_failed, healthy.content) == (True, "ABCDEFGH")


def test_a_failed_response_keeps_its_id():
    created = events_of(recorded("responses-ended.sse"))[0]
    failed = created["response"] | {"status": "failed"}
    for body in (failed, sse(created, {"type": "response.failed", "response": failed})):
        choice = only_choice(body)
        assert (choice.id, choice.route, choice.server_failed) == (failed["id"], Route.RESPONSES, True)


@pytest.mark.parametrize(("route", "stated"), [("chat", Stated(prompt_tokens=21)), ("completions", Stated())])
def test_a_count_that_is_summed_over_choices_is_stated_of_none(route, stated):
    response = json.loads(recorded(f"{route}-ended.json"))
    response["choices"].append(response["choices"][0] | {"index": 1})
    assert [choice.stated for choice in choices(jsonl(response))] == [stated, stated]


def test_a_count_that_is_summed_over_turns_is_not_stated():
    response = json.loads(recorded("responses-ended.json"))
    response["usage"]["output_tokens_details"]["output_tokens_per_turn"] = [6, 8]
    assert only_choice(response).stated == Stated(turns=2)


def test_cached_tokens_count_towards_a_messages_prompt():
    message = json.loads(recorded("messages-ended.json"))
    message["usage"] |= {"input_tokens": 4, "cache_read_input_tokens": 16, "cache_creation_input_tokens": 1}
    assert only_choice(message) == only_choice(recorded("messages-ended.json"))


def test_generated_text_does_not_make_a_completion():
    response = json.loads(recorded("generate-ended.json"))
    response["choices"][0]["text"] = "AB"
    assert only_choice(response) == dataclasses.replace(only_choice(recorded("generate-ended.json")), content="AB")


@pytest.mark.parametrize("name", STREAMS)
def test_a_field_of_any_wrong_type_gives_a_choice_and_no_exception(name):
    events = events_of(recorded(name))
    events = [*events[:2], *events[-2:]]
    for place, event in enumerate(events):
        for damaged in with_one_field_replaced(event):
            for write in (sse, jsonl):
                assert choices(write(*events[:place], damaged, *events[place + 1 :]))


def with_one_field_replaced(value):
    if isinstance(value, dict):
        for key, member in value.items():
            if member is not None or key in ("error", "finish_reason", "usage"):
                yield from (value | {key: other} for other in with_one_field_replaced(member))
    elif isinstance(value, list) and value:
        yield from ([other, *value[1:]] for other in with_one_field_replaced(value[0]))
    yield from (None, 7, "x", [[]], {"x": {}})
