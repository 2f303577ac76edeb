"""An excerpt gives the entries that the whole logs do."""

import gzip
from dataclasses import replace

import pytest

from markertrace.analyzers.analysis import analyze
from markertrace.analyzers.inputs import sources
from markertrace.errors import Refused
from markertrace.format import records
from markertrace.lookup import excerpt, reading, search, sieve
from markertrace.lookup.excerpt import take_excerpt
from markertrace.lookup.show import look_up
from tests.analyzer.carriers import CARRIERS, carried
from tests.corpus import cases
from tests.traces import Evidence, Story, compact, header, parsed, traced

ID = "chatcmpl-team/ticket-7"
RANK_1 = "0123abcd.1.aaaaaa"


@pytest.fixture(autouse=True)
def small_logs_are_sieved_too(monkeypatch):
    monkeypatch.setattr(excerpt, "READ_IN_FULL", 0)
    monkeypatch.setattr(reading, "BLOCK", 8191)
    monkeypatch.setattr(search, "WINDOW", 700)


def request(output, name, serial, **details):
    """Its own lines, with no header."""
    evidence = traced(output, id=name, serial=serial, suffix=f"{serial:08x}", time=1000 + serial, **details)
    return [line for line in evidence.lines if parsed(line).request != records.NO_REQUEST]


def others(first, count=12):
    return [line for n in range(first, first + count) for line in request("r X a $", f"chatcmpl-other-{n}", n)]


START = [line for line in traced("r $").lines if parsed(line).request == records.NO_REQUEST]
OURS = request("r r X! a $", ID, 50)
TWIN = request("r r X a $", ID, 90, budget=9)
LOG = [*others(1), *START, *others(20), *OURS, *others(60), *TWIN, *others(100)]


def outcomes(receipt):
    """All but the messages, which may name a line by its number."""
    return [entry | {"reasons": cases.codes(entry)} for entry in receipt.entries()]


def agreed(folder, content, request_id=ID):
    (folder / "log").write_bytes(content)
    found = outcomes(look_up(request_id, folder)[1])
    assert found == outcomes(analyze(logs=folder, ids=[request_id]))
    return found


def verdicts(entries):
    return [(entry["status"], *(close["verdict"] for close in entry["closes"])) for entry in entries]


@pytest.mark.parametrize("name", CARRIERS)
def test_every_carrier_gives_the_same_entries_and_period(tmp_path, name):
    entries = agreed(tmp_path, carried(name, b"".join(LOG)))
    assert verdicts(entries) == [("reconciled", "forced"), ("reconciled", "sampled")]
    assert take_excerpt("absent", tmp_path).period == (1001, 1111)


@pytest.mark.parametrize("name", ["docker, cut small", "kubernetes, cut", "journald json, as bytes"])
def test_a_carrier_that_begins_in_the_middle_of_a_file_is_noticed(tmp_path, name):
    content = b"".join([*START, *others(1), *OURS, *others(20)]) + carried(name, b"".join([*TWIN, *others(60)]))
    assert len(agreed(tmp_path, content)) == 2


def test_the_sieve_drops_most_of_a_plain_log(tmp_path):
    (tmp_path / "log").write_bytes(b"".join(LOG))
    (source,) = sources.expand(tmp_path)
    kept = b"".join(sieve.Sieve("ticket-7", ()).blocks(source, print)).splitlines(keepends=True)
    assert {*START, *OURS, *TWIN} <= set(kept)
    assert len(kept) < len(LOG) / 5


def about_rank_1(kind, serial, body, process=RANK_1):
    return records.lines(process, 999, kind, records.NO_REQUEST, serial, 0, compact(body))


