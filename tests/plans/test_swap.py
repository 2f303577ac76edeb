"""Whatever goes wrong: never a request over the limit, the incumbent back, and the bundle true."""

import json
import shutil
import signal

import pytest

from markertrace.plans.servers.incumbent import smoke_problem
from tests.plans.rig import markertrace, restoration
from tests.plans.standin import EVIDENCE, needs_evidence

#: Where a run can be cut off, and how many requests have been recorded by then.
EVENTS = {
    "before": 0,
    "stop-incumbent": 0,
    "ProcessStarted": 0,
    "start-candidate": 0,
    "inspect": 0,
    "Sending": 1,
    "Replied": 1,
    "inspect-again": 2,
    "restore": 2,
    "seal": 2,
}


def test_a_swap_records_the_incumbent_on_both_sides(rig):
    assert rig.swap()[0] == 0 and rig.as_before
    assert restoration(rig) == ("restored", "passed")
    assert (len(rig.candidate.probes), len(rig.incumbent.probes), len(rig.incumbent.smokes)) == (2, 0, 2)
    for side in map(rig.outcome["restoration"].get, ("before", "after")):
        assert side["identity"]["command_output"] == "one" and "MiB free" in side["resources"]["command_output"]
        assert (
            len(side["config_files"][0]["sha256"]) == 64 and b"python" in (rig.out / side["smoke"]["file"]).read_bytes()
        )
    assert "nothing is left" in markertrace("restore", "out")[1]


@pytest.mark.parametrize(
    ("fault", "words"),
    [("fail", "HTTP 500"), ("hang", "no whole reply"), ("drip", "no whole reply"), ("die", "connection failed")],
)
def test_a_failed_request_is_the_last(rig, fault, words):
    rig.edit("plan.toml", "request_s = 30", "request_s = 1")
    rig.edit("plan.toml", 'only_if = "previous_closed_itself"', "")
    rig.candidate.behave = getattr(rig.candidate, fault)
    assert rig.swap()[0] == 1 and rig.as_before and len(rig.candidate.probes) == 1
    (request,) = rig.outcome["requests"]
    assert words in request["problem"] and rig.stops == ["request_failed"] and rig.outcome["answer"] == "unknown"
    assert restoration(rig) == ("restored", "passed")
    if fault == "die":
        assert (
            rig.check("alive afterwards") == "failed" and b"chatcmpl-first" in (rig.out / "logs/trace.log").read_bytes()
        )


@pytest.mark.parametrize("event", EVENTS)
def test_one_command_finishes_a_killed_run(rig, event):
    assert rig.swap([event, "SIGKILL"])[0] == -signal.SIGKILL
    sent = len(rig.candidate.probes)
    assert "markertrace restore" in markertrace("bundle", "verify", "out")[1]
    assert markertrace("restore", "out")[0] == 0 and rig.as_before
    assert sent == len(rig.candidate.probes) <= len(rig.outcome["requests"]) == EVENTS[event]
    assert rig.stops == ["killed"] and rig.outcome["status"] == "failed"
    assert restoration(rig)[0] == ("not_needed" if event == "before" else "restored")
    if event not in ("before", "stop-incumbent", "ProcessStarted", "start-candidate", "inspect", "Sending"):
        assert rig.outcome["requests"][0]["judged"][0]["closes"][0]["verdict"] == "sampled"


@pytest.mark.parametrize(
    ("event", "name"),
    [("ProcessStarted", "SIGINT"), ("start-candidate", "SIGHUP"), ("inspect", "SIGQUIT"), ("Sending", "SIGTERM")],
)
def test_a_signal_ends_the_work_and_restores(rig, event, name):
    rig.candidate.behave = rig.candidate.hang
    assert rig.swap([event, name])[0] == 1 and rig.as_before
    assert len(rig.candidate.probes) <= len(rig.outcome["requests"]) == EVENTS[event]
    assert rig.stops == ["interrupted"] and name in rig.outcome["stopped"][0]["message"]
    assert restoration(rig) == ("restored", "passed")


def test_a_signal_does_not_interrupt_the_restoration(rig):
    assert rig.swap(["restore", "SIGINT"])[0] == 0 and rig.as_before


@pytest.mark.parametrize(("event", "sent"), [("before", 0), ("send", 0), ("Sending", 1)])
def test_on_a_full_disk_nothing_goes_out_unrecorded(rig, event, sent):
    assert rig.swap([event, "FULL"])[0] == 1 and rig.as_before
    assert len(rig.candidate.probes) == len(rig.outcome["requests"]) == len(list(rig.out.glob("responses/*"))) == sent
    assert rig.stops == ["io_error"] and "No space left" in rig.outcome["stopped"][0]["message"]


