"""Logs as people save them: exported, compressed or damaged. One that cannot be read is named, with the way out."""

import bz2
import json
import lzma
import sys
from pathlib import Path

import pytest

from markertrace.analyzers import loading
from markertrace.analyzers.analysis import analyze
from markertrace.analyzers.inputs import sources
from markertrace.analyzers.logs import InMemory
from markertrace.errors import MarkertraceError
from tests.analyzer.carriers import carried, coloured, slurm
from tests.conftest import ROOT
from tests.traces import IDS, traced

LOGS = Path(__file__).with_name("logs")
DEMO = ROOT / "examples/demo"
ONE = traced("r r X! a $")


def of_the_demo(logs):
    return analyze(logs=logs, responses=DEMO / "responses").document()


def first_reason(log, evidence=ONE):
    return evidence.entry(logs=InMemory("saved", log))["reasons"][0]


def test_a_csv_export_gives_the_demos_verdicts():
    receipt = of_the_demo(LOGS / "csv-export/logs.csv")
    assert receipt["status"] == "reconciled"
    assert receipt["requests"] == of_the_demo(DEMO / "logs")["requests"]


def test_a_csv_export_may_have_the_newest_row_first():
    title, *rows = (LOGS / "csv-export/logs.csv").read_bytes().splitlines(keepends=True)
    newest_first = InMemory("logs.csv", b"".join([title, *reversed(rows)]))
    assert of_the_demo(newest_first)["requests"] == of_the_demo(DEMO / "logs")["requests"]


@pytest.mark.parametrize("large_bytes", [loading.LARGE_BYTES, 1], ids=["small", "large"])
def test_a_zstd_file_beside_a_readable_one_is_named_in_each_reason(monkeypatch, large_bytes):
    monkeypatch.setattr(loading, "LARGE_BYTES", large_bytes)
    entries = of_the_demo(LOGS / "zstd-rotated")["requests"]
    assert len(entries) == 3
    for entry in entries:
        assert "server.log.1.zst holds zstd data; unpack it with `zstd -d`" in entry["reasons"][0]["message"]


@pytest.mark.parametrize(
    ("content", "way_out"),
    [
        ((LOGS / "zstd-rotated/server.log.1.zst").read_bytes(), "zstd -d"),
        (b"\x04\x22\x4d\x18....", "lz4 -d"),
        (b"\x1b\x00\xa1\x93", "if it is compressed, unpack it"),
        (ONE.log.decode().encode("utf-16-le"), "save it as UTF-8"),
    ],
    ids=["zstd", "lz4", "no magic", "utf-16 with no mark"],
)
def test_an_unreadable_file_is_named_even_if_no_verdict_needs_it(content, way_out):
    logs = [InMemory("older", content), InMemory("worker.log", ONE.log), InMemory("notes.txt", b"second try\n")]
    for receipt in ONE.receipt(logs=logs), ONE.receipt(logs=logs, responses=None):
        assert receipt["requests"][0]["closes"][0]["verdict"] == "forced"
        (note,) = (note for note in receipt["notes"] if "could be read" in note)
        assert "older holds" in note and way_out in note and "notes.txt" not in note
    assert first_reason(content)["message"].count(way_out) == 1
    assert way_out in ONE.entry(responses=InMemory("response", content))["reasons"][0]["message"]


def test_many_unreadable_files_are_counted():
    logs = [InMemory(f"{number}.zip", b"PK\x03\x04") for number in range(10)]
    assert "7 more" in " ".join(ONE.receipt(logs=logs)["notes"])


@pytest.mark.parametrize(("name", "compress"), [("xz", lzma.compress), ("bzip2", bz2.compress)])
@pytest.mark.parametrize("damage", [lambda data: data[:99], lambda data: data[:30] + bytes(9) + data[39:]])
def test_a_cut_or_damaged_compressed_file_says_so(name, compress, damage):
    said = f"{name} file that is cut or damaged"
    assert said in first_reason(damage(compress(ONE.log)))["message"]
    entries = ONE.receipt(responses=InMemory("response", damage(compress(ONE.jsonl))))["requests"]
    assert said in entries[-1]["reasons"][0]["message"]


