"""Responses as ordinary clients save them: with no token ids, from any route, or after a failure."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from markertrace.analyzers.analysis import analyze
from markertrace.analyzers.analyze import main
from markertrace.analyzers.logs import InMemory
from markertrace.analyzers.verdicts.candidates import Candidate
from tests.traces import Evidence, compact, plain, reasons, traced, verdicts

RECORDED = Path(__file__).with_name("by_id")
FORCED = "r r X! a $"


def recorded(case):
    folder = RECORDED / case
    inputs = {"responses": folder / "response.json", "requests": list(folder.glob("request.json"))}
    return analyze(logs=folder / "worker.log", **inputs).document()


def outline(entry):
    closes = [(close["index"], close["verdict"]) for close in entry["closes"]]
    return entry["status"], closes, entry["forced_indices"], [reason["code"] for reason in entry["reasons"]]


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("no-token-ids", [("not_reconciled", [(4, "forced")], None, ["no_server_record"])]),
        ("responses-api", [("not_reconciled", [(4, "forced")], None, ["no_server_record"])]),
        ("messages", [("not_reconciled", [], None, ["no_server_record"])]),
        ("rust-completions", [("reconciled", [(3, "forced")], [3], [])]),
        ("generate-n2", [("reconciled", [(3, "forced")], [3], [])] * 2),
        ("grammar-rejects-forced-close", [("unknown", [], None, ["request_failed"])]),
        ("error-after-commit", [("unknown", [], None, ["request_failed"])]),
    ],
)
def test_a_recorded_case_has_its_right_status(case, expected):
    receipt = recorded(case)
    assert list(map(outline, receipt["requests"])) == expected
    assert (receipt["status"], receipt["reasons"]) == (expected[0][0], [])


def test_a_reply_from_the_messages_api_has_its_length():
    assert recorded("messages")["requests"][0]["tokens"] == 6


def test_a_failure_without_an_id_points_at_the_trace():
    (reason,) = recorded("error-after-commit")["requests"][0]["reasons"]
    assert "Internal server error" in reason["message"]
    assert "markertrace show chatcmpl-1" in reason["message"]


@pytest.mark.parametrize(("suffix", "exit_code"), [("0000000a", 0), (None, 1)])
def test_a_response_that_is_not_reconciled_fails_the_command(tmp_path, suffix, exit_code):
    log, responses = plain(traced(FORCED, suffix=suffix)).write(tmp_path)
    assert main(["--logs", str(log), "--response", str(responses)]) == exit_code
    assert main(["--logs", str(log)]) == 0


def test_the_receipt_says_whose_word_each_answer_rests_on():
    evidence = traced(FORCED, suffix="0000000a")
    by_client, by_server = evidence.receipt(), plain(evidence).receipt()
    assert (by_client["requests"][0]["response_from"], by_client["notes"]) == ("client", [])
    assert by_server["requests"][0]["response_from"] == evidence.entry(responses=None)["response_from"] == "server"
    assert "the server's own record" in by_server["notes"][0]
    assert plain(traced(FORCED)).entry()["response_from"] is None


def test_usage_ends_an_older_logs_output_at_a_stop_string():
    entry = plain(traced(FORCED, stop_string_after=2)).entry()
    assert (entry["tokens"], entry["closes"], entry["ended"]) == (2, [], {"by": "stop_string", "proof": "response"})


def stream(*chunks):
    return InMemory("reply.sse", b"".join(b"data: %s\n\n" % compact(chunk) for chunk in chunks))


def chunk(**choice):
    return {"id": "chatcmpl-1", "object": "chat.completion.chunk", "choices": [{"index": 0, "delta": {}} | choice]}


@pytest.mark.parametrize("suffix", [None, "0000000a"])
@pytest.mark.parametrize(
    "reply",
    [
        stream(chunk()),
        stream(chunk(token_ids=[1])),
        stream(chunk(), {"error": {"message": "EngineCore died", "code": 500}}),
        InMemory("reply.sse", stream(chunk(), chunk()).content[:-9]),
    ],
    ids=["it stops", "it stops, with token ids", "an error event", "cut inside an event"],
)
def test_a_broken_stream_shows_its_trace_and_is_never_reconciled(reply, suffix):
    entry = traced(FORCED, suffix=suffix).entry(responses=reply)
    assert outline(entry) == ("not_reconciled", [(2, "forced")], None, ["request_failed"])


def turns(*outputs):
    evidence = Evidence([], [])
    for number, output in enumerate(outputs):
        evidence += traced(output, id=f"resp_a_{number}", serial=number + 1, suffix=f"0000000{number}")
    reply = json.loads((RECORDED / "responses-api" / "response.json").read_text()) | {"id": "resp_a"}
    reply["usage"]["output_tokens"] = sum(len(output.split()) for output in outputs)
    return replace(evidence, responses=[reply])


def test_each_turn_behind_one_response_is_judged():
    entries = turns("r X a $", FORCED).receipt()["requests"]
    assert [(entry["choice"], entry["forced_indices"]) for entry in entries] == [(0, []), (1, [2])]


def test_an_id_that_ends_like_a_turn_is_not_taken_for_one():
    other = plain(traced(FORCED, id="chatcmpl-job_0"))
    assert reasons(other.with_response(lambda response: response.update(id="chatcmpl-job"))) == ["no_matching_trace"]


def test_the_batch_routes_chats_are_found():
    batch = "chatcmpl-0123456789abcdef"
    evidence = traced(FORCED, id=f"{batch}_0").with_response(lambda response: response.update(id=batch))
    assert verdicts(evidence.with_response(lambda response: response.pop("prompt_token_ids"))) == [(2, "forced")]


@pytest.mark.parametrize("as_saved", [lambda evidence: evidence, plain], ids=["token ids", "plain"])
def test_an_id_that_a_client_sends_every_time_is_told_apart_where_it_can_be(as_saved):
    lengths = [*range(1, 41), 40]
    evidence = Evidence([], [])
    for serial, length in enumerate(lengths, start=1):
        evidence += traced("r " * length + "X! $", budget=length, serial=serial, suffix=f"{serial:08x}")
    entries = as_saved(evidence).receipt()["requests"]
    assert [entry["forced_indices"] for entry in entries] == [[length] for length in range(1, 40)] + [None, None]
    assert entries[-1]["reasons"][0]["code"] == "ambiguous_request"
    assert [entry["forced_indices"] for entry in evidence.receipt(responses=None)["requests"]] == [[n] for n in lengths]


def test_a_log_of_markers_only_says_what_it_could_not_check():
    receipt = traced(FORCED, suffix="0000000a", masked=True).receipt(responses=None)
    assert receipt["requests"][0]["output"]["token_ids"] == [-1, -1, 101, -1, 9]
    assert "could not be checked" in receipt["notes"][-1]


def test_a_marker_that_began_in_the_prompt_is_marked_alike_on_both_sides():
    evidence = traced("x2 a $", prompt="O x1", natural_end="x1 x2", forced_end="x1 x2", suffix="0000000a", masked=True)
    evidence = evidence.edited(lambda commit: commit.update(marks=[[2, 105]]), kind="marks", piece=1)
    assert reasons(evidence, responses=None) == ["sequence_mismatch"]
    assert reasons(evidence.edited(lambda record: record["marks"].insert(0, [0, 105]), kind="output")) == []


def test_twins_of_one_shape_are_not_each_compared_with_every_response(monkeypatch):
    evidence = Evidence([], [])
    for serial in range(1, 101):
        text = " ".join("ra"[int(bit)] for bit in f"{serial:07b}")
        evidence += traced(f"{text} X $", budget=9, serial=serial, suffix=f"{serial:08x}")
    compared, may_be = [], Candidate.may_be
    monkeypatch.setattr(Candidate, "may_be", lambda *pair: compared.append(pair) or may_be(*pair))
    assert evidence.receipt()["status"] == "reconciled"
    assert len(compared) == 100
