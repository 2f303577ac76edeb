"""The middleware around a made-up application, for what a real server will not do on demand."""

import asyncio
import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from markertrace.analyzers.verdicts.codes import Code, Reason
from markertrace.runtime_patches.live.http import FieldListener, FieldMiddleware
from markertrace.runtime_patches.live.listener import LiveOutput
from markertrace.runtime_patches.live.verdict import LiveClose, LiveVerdict
from markertrace.runtime_patches.runners import faults

ASK = {"vllm_xargs": {"markertrace": 1}}
JSON, EVENTS = b"application/json", b"text/event-stream; charset=utf-8"
CHAT = {"id": "c", "object": "chat.completion", "choices": [{"index": 0, "finish_reason": "stop"}]}
RESPONSE = {"id": "r", "object": "response"}


def forced_at(index, **more):
    close = LiveClose(index, "forced", 0.25)
    return LiveVerdict(closes=[close], forced_indices=[index], reasoning_tokens=index - 1, length=index + 4, **more)


def output(verdict, request_id="c", index=0):
    return LiveOutput(request_id=request_id, index=index, params=None, verdict=verdict)


def encoded(value):
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()


def cut(data, places):
    ends = [0, *sorted(place % (len(data) + 1) for place in places), len(data)]
    return [data[ends[number] : ends[number + 1]] for number in range(len(ends) - 1)]


def in_messages(kind, parts):
    return [{"type": kind, "body": part, "more_body": number < len(parts)} for number, part in enumerate(parts, 1)]


def exchange(request_parts, parts, outputs, media_type=JSON, status=200, path="/v1/chat/completions"):
    """The messages that the application sent, and those that reached the server."""
    incoming = in_messages("http.request", request_parts)
    start = {"type": "http.response.start", "status": status, "headers": [(b"content-type", media_type)]}
    if media_type == JSON:
        start["headers"].append((b"content-length", b"%d" % len(b"".join(parts))))
    written, sent = [start, *in_messages("http.response.body", parts)], []

    async def application(scope, receive, send):
        while (await receive())["more_body"]:
            pass
        for each in outputs:
            FieldListener().output_began(each)
        for message in written:
            await send(message)

    async def receive():
        return incoming.pop(0)

    async def send(message):
        sent.append(message)

    asyncio.run(FieldMiddleware(application)({"type": "http", "method": "POST", "path": path}, receive, send))
    return written, sent


def body_of(messages):
    assert [message["more_body"] for message in messages[1:]] == [True] * (len(messages) - 2) + [False]
    return b"".join(message["body"] for message in messages[1:])


def reply_to(request, reply, *outputs):
    return json.loads(body_of(exchange([encoded(request)], [encoded(reply)], outputs)[1]))


def is_untouched(written, sent):
    return len(written) == len(sent) and all(ours is theirs for ours, theirs in zip(sent, written, strict=True))


@pytest.mark.parametrize(
    "request_body",
    [
        b"{}",
        b'{"prompt": "markertrace"}',
        b'{"vllm_xargs": {"markertrace": 0}}',
        b'{"vllm_xargs": {"markertrace": false}}',
        b'{"vllm_xargs": {"other": "markertrace"}}',
        b'{"vllm_xargs": null, "markertrace": 1}',
        b'{"vllm_xargs": {"markertrace": 1}, "n": "many"}',
        b'{"vllm_xargs": {"markertrace": 1}, "n": 1e999}',
        b'["markertrace"]',
        b'{"markertrace"',
        b'"markertrace"\xff',
        pytest.param(b"[" * 100_000 + b'"markertrace"', id="deep"),
    ],
)
def test_without_an_opt_in_the_very_messages_go_out(request_body):
    assert is_untouched(*exchange([request_body], cut(encoded(CHAT), [9]), [output(forced_at(6))]))


@pytest.mark.parametrize("odd", [{"status": 400}, {"media_type": b"text/plain"}, {"path": "/v1/embeddings"}])
def test_errors_and_other_routes_are_left_alone_despite_an_opt_in(odd):
    assert is_untouched(*exchange([encoded(ASK)], [encoded(CHAT)], [output(forced_at(6))], **odd))


@pytest.mark.parametrize("yes", [1, True, "1"])
def test_each_spelling_of_yes_opts_in(yes):
    reply = reply_to({"vllm_xargs": {"markertrace": yes}}, CHAT, output(forced_at(6)))
    assert reply["choices"][0]["markertrace"]["forced_indices"] == [6]


PLACES = st.lists(st.integers(0, 1000), max_size=12)


@given(PLACES, PLACES)
def test_a_body_may_be_cut_anywhere(request_places, places):
    reply = CHAT | {"text": "思考 \u2028"}
    sent = exchange(cut(encoded(ASK), request_places), cut(encoded(reply), places), [output(forced_at(6))])[1]
    expected = encoded(reply | {"choices": [CHAT["choices"][0] | {"markertrace": forced_at(6).to_json()}]})
    assert body_of(sent) == expected
    assert sent[0]["headers"] == [(b"content-type", JSON), (b"content-length", b"%d" % len(expected))]