@pytest.mark.parametrize(
    ("lines", "code"),
    [
        (about_rank_1("selftest", 7, {"status": "failed", "failure": "x" * 2000}), "selftest_failed"),
        (about_rank_1("header", 0, header(Story("", ranks=4))), "conflicting_records"),
        (about_rank_1("header", 0, header(Story("")), "0123abcd.1.bbbbbb"), "conflicting_records"),
        (about_rank_1("dropped", 2, {"requests": "many"}), "malformed_record"),
    ],
    ids=["failed selftest", "another header", "another process", "malformed count"],
)
def test_a_record_about_the_process_counts_wherever_it_lies(tmp_path, lines, code):
    for place in (25, len(LOG) - 25):
        entries = agreed(tmp_path, b"".join([*LOG[:place], *lines, *LOG[place:]]))
        assert [entry["reasons"] for entry in entries] == [[code]] * 2


def test_a_process_whose_header_is_lost_counts(tmp_path):
    stray = [parsed(line)._replace(process="0123abcd.1.bbbbbb").line() for line in others(200, 1)[:2]]
    assert verdicts(agreed(tmp_path, b"".join([*stray, *LOG]))) == [("unknown", "unknown")] * 2


def test_a_count_of_drops_explains_a_lost_record(tmp_path):
    cut = Evidence(OURS, []).without(kind="stores", rank=1).lines
    dropped = about_rank_1("dropped", 2, {"requests": 0, "lines": 5})
    (tmp_path / "log").write_bytes(b"".join([*START, *cut, *others(1), *dropped, *others(60)]))
    (entry,) = look_up(ID, tmp_path)[1].entries()
    assert "dropped 0 requests and 5 lines" in entry["reasons"][0]["message"]


def test_requests_in_the_older_format_beside_ours_block_the_answer(tmp_path):
    assert agreed(tmp_path, b"".join([*LOG, *traced("r X a $", anvil=True).lines, *others(200)])) == []
    assert cases.codes(look_up(ID, tmp_path)[1].head) == ["mixed_formats"]


def test_every_stored_case_gives_the_same_entries():
    compared = 0
    for name in cases.names():
        logs = sorted((cases.CASES / name).glob("worker.log*"))
        if "past-the-limit" in name:
            continue
        whole = outcomes(analyze(logs=logs))
        for request_id in {entry["id"] for entry in whole} - {None}:
            found = [entry for entry in outcomes(look_up(request_id, logs)[1]) if entry["id"] == request_id]
            assert found == [entry for entry in whole if entry["id"] == request_id], name
            compared += 1
    assert compared > 100


@pytest.mark.parametrize("request_id", ["7", "odd id \u00e9", "x" * 200, "x" * 86, "/"])
def test_an_id_of_any_spelling_finds_each_of_its_outputs(tmp_path, monkeypatch, request_id):
    monkeypatch.setattr(sieve, "MAX_MATCHES", 20)
    names = [f"chatcmpl-{request_id}", f"1_chatcmpl-{request_id}", f"1_cmpl-{request_id}-2", f"resp_{request_id}_3"]
    lines = list(START)
    for number, name in enumerate(names):
        lines += [*others(100 * number, 6), *request("r r X! a $", name, 500 + number)]
        lines += request("r X a $", f"{name} not", 600 + number)
    assert verdicts(agreed(tmp_path, b"".join(lines), request_id)) == [("reconciled", "forced")] * 4


def test_files_of_every_form_are_read_together(tmp_path):
    (tmp_path / "a.gz").write_bytes(gzip.compress(b"".join(START)))
    (tmp_path / "empty").touch()
    long_line = b"x" * 50_000 + b"\n"
    assert verdicts(agreed(tmp_path, long_line + b"".join([*others(1), *OURS]).rstrip())) == [("reconciled", "forced")]


def test_another_engine_does_not_come_into_it(tmp_path):
    other = replace(traced("r X a $", engine="ffffffff"), responses=[])
    agreed(tmp_path, other.log + b"".join(LOG))
    assert [server["engine"] for server in look_up(ID, tmp_path)[1].head["servers"]] == ["0123abcd"]


def test_a_line_past_the_limit_stops_it(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "MAX_LINE", 1 << 20)
    (tmp_path / "log").write_bytes(b"".join(LOG) + b"x" * 3_000_000)
    with pytest.raises(Refused, match="longer than the limit of 1 MiB"):
        take_excerpt(ID, tmp_path)
