"""MARKERTRACE_TOKENS=markers on one real server: TP2, DCP2 and three MTP drafts."""

import json

import pytest

from markertrace.rehearsal.server import CpuServer
from tests.conftest import ROOT
from tests.patches.trees import markertrace
from tests.server.client import CLOSE, END, OPEN, WITNESS, Client
from tests.server.sdks import assert_the_log_alone_answers, server_records

pytestmark = pytest.mark.server
TURN_START = 256


@pytest.fixture(scope="module")
def client(tiny, tmp_path_factory):
    env = {"MARKERTRACE_TOKENS": "markers", "MARKERTRACE_WAIVE": "sampling"}
    with CpuServer(tiny, tmp_path_factory.mktemp("log") / "server.log", 2, 3, flags=WITNESS, env=env) as server:
        yield Client(server)


def bodies(records, kind):
    return [json.loads(record.body) for record in records if record.kind == kind]


def test_plain_sdk_requests_get_the_same_verdicts_from_a_log_with_no_text(client):
    assert_the_log_alone_answers(client)
    logged, served = client.records(), bodies(server_records(client), "output")
    assert {record.kind for record in logged if record.request != "-"} == {"request", "stores", "marks", "end"}
    shown = {token for body in bodies(logged, "marks") + served for _, token in body["marks"]}
    assert {OPEN, CLOSE} <= shown <= {OPEN, CLOSE, END, TURN_START}
    assert not any(body.get("digest") for body in bodies(logged, "request") + served)
    assert {body.get("stop_reason") for body in served} == {None, ""}
    assert {body["steps"] for body in bodies(logged, "end")} == {None}
    for step, _, _, _, token, logit, probability, top_token, *_ in (row for t in bodies(logged, "stores") for row in t):
        assert (step, token, logit, probability, top_token) == (None, CLOSE, None, round(probability, 2), None)


def test_two_outputs_of_one_shape_and_different_text_commit_the_same_ids(client):
    replies = [client.ask(3, path="/v1/completions", prompt=f"<think>{first}", max_tokens=4) for first in "ar"]
    client.settle()

    def shown(reply):
        marks = [mark for body in bodies(client.records(reply.id), "marks") for mark in body["marks"]]
        (served,) = bodies([record for record in server_records(client) if reply.id in record.request], "output")
        return marks, served["marks"]

    assert replies[0].tokens() != replies[1].tokens()
    assert shown(replies[0]) == shown(replies[1]) == ([[4, CLOSE]] * 2, [[2, CLOSE]])


def test_a_plan_sends_nothing_and_says_why(client, tmp_path):
    before = len(client.records())
    site = ["--endpoint", client.server.url, "--logs", client.trace, "--out", tmp_path / "bundle"]
    said = markertrace("run", ROOT / "plans/demo.toml", *site, exit=1)
    assert "Nothing was sent." in said
    assert "MARKERTRACE_TOKENS=markers" in said
    assert len(client.records()) == before