@pytest.mark.parametrize("compress", [lzma.compress, bz2.compress])
def test_responses_have_the_same_limit_on_unpacked_size(monkeypatch, compress):
    monkeypatch.setattr(sources, "RATIO_ALLOWANCE", 1 << 20)
    entry = ONE.entry(responses=InMemory("response", compress(b"\n" * 3_000_000)))
    assert entry["reasons"][0]["code"] == "past_limit"


def test_a_python_without_lzma_says_how_to_unpack(monkeypatch):
    log = lzma.compress(ONE.log)
    monkeypatch.setitem(sys.modules, "lzma", None)
    with pytest.raises(MarkertraceError, match=r"no lzma module to read saved\. Run `xz -d`"):
        first_reason(log)


def test_fluentds_lines_are_not_held_as_one(monkeypatch):
    monkeypatch.setattr(sources, "MAX_LINE", 8000)
    log = carried("fluentd, unmarked", b"INFO a line of vLLM's own\n" * 3000 + ONE.log)
    assert ONE.entry(logs=InMemory("saved", log))["status"] == "reconciled"


def test_lines_that_unbuffered_slurm_cut_name_its_flag():
    cut = "\n".join(slurm(ONE.log.decode().splitlines(), size=200))
    assert "srun -u" in first_reason(cut.encode())["message"]
    incomplete = ONE.without(kind="stores")
    assert "srun -u" not in first_reason(carried("slurm", incomplete.log), incomplete)["message"]


def test_a_pretty_printed_journal_names_the_form_that_can_be_read():
    entries = ({"__CURSOR": "s=1", "MESSAGE": list(line.encode())} for line in coloured(ONE.log.decode().splitlines()))
    pretty = "\n".join(json.dumps(entry, indent="\t", separators=(",", " : ")) for entry in entries)
    assert "-o json" in first_reason(pretty.encode())["message"]


def with_the_boundary_off(step):
    step["boundary_metadata"][0] = 0


def with_a_match_only_for_the_close(step):
    (entry,) = step["committed"]
    entry["marker_matches_store"] &= entry["token"] == IDS["X"]


@pytest.mark.parametrize(
    ("change", "code", "cause"),
    [
        (with_the_boundary_off, "contradictory_records", "enforce no stop"),
        (with_a_match_only_for_the_close, "contradictory_records", "forced phrase"),
        (lambda step: step.update(rank=-1), "malformed_record", "torch.distributed"),
    ],
)
def test_sound_anvil_records_that_the_frozen_rules_refuse_say_so(change, code, cause):
    reason = traced("r r p! X! a $", anvil=True).edited(change, kind="step").entry(rules="exact/1")["reasons"][0]
    assert reason["code"] == code
    assert "may be sound" in reason["message"] and cause in reason["message"]


def test_an_anvil_trace_with_no_stop_ids_names_the_rules_that_need_none():
    evidence = traced("r r X! a $", anvil=True).edited(lambda step: step.update(boundary_enabled=False), kind="step")
    (reason,) = evidence.entry(rules="stop-aware/1")["reasons"]
    assert reason["code"] == "stop_mismatch"
    assert "has no stop ids" in reason["message"] and "--rules exact" in reason["message"]
    assert evidence.entry(rules="exact")["status"] == "reconciled"


def test_a_response_that_the_older_tracer_skipped_names_what_it_records():
    evidence = traced("r r X! a $", anvil=True)
    responses = InMemory("responses", evidence.jsonl + traced("a $", id="untraced").jsonl)
    assert "budget of 64" in evidence.receipt(responses=responses)["requests"][1]["reasons"][0]["message"]
