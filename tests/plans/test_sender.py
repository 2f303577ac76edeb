import asyncio
import json
import threading

import pytest

from markertrace import sse
from markertrace.errors import MarkertraceError, Refused
from markertrace.plans.api.client import Client, base_url
from markertrace.plans.recording.halt import Halt
from markertrace.plans.recording.journal import Journal
from markertrace.plans.recording.sender import Sender
from markertrace.plans.spec.plan import Limits

BODY = {"messages": [{"role": "user", "content": "Think."}]}


def send_at_once(rig, limits, count):
    async def send():
        async with Client(rig.candidate.url) as client:
            sender = Sender(client, journal, limits)
            return await asyncio.gather(*(sender.send("case", BODY) for _ in range(count)), return_exceptions=True)

    rig.out.mkdir(exist_ok=True)
    journal = Journal(rig.out)
    try:
        return asyncio.run(send())
    finally:
        journal.close()


def test_the_limit_holds_for_concurrent_requests_and_across_a_restart(rig):
    together = threading.Barrier(2, timeout=10)
    rig.candidate.behave = lambda handler, body: (together.wait(), handler.reply({"id": "x"}))
    results = send_at_once(rig, Limits(requests=4, concurrency=2), 6) + send_at_once(rig, Limits(requests=4), 1)
    assert [isinstance(result, Halt) for result in results] == [False] * 4 + [True] * 3
    assert len(rig.candidate.probes) == 4 and all(result.reply.ok for result in results[:4])


@pytest.mark.parametrize(
    ("delta", "timed"), [({"role": "assistant", "content": ""}, False), ({"reasoning": "a"}, True)]
)
def test_a_stream_is_timed_from_its_first_token_and_not_its_first_event(rig, delta, timed):
    def stream(handler, body):
        handler.send_response(200)
        handler.send_header("Content-Type", "text/event-stream")
        handler.end_headers()
        handler.wfile.write(
            f"data: {json.dumps({'id': 'x', 'choices': [{'delta': delta}]})}\n\ndata: [DONE]\n\n".encode()
        )

    rig.candidate.behave = stream
    (exchange,) = send_at_once(rig, Limits(requests=1), 1)
    assert sse.stream_data(exchange.reply.body)[-1] == sse.DONE and exchange.replied.file.endswith(".sse")
    assert (exchange.reply.first_token_s is not None) == timed


def test_a_run_that_is_still_going_is_not_taken_over(tmp_path):
    journal = Journal(tmp_path)
    with pytest.raises(Refused, match="still going"):
        Journal(tmp_path)
    journal.close()


def test_an_endpoint_is_taken_with_or_without_v1_and_never_with_a_password():
    assert {base_url(f"http://127.0.0.1:1{tail}") for tail in ("", "/", "/v1", "/v1/")} == {"http://127.0.0.1:1"}
    for bad in ("127.0.0.1:8000", "http://me:hunter2@127.0.0.1", "http://127.0.0.1:99999"):
        with pytest.raises(MarkertraceError) as error:
            base_url(bad)
        assert "hunter2" not in str(error.value)
