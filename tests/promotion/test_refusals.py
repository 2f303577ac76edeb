import re
from pathlib import Path

import msgspec
import pytest

from markertrace.bundles.verify import verify
from markertrace.plans.promotion.evidence import evidence_in
from markertrace.plans.promotion.policy import objections
from markertrace.plans.promotion.switch import load_switch
from tests.plans.rig import markertrace
from tests.promotion.rig import FEW, OLD_IMAGE, write_switch
from tests.qualify.rig import NO_THINKING


def refusals(site, **changes):
    code, printed = site.promote(**changes)
    assert code == 1 and site.untouched and not site.old.seen
    return re.findall(r"^  (\w+): ", printed, re.MULTILINE)


def test_every_reason_is_given_at_once(site):
    changes = {"image": OLD_IMAGE, "revision": "9f1e7ac", "rollback": None, "vouch_no_overlay": None}
    assert refusals(site, **changes) == ["other_image", "other_revision", "overlay_unverified", "no_rollback"]


def test_a_failed_gate(site):
    site.new.fault = lambda path, body, said: path == "/v1/responses" and vars(said).update(status=500)
    site.qualify()
    assert refusals(site) == ["gate_failed"]


def test_one_gate_is_not_all_of_them(site):
    site.qualify("quality", {})
    assert refusals(site) == ["gate_missing"]


def test_a_diagnostic_run(site):
    site.qualify(changes={'purpose = "qualification"': ""})
    assert refusals(site) == ["diagnostic"]


def test_a_run_that_did_not_see_its_image(site):
    site.qualify(flags=())
    assert refusals(site) == ["image_unverified", "revision_unverified"]


def test_a_public_copy(site):
    Path("bundle").rename("original")
    assert markertrace("bundle", "publish", "original", "--out", "bundle")[0] == 0
    assert refusals(site) == ["public_copy"]


@pytest.mark.parametrize(
    ("seen", "labels", "status", "expected"),
    [
        ({"overlay": False}, [], "passed", []),
        ({"overlay": True}, [], "passed", ["overlay"]),
        ({"overlay": False, "format": "markertrace/1"}, [], "passed", ["log_unmatched"]),
        ({"detail": "steps"}, [], "passed", ["diagnostic"]),
        ({}, ["rehearsal", "no-promotion"], "passed", ["rehearsal"]),
        ({}, [], "failed", ["run_failed"]),
    ],
)
def test_what_the_run_recorded(seen, labels, status, expected, qualified, site):
    evidence = evidence_in(verify(qualified))
    evidence.outcome.candidate = msgspec.structs.replace(evidence.candidate, **seen)
    evidence.outcome.labels, evidence.outcome.status = labels, status
    switch = load_switch(write_switch(site.folder, site.url)).switch
    assert [objection.code for objection in objections(evidence, switch)] == expected


def test_a_changed_bundle(site):
    with open("bundle/run.json", "a") as file:
        file.write(" ")
    code, printed = site.promote()
    assert (code, site.serving) == (1, "old") and "changed: run.json" in printed


@pytest.mark.parametrize(("flags", "expected"), [((), 1), (("--dry-run",), 0), (("--dry-run", "--confirm"), 0)])
def test_without_confirmation_the_steps_are_shown_and_nothing_runs(flags, expected, site):
    site.switch(identity=["touch", "identity ran"])
    code, printed = markertrace("promote", "bundle", *flags)
    assert code == expected and site.untouched and not site.old.seen and not Path("identity ran").exists()
    assert all(step in printed for step in ("cp new.conf live.conf", "cp old.conf live.conf", "touch 'identity ran'"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"image": "vllm:latest"}, "a tag can move"),
        ({"revision": "main"}, "`main` can move"),
        ({"rolback": ["true"]}, "Did you mean `rollback`?"),
        ({"rollback": ["no-such-program"]}, "rollback: there is no program"),
        ({"switch": ["cp new.conf live.conf"]}, "No shell is used"),
        ({"switch": ["cp", ["a"]]}, "Do not mix"),
        ({"api_key": "x"}, "MARKERTRACE_API_KEY"),
    ],
)
def test_a_mistake_in_the_switch_file(changes, message, qualified, site):
    switch = write_switch(site.folder, site.url, **changes)
    code, printed = markertrace("promote", qualified, "--switch", switch, "--dry-run")
    assert code == 2 and message in printed


def test_a_skipped_check_must_be_accepted_by_name(site):
    site.qualify(changes={"repeats = 10": 'skip = ["regression", "responses"]', "attempts = 3": "attempts = 1"} | FEW)
    assert refusals(site) == refusals(site, accept_skipped=["responses"]) == ["checks_skipped"]
    code, printed = site.promote(accept_skipped=["responses", "regression"])
    assert code == 0 and "attempts 1 for 3" in printed


def test_gates_that_two_servers_answered(site):
    site.new.fault = lambda path, body, said: "HTTP 504" in str(body) and setattr(site.new, "fingerprint", "old")
    site.qualify()
    assert refusals(site) == ["mixed_servers"]


def test_whoever_confirms_is_told_what_clients_must_send(site):
    site.qualify(changes=FEW | NO_THINKING)
    site.switch()
    assert "The gates ran with enable_thinking=false" in markertrace("promote", "bundle", "--dry-run")[1]
