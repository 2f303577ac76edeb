"""The analyzer as a library: the public function, and the rules on values that were never in a file."""

import json

import pytest

from markertrace.analyzers.analysis import analyze
from markertrace.analyzers.facts.client import Choice
from markertrace.analyzers.facts.native import LoggedRequest, ProcessRecords, RequestKey
from markertrace.analyzers.logs import InMemory
from markertrace.analyzers.receipts.entry import Entry
from markertrace.analyzers.verdicts.judgement import judge
from markertrace.analyzers.verdicts.ranks import trace_of
from markertrace.analyzers.verdicts.sets import STOP_AWARE_1
from markertrace.analyzers.verdicts.starts import judge_start
from markertrace.errors import MarkertraceError
from markertrace.format.bodies import Commit, Settings, StoreRow, Stores
from markertrace.format.header import Header
from tests.traces import Story, compact, header, traced

HEALTHY = traced("r r X! a $")


@pytest.mark.parametrize("spelled", [str, bytes, lambda path: path], ids=["str", "bytes", "Path"])
def test_one_path_stands_for_a_list_of_one(tmp_path, spelled):
    log, responses = HEALTHY.write(tmp_path)
    request = tmp_path / "request.json"
    request.write_bytes(compact({"messages": []}))
    paths = {"logs": log, "startup_logs": log, "responses": responses, "requests": request}
    alone = analyze(**{name: spelled(path) for name, path in paths.items()}).document()
    assert alone == analyze(**{name: [path] for name, path in paths.items()}).document()
    assert alone["status"] == "reconciled"


def test_one_path_that_is_missing_is_named_whole():
    with pytest.raises(MarkertraceError, match=r"Cannot read /no/such/server\.log"):
        analyze(logs="/no/such/server.log")


def test_bytes_in_memory_give_the_receipt_of_the_same_files(tmp_path):
    log, responses = HEALTHY.write(tmp_path)
    assert HEALTHY.receipt() == analyze(logs=log, responses=responses).document()


def test_the_document_is_just_what_its_file_loads_as():
    receipt = analyze(logs=InMemory("log", HEALTHY.log), responses=[])
    assert repr(receipt.document()) == repr(json.loads(b"".join(receipt.chunks())))


def test_an_entry_comes_back_from_its_json_unchanged():
    evidence = traced("r r X! r X a $ a") + traced("r X $", id="b", serial=2).without(kind="request")
    for written in evidence.receipt()["requests"]:
        assert json.loads(Entry.from_json(written).encode()) == written


def test_progress_reaches_its_total():
    reports = []
    HEALTHY.receipt(
        requests=InMemory("request", compact({"messages": []})), progress=lambda *both: reports.append(both)
    )
    done, total = reports[-1]
    assert done == total > len(HEALTHY.log)


def test_rules_that_need_a_response_are_not_silently_dropped_without_one():
    receipt = HEALTHY.receipt(responses=None, rules="exact/1")
    assert receipt["rules"] == "stop-aware/1"
    assert "exact/1 needs a response" in receipt["notes"][0]
    assert len(HEALTHY.receipt(responses=None, rules="stop-aware")["notes"]) == 1


def test_the_rules_judge_records_that_were_never_written():
    process = ProcessRecords("engine", 0, False, [], [], [Header.from_json(header(Story("", ranks=1)))], None)
    start = judge_start(STOP_AWARE_1, [process], signs_of_loss="")
    records = [
        Settings(1, None, last_open=0, last_close=-1, budget=1, max_tokens=9, max_length=99, stop_ids=[9]),
        Stores([StoreRow(2, 2, 0, 1, 101, 1.5, 0.25, 1, 1, 0, -1)]),
        Commit(1, "LFL", [1, 101, 9]),
    ]
    trace = trace_of(STOP_AWARE_1, LoggedRequest(RequestKey(b"a", "engine", b"1"), {0: records}), start)
    judgement = judge(STOP_AWARE_1, trace, Choice("a test", tokens=[1, 101, 9], finish_reason="stop"))
    assert (judgement.status, judgement.forced_indices) == ("reconciled", [1])