def test_a_disk_that_stays_full_still_gets_the_incumbent_back(rig):
    code, printed = rig.swap(["Sending", "FULL_FOR_GOOD"])
    assert code == 1 and rig.as_before and "Operational restoration: restored" in printed
    assert markertrace("restore", "out")[0] == 0
    assert len(rig.candidate.probes) == len(rig.outcome["requests"]) == 1 and rig.outcome["answer"] == "unknown"


@pytest.mark.parametrize(
    ("old", "new", "code"),
    [
        ('["touch", "candidate.up"]', '["false"]', "command_failed"),
        ('["touch", "candidate.up"]', '["sleep", "600"]', "command_failed"),
        ('["touch", "candidate.up"]', '["true"]', "candidate_failed"),
        ('["touch", "candidate.up"]]', '["true"]]\nalive = ["false"]', "candidate_failed"),
        ('["rm", "-f", "incumbent.up"]', '[["rm", "incumbent.up"], ["false"]]', "command_failed"),
    ],
)
def test_a_swap_that_goes_wrong_is_undone(rig, old, new, code):
    rig.edit("plan.toml", "trace_s = 10", f"startup_s = {600 if 'alive' in new else 1}")
    rig.edit("swap.toml", old, new)
    assert rig.swap()[0] == 1 and rig.as_before
    assert rig.stops == [code] and not rig.candidate.probes and restoration(rig)[0] == "restored"


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_an_incumbent_that_lingers_on_a_shared_address_is_not_probed(rig, host):
    rig.edit("plan.toml", "trace_s = 10", "startup_s = 1")
    rig.edit("swap.toml", rig.candidate.url, rig.incumbent.url.replace("127.0.0.1", host))
    rig.edit("swap.toml", '["rm", "-f", "incumbent.up"]', '["true"]')
    assert rig.swap()[0] == 1 and rig.stops == ["incumbent_still_up"] and not rig.incumbent.probes


def test_a_misspelt_restoring_command_is_found_before_anything_is_stopped(rig):
    rig.edit("swap.toml", '["touch", "incumbent.up"]', '["touch incumbent.up"]')
    code, printed = rig.swap()
    assert code == 2 and "incumbent.start" in printed and "No shell" in printed and rig.as_before


@pytest.mark.parametrize(("name", "check"), [("router.conf", "configuration"), ("identity.txt", "identity")])
def test_an_incumbent_that_came_back_different_is_not_restored(rig, name, check):
    rig.edit("swap.toml", '["touch", "candidate.up"]', f'["touch", "candidate.up"], ["cp", "plan.toml", "{name}"]')
    assert rig.swap()[0] == 1 and restoration(rig) == ("failed", "passed")
    assert [each["name"] for each in rig.outcome["restoration"]["checks"] if each["status"] == "failed"] == [check]


def test_a_failed_restoration_can_be_tried_again_and_both_are_kept(rig):
    rig.edit("plan.toml", "trace_s = 10", "restore_s = 2")
    rig.edit("swap.toml", '["touch", "incumbent.up"]', '["false"]')
    code, printed = rig.swap()
    assert code == 1 and "FAILED" in printed and "markertrace restore out" in printed
    rig.edit("swap.toml", '["false"]', '["touch", "incumbent.up"]')
    assert markertrace("restore", "out")[0] == 0 and rig.as_before and rig.outcome["status"] == "failed"
    assert (restoration(rig), restoration(rig, "restoration.2.json")) == (("failed", "not_run"), ("restored", "passed"))


@pytest.mark.parametrize(
    ("replies", "functional", "code"),
    [(["prose"], "failed_before_and_after", 0), (['{"ok":true,"language":"python"}', "prose"], "regressed", 1)],
)
def test_acceptance_is_apart_from_restoration(rig, replies, functional, code):
    rig.incumbent.smoke_replies = replies
    assert rig.swap()[0] == code and restoration(rig) == ("restored", functional)


def test_no_command_is_run_from_a_copied_bundle(rig):
    rig.swap(["inspect", "SIGKILL"])
    shutil.copytree("out", "copy")
    code, printed = markertrace("restore", "copy")
    assert code == 1 and "--swap" in printed and not rig.incumbent.switch.exists()
    assert markertrace("restore", "copy", "--swap", "swap.toml")[0] == 0 and rig.as_before


@pytest.mark.parametrize(
    "reply",
    [
        '```json\n{"language":"python","ok":true}\n```',
        '{"language":"python","ok":1}',
        '{"language":"python","ok":0,"ok":true}',
    ],
)
def test_strict_json_is_strict(reply):
    assert smoke_problem(reply)


@needs_evidence
def test_the_real_incumbents_reply_fails_strict_json():
    smoke = json.loads((EVIDENCE / "context/restoration-smoke.json").read_bytes())
    assert "not strict JSON" in smoke_problem(smoke["observations"][0]["content"])