@given(PLACES, st.sampled_from([b"\n", b"\r\n"]), st.booleans())
def test_a_stream_may_be_cut_anywhere_and_only_its_ending_event_changes(places, newline, ends_its_last_line):
    def stream(last):
        lines = [b": ping", b"", b'data: {"text": "\xe6\x80\x9d \\"message_delta\\""}', b"", b"event: message_delta"]
        return newline.join([*lines, b"data: " + encoded(last), b"", b"data: [DONE]"]) + newline * ends_its_last_line

    last = {"type": "message_delta"}
    sent = exchange([encoded(ASK)], cut(stream(last), places), [output(forced_at(6))], EVENTS)[1]
    assert body_of(sent) == stream(last | {"markertrace": forced_at(6).to_json()})


def test_whole_events_are_not_held_back():
    events = [b"data: {}\n\n", b"data: {}\n\n", b""]
    written, sent = exchange([encoded(ASK)], events, [], EVENTS)
    assert sent == written


def test_choices_find_their_outputs_in_whatever_order_those_began():
    choices = [{"index": number, "finish_reason": "stop"} for number in range(24)]
    outputs = [output(forced_at(number + 1), f"c-{number // 2}", number % 2) for number in reversed(range(24))]
    reply = reply_to(ASK | {"n": 2}, {"id": "c", "object": "text_completion", "choices": choices}, *outputs)
    assert [choice["markertrace"]["forced_indices"] for choice in reply["choices"]] == [[n + 1] for n in range(24)]


@pytest.mark.parametrize(
    ("reply", "outputs", "reason"),
    [
        (CHAT, [], "tracer_gave_up"),
        (CHAT, [output(forced_at(6), "another")], "tracer_gave_up"),
        (CHAT, [output(None)], "incomplete_response"),
        (RESPONSE, [], "tracer_gave_up"),
        (RESPONSE, [output(None)], "incomplete_response"),
    ],
)
def test_a_missing_verdict_is_unknown_and_says_why(reply, outputs, reason):
    reply = reply_to(ASK, reply, *outputs)
    field = reply.get("choices", [reply])[0]["markertrace"]
    assert (field["status"], field["forced_indices"], field["reasons"]) == ("unknown", None, [reason])


def test_the_generations_of_one_reply_are_counted_end_to_end():
    generations = [output(forced_at(6, findings=["repeated_close"])), output(forced_at(3))]
    field = reply_to(ASK, RESPONSE, *generations)["markertrace"]
    assert [close["index"] for close in field["closes"]] == field["forced_indices"] == [6, 13]
    assert (field["status"], field["reasoning_tokens"], field["findings"]) == ("observed", 7, ["repeated_close"])


def test_one_unknown_generation_makes_the_reply_unknown():
    unknown = LiveVerdict(reasons=[Reason(Code.UNOBSERVED_ROW, "")])
    field = reply_to(ASK, RESPONSE, output(unknown), output(forced_at(3)))["markertrace"]
    assert (field["status"], field["forced_indices"], field["reasoning_tokens"]) == ("unknown", None, None)


@pytest.mark.parametrize("no", [False, 0, "false", "off"])
@pytest.mark.parametrize("reasons", [[], [Reason(Code.UNOBSERVED_ROW, "Token 6 was not observed.")]])
def test_hidden_reasoning_leaves_no_number_in_the_field(no, reasons):
    verdict = forced_at(6, findings=["repeated_close"], reasons=reasons)
    field = reply_to(ASK | {"include_reasoning": no}, CHAT, output(verdict))["choices"][0]["markertrace"]
    assert (field["closes"], field["findings"]) == ([{"verdict": "forced"}], ["repeated_close"])
    assert not any(character.isdigit() for character in json.dumps(field))


def test_what_json_barely_allows_survives():
    odd = b'{"object":"response","text":"\\ud83d","logprob":-Infinity,"seed":123456789012345678901234567890}'
    reply = json.loads(body_of(exchange([encoded(ASK)], [odd], [output(forced_at(6))])[1]))
    assert (reply["text"], reply["logprob"], reply["seed"]) == ("\ud83d", -math.inf, 123456789012345678901234567890)
    assert reply["markertrace"]["status"] == "observed"


@pytest.mark.parametrize("media_type", [JSON, EVENTS])
@pytest.mark.parametrize("reply", [b'{"finish_reason":"stop"', b'{"choices":[{"finish_reason":"stop"}]}'])
def test_a_reply_that_cannot_be_edited_goes_out_as_it_was(media_type, reply, capfd, monkeypatch):
    monkeypatch.setattr(faults, "_reported", set())
    text = reply if media_type == JSON else b"data: " + reply + b"\n\n"
    assert body_of(exchange([encoded(ASK)], [text], [output(forced_at(6))], media_type)[1]) == text
    assert "Adding the markertrace field to a response failed" in capfd.readouterr().err
