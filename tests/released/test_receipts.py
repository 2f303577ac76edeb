"""A release's traces give the receipts that they gave, and its receipts open."""

import json
from pathlib import Path

import pytest

from markertrace.analyzers.analysis import analyze
from markertrace.errors import MarkertraceError
from tests.released.rig import BUNDLES, STORED, copy_bundle, differences, markertrace, read_json

RECEIPTS = STORED / "receipts"
TRACE, STARTUP = BUNDLES / "private/logs/trace.log", BUNDLES / "private/logs/startup.log"
#: The release's default.
RULES = "stop-aware/1"
LOG_FLAGS = ("--logs", TRACE, "--startup-logs", STARTUP, "--rules", RULES, "--planned-rules", RULES)
#: What each receipt was made from, besides those logs.
RESPONSES = {
    "reconciled": BUNDLES / "private/responses",
    "unknown": BUNDLES / "failed/responses/001-roomy.json",
    "logs-only": None,
}


def corrected(name):
    """The release gave masks for requests that were not reconciled, against its own docs."""
    receipt = read_json(RECEIPTS / f"{name}.json")
    for request in receipt["requests"]:
        if request["status"] == "not_reconciled":
            request["forced_indices"] = None
    return receipt


@pytest.mark.parametrize(("name", "exit_code"), [("reconciled", 0), ("unknown", 1), ("logs-only", 0)])
def test_the_command_writes_the_same_receipt(name, exit_code):
    response_flags = ("--response", RESPONSES[name]) if RESPONSES[name] else ()
    markertrace("analyze", *LOG_FLAGS, *response_flags, "--output", "receipt.json", exit_code=exit_code)
    assert differences(corrected(name), read_json("receipt.json")) == []


def test_the_command_prints_the_same_rows():
    printed = markertrace("analyze", *LOG_FLAGS, "--response", RESPONSES["reconciled"], "--format", "jsonl")
    stored = [json.loads(line) for line in (RECEIPTS / "rows.jsonl").read_text().splitlines()]
    assert differences(stored, [json.loads(line) for line in printed.splitlines()]) == []


@pytest.mark.parametrize("name", RESPONSES)
def test_the_function_gives_the_same_receipt(name):
    stored = corrected(name)
    responses = [RESPONSES[name]] if RESPONSES[name] else None
    receipt = analyze(logs=[TRACE], startup_logs=[STARTUP], responses=responses, rules=RULES, planned_rules=RULES)
    assert receipt.status == stored["status"]
    assert differences(stored, receipt.document()) == []
    assert differences(stored["requests"], list(receipt.entries())) == []


@pytest.mark.parametrize("name", RESPONSES)
def test_todays_default_rules_change_only_their_name_and_say_what_a_log_alone_lacks(name):
    expected = corrected(name) | {"rules": "stop-aware/2"}
    receipt = analyze(logs=TRACE, startup_logs=STARTUP, responses=RESPONSES[name]).document()
    if name == "logs-only":
        assert receipt["summary"]["reasons"].pop("no_server_record") == len(receipt["requests"])
        assert {request["reasons"].pop()["code"] for request in receipt["requests"]} == {"no_server_record"}
    assert differences(expected, receipt) == []


@pytest.mark.parametrize(("rules", "name"), [("stop-aware/1", "receipt.json"), ("exact/1", "receipt-exact-1.json")])
def test_the_function_takes_every_keyword_that_it_took(rules, name):
    bundle = BUNDLES / "old-format"
    progress = []
    receipt = analyze(
        logs=[str(bundle / "logs/trace.log")],
        responses=[str(bundle / "responses")],
        startup_logs=[str(bundle / "logs/startup.log")],
        requests=[str(bundle / "requests")],
        rules=rules,
        planned_rules="stop-aware/1",
        ranks=[0, 1],
        tokenizer=None,
        family=None,
        progress=lambda done, total: progress.append((done, total)),
    )
    assert differences(read_json(bundle / "receipts" / name), receipt.document()) == []
    done, total = progress[-1]
    assert (bundle / "logs/trace.log").stat().st_size < done <= total


def test_a_call_that_cannot_run_fails_as_it_did():
    with pytest.raises(MarkertraceError, match=r"missing\.log"):
        analyze(logs=["missing.log"])
    assert "missing.log" in markertrace("analyze", "--logs", "missing.log", exit_code=2)


@pytest.mark.parametrize("name", RESPONSES)
def test_a_receipt_is_reported(name):
    stored = corrected(name)
    markertrace("report", RECEIPTS / f"{name}.json", "--output", "page.html")
    page = Path("page.html").read_text()
    shown = [stored["logs_sha256"], *stored["summary"]["reasons"], *(entry["id"] for entry in stored["requests"])]
    assert [text for text in shown if text not in page] == []


@pytest.mark.parametrize("name", RESPONSES)
def test_a_receipt_is_added_to_a_bundle(name):
    bundle = copy_bundle("private")
    receipt = RECEIPTS / f"{name}.json"
    markertrace("bundle", "add", bundle, receipt, "--role", "receipt")
    markertrace("bundle", "verify", bundle)
    assert (bundle / "receipts" / receipt.name).read_bytes() == receipt.read_bytes()
