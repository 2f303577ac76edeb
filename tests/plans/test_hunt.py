"""A hunt with a saved request. ticket/ has what real vLLM streamed and logged for it: its first choice closes twice."""

import itertools
import json
import shutil
from pathlib import Path

import pytest

from markertrace.format import records
from markertrace.studies.sources import open_source
from tests.plans.rig import everything_in, markertrace, outcome_in, run_readme_commands
from tests.plans.standin import read_lines

TICKET = Path(__file__).with_name("ticket")
RECORDED_ID = "anon-request-1"
PLAN = """
name = "ticket"
question = "Who wrote the second close?"
close = 2

[sweep]
seeds = 5
until = "repeated_close"

[gates]
selftest = "any"

[limits]
requests = 5
trace_s = 0.2

[[cases]]
name = "ticket"
request = "ticket.json"
answer = "ABCDEFGH"
"""


@pytest.fixture
def rig(rig):
    """`stream` is what the stand-in answers."""
    (rig.folder / "plan.toml").write_text(PLAN)
    shutil.copy(TICKET / "request.json", rig.folder / "ticket.json")
    log = [records.parse(line) for line in read_lines(TICKET / "server.log")]
    rig.candidate.log.write_bytes(b"".join(each.line() for each in log if each.request == records.NO_REQUEST))
    rig.stream = (TICKET / "response.sse").read_text()
    serials = itertools.count(step=2)

    def replay(handler, body):
        response_id, first = f"chatcmpl-{handler.headers['X-Request-Id']}", next(serials)
        for record in log:
            if RECORDED_ID in record.request:
                name = record.request.replace(RECORDED_ID, response_id)
                rig.candidate.append(record._replace(request=name, serial=first + record.serial).line())
        handler.reply(rig.stream.replace(RECORDED_ID, response_id).encode(), content_type="text/event-stream")

    rig.candidate.behave = replay
    return rig


def run_again(rig, plan, out):
    code, printed = markertrace("run", plan, "--endpoint", rig.candidate.url, "--logs", "candidate.log", "--out", out)
    assert code == 0, printed
    return outcome_in(out)


def test_the_hunt_stops_at_its_hit_says_who_wrote_each_close_and_can_send_it_again(rig):
    code, printed = rig.attach()

    assert code == 0 and len(rig.candidate.probes) == 1, printed
    assert "choice 0, close 1, at index 3, is forced: the budget wrote it" in printed
    assert "choice 0, close 2, at index 13, is sampled: the model wrote it" in printed
    assert "replaced these in the request of ticket: model." in printed
    assert (rig.out / "README.md").read_text().count("replaced these") == 1
    assert [each.right_answer for each in open_source(rig.out).requests()] == [False, True]

    (rig.folder / "ticket.json").unlink()
    again = run_again(rig, "out/reproduce.toml", "again")
    assert (again["request_limit"], again["sweep"]["hunt"]["result"]) == (1, "reproduced")
    run_again(rig, "out/plan.toml", "whole")
    assert rig.candidate.probes == [rig.candidate.probes[0]] * 3

    code, printed = markertrace("run", "out/reproduce.toml", "--rehearse", "--out", "out/again")
    assert code == 2 and "would no longer verify" in printed


def test_the_hunt_stops_at_a_second_close_that_the_text_does_not_show(rig):
    assert "</think>" in rig.stream
    rig.stream = rig.stream.replace("</think>", "")
    assert rig.attach()[0] == 0
    assert (len(rig.candidate.probes), rig.outcome["sweep"]["hunt"]["hit"]) == (1, "ticket.seed-0")


def test_a_public_copy_hides_the_saved_requests_secrets_and_still_reproduces(rig):
    rig.attach()
    assert markertrace("bundle", "publish", "out")[0] == markertrace("bundle", "replay", "out-public")[0] == 0
    assert list(run_readme_commands("out-public")) == [(0, 0)]
    for private in (b"ops@shop.example", b"customer-4711"):
        assert private in everything_in("out") and private not in everything_in("out-public")

    run_again(rig, "out-public/reproduce.toml", "again")
    contents = [message["content"] for message in rig.candidate.probes[-1]["messages"]]
    assert contents[1:4] == ["Mail anon-address-1.", None, "It's sent. '''"]


def test_a_hunts_result_is_its_answer_and_its_readme_names_the_cpu(rig):
    assert "\nAnswer:   Reproduced: ticket.seed-0" in rig.attach()[1]
    assert "This is not a CUDA run." in (rig.out / "README.md").read_text()


def test_a_copy_without_prompts_replays_and_offers_no_reproduction(rig):
    rig.attach()
    assert markertrace("bundle", "publish", "out", "--drop-prompts")[0] == 0
    assert list(run_readme_commands("out-public")) == [(0, 0)]
    assert "reproduce.toml" not in (rig.folder / "out-public/README.md").read_text()
    assert b"Mail " not in everything_in("out-public")


def test_a_body_too_long_for_a_plan_is_sent_again_from_its_file(rig, monkeypatch):
    monkeypatch.setattr("markertrace.plans.run.reproduction.MAX_INLINE_BYTES", 100)
    rig.attach()
    assert 'request = "requests/001-ticket.seed-0.json"' in (rig.out / "reproduce.toml").read_text()
    run_again(rig, "out/reproduce.toml", "again")
    assert rig.candidate.probes[0] == rig.candidate.probes[1]


@pytest.mark.parametrize(
    ("ending", "problem"),
    [("", "ended before its [DONE]"), (f"data: {json.dumps({'error': 'died'})}\n\ndata: [DONE]\n\n", "has an error")],
)
def test_a_stream_that_breaks_off_is_a_failed_request_and_rules_nothing_out(rig, ending, problem):
    rig.stream = rig.stream[: rig.stream.index("data:", 3000)] + ending
    code, printed = rig.attach()
    assert code == 1 and problem in printed
    assert (rig.stops, rig.outcome["sweep"]["hunt"]["result"]) == (["request_failed"], "unknown")
