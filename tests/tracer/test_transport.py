"""The ring, the writer and the sinks, under a slow, full or capped disk."""

import errno
import os
import re
import threading
from array import array

import pytest
import torch

from markertrace.analyzers.analysis import analyze
from markertrace.analyzers.logs import server_starts, trace_lines
from markertrace.format import records
from markertrace.format.bodies import Commit, End
from markertrace.format.names import request_name
from markertrace.runtime_patches.tracer import encoding, pacing, ring, writer
from markertrace.runtime_patches.tracer.layout import FIELDS, NOT_ARRIVED, Shape
from markertrace.runtime_patches.tracer.requests import Request
from markertrace.runtime_patches.tracer.settings import StepPath, why_not_mapped
from markertrace.selftests.round_trip import rig_log
from tests.tracer.rigs import MARKERS, Traced

BOTH_RINGS = pytest.mark.parametrize("path", [StepPath("direct", "copied"), StepPath("direct", "mapped")])


def slabs(*values):
    return torch.tensor(values, dtype=torch.int32)[:, None, None].expand(-1, FIELDS, 1)


def test_a_slab_is_read_only_when_every_word_of_it_has_landed():
    transport = ring.Ring(Shape(4, 1, 16, 16), pinned=False)
    transport.push(slabs(1, 2, 3))
    transport._array[1, 5] = NOT_ARRIVED
    assert transport.pop()[:, 0, 0].tolist() == [1]
    transport._array[1, 5] = 2
    assert transport.pop()[:, 0, 0].tolist() == [2, 3]


@pytest.mark.parametrize(
    ("slots", "drafts", "steps", "mebibytes"),
    [(1024, 0, 512, 32), (1024, 3, 512, 128), (1024, 15, 157, 128), (1024, 24, 100, 128), (4096, 15, 64, 256)],
)
def test_the_ring_is_capped_in_bytes_but_holds_64_full_steps(slots, drafts, steps, mebibytes):
    capacity = ring.capacity_for(Shape(slots, drafts + 1, 16, 16))
    pinned_block = 1 << (capacity * FIELDS * (drafts + 1) * 4 - 1).bit_length()
    assert (capacity // slots, pinned_block >> 20) == (steps, mebibytes)


@BOTH_RINGS
def test_requests_are_whole_across_the_rings_end(device, tmp_path, monkeypatch, path):
    monkeypatch.setattr(ring, "MAX_STEPS", 1)
    traced = Traced(device, tmp_path, path=path)
    for budget, name in enumerate("abc", start=6):
        traced.add(name, budget)
    for _ in range(12):
        traced.step("a", "b", "c")
        traced.tracer.writer.drain()
    assert traced.tracer.ring.head > 2 * traced.tracer.ring.capacity
    assert [entry["forced_indices"] for entry in traced.entries().values()] == [[5], [6], [7]]


@BOTH_RINGS
def test_a_stalled_disk_never_stalls_a_step_and_costs_only_the_requests_it_drops(device, tmp_path, monkeypatch, path):
    monkeypatch.setattr(ring, "MAX_STEPS", 1)
    traced = Traced(device, tmp_path, path=path)
    stalled, freed, write = threading.Event(), threading.Event(), traced.log._sink.write
    monkeypatch.setattr(traced.log._sink, "write", lambda lines: (stalled.set(), freed.wait(), write(lines))[2])
    traced.add("before", 1)
    traced.step("before")
    traced.tracer.writer.start()
    stalled.wait()
    traced.add("during", 1)
    for _ in range(17):
        traced.step("during")
    freed.set()
    traced.tracer.writer.stop(60)
    traced.add("after", 1)
    traced.step("after")
    assert traced.reasons() == {"before": [], "during": ["tracer_gave_up"], "after": []}
    written = list(map(records.parse, trace_lines(tmp_path / "trace")))
    assert [r.body for r in written if r.kind == "dropped"] == [b'{"requests":1,"lines":0}']
    about_the_process = {r.kind.rstrip(records.CONTINUED) for r in written if r.request == records.NO_REQUEST}
    assert about_the_process == set(records.PROCESS_KINDS)


@pytest.mark.parametrize(
    ("confidential", "has_uva", "said"),
    [(True, True, "Confidential Computing"), (None, False, "unified virtual addressing"), (False, True, "^$")],
)
def test_the_ring_is_not_mapped_under_confidential_computing_or_without_uva(confidential, has_uva, said):
    assert re.search(said, why_not_mapped({"type": "cuda", "confidential_compute": confidential}, has_uva))


@pytest.mark.parametrize("with_orjson", [True, False])
def test_the_writers_quick_commit_is_the_shared_types_text(monkeypatch, with_orjson):
    if not with_orjson:
        monkeypatch.setattr(encoding, "orjson", None)
    commit = Commit(7, "LLFN", [0, 154842, 2**31 - 1, 5])
    tokens = encoding.encode_tokens(array("i", commit.tokens).tobytes())
    text = Commit.encode(commit.position, commit.observations, tokens)
    assert text == encoding.encode(commit.to_json()) == b'{"at":7,"seen":"2LFN","tokens":[0,154842,2147483647,5]}'


def test_ranks_that_count_nearly_as_many_requests_start_their_rounds_together(monkeypatch):
    def next_round(now, live_requests):
        monkeypatch.setattr(pacing.time, "time", lambda: now)
        return now + pacing.until_next_round(pacing.period_for(live_requests))

    assert [next_round(999.05, 64), next_round(999.7, 70)] == pytest.approx([999.75, 999.75])
    assert {pacing.period_for(live_requests) for live_requests in range(2000)} == {0.5, 0.75, 1.0}


def test_the_writer_pauses_between_requests_once_its_turn_is_over(device, tmp_path, monkeypatch):
    traced, pauses = Traced(device, tmp_path), []
    for name in "abcd":
        traced.add(name, 1)
    traced.step(*"abcd")
    monkeypatch.setattr(pacing, "TURN_S", -1)
    monkeypatch.setattr(pacing.time, "sleep", pauses.append)
    traced.tracer.writer.drain()
    assert len(pauses) >= 2 * 4 + 3  # twice for each request, and between the steps of collating


def test_two_restores_of_one_snapshot_are_judged_rightly_or_not_at_all(device, tmp_path, monkeypatch):
    """Both have the same process name, and count their requests and lines from the same numbers."""
    monkeypatch.setattr("markertrace.selftests.round_trip.process_identity", lambda *_: "00000000.0.aaaaaa")
    folders = [tmp_path / "first", tmp_path / "second"]
    for budget, folder in enumerate(folders, start=1):
        traced = Traced(device, folder)
        for name in (folder.name, "same id"):
            traced.add(name, budget)
        for _ in range(2):
            traced.step(folder.name, "same id")
        traced.entries()
    together = analyze(logs=[f / "trace" for f in folders], responses=[f / "responses" for f in folders])
    assert [(entry["id"], entry["forced_indices"]) for entry in together.entries()] == [
        ("first", [0]),
        ("same id", None),
        ("second", [1]),
        ("same id", None),
    ]


def test_the_queue_of_new_requests_is_bounded(device, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "MAX_QUEUED", 1)
    traced = Traced(device, tmp_path)
    traced.add("queued", 1)
    traced.add("refused", 1)
    traced.step("queued", "refused")
    entries = traced.entries()
    assert entries["queued"]["status"] == "reconciled"
    assert "dropped 1 requests" in entries["refused"]["reasons"][0]["message"]


def test_a_full_disk_costs_only_the_requests_whose_lines_it_drops(device, tmp_path, monkeypatch):
    traced, write, room = Traced(device, tmp_path), os.write, [40]

    def nearly_full(descriptor, data):
        if not room:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(descriptor, data[: room.pop()])

    for name in ("before", "torn", "dropped", "after"):
        with monkeypatch.context() as patch:
            if name in ("torn", "dropped"):
                patch.setattr(os, "write", nearly_full)
            traced.add(name, 1)
            traced.step(name)
            traced.rig.remove(name)
            traced.tracer.writer.drain()
    entries = traced.entries()
    assert [entry["status"] for entry in entries.values()] == ["reconciled", "unknown", "unknown", "reconciled"]
    assert "lines, as its output was slow or full" in entries["dropped"]["reasons"][0]["message"]


def test_under_a_cap_the_oldest_files_go_and_each_that_stays_has_its_header(tmp_path):
    log = rig_log(tmp_path, MARKERS, "cpu", max_bytes=1 << 20)
    for serial in range(4000):
        log.write(Request("id", serial, 0, name="id"), Commit(0, "L" * 200, list(range(200))))
        log.flush()
    files = sorted(tmp_path.iterdir())
    assert 3 << 18 <= sum(file.stat().st_size for file in files) <= 1 << 20
    assert all(server_starts([file])[0].reasons == [] for file in files)


def test_a_file_that_an_operator_deletes_is_begun_again(tmp_path):
    log = rig_log(tmp_path, MARKERS, "cpu")
    next(tmp_path.iterdir()).unlink()
    for serial in range(2):
        log.write(Request("id", serial, 0, name="id"), End(0, 0))
        log.flush()
    assert server_starts([tmp_path])[0].reasons == []


def test_a_long_request_is_written_before_it_ends(device, tmp_path):
    traced = Traced(device, tmp_path)
    traced.add("a", None)
    for _ in range(26):
        traced.step("a", drafts=3)
    traced.tracer.writer.drain()
    assert [r.kind for r in map(records.parse, trace_lines(tmp_path / "trace")) if r.request == "a"] == [
        "request",
        "commit",
    ]


def test_an_idle_engines_last_tokens_are_written_though_no_end_has_come(device, tmp_path):
    traced = Traced(device, tmp_path)
    traced.add("a", None)
    for _ in range(2):
        traced.step("a")
        traced.tracer.writer.drain()
    assert traced.logged("a", "commit") == []
    traced.tracer.writer.drain()
    assert [commit["tokens"] for commit in traced.logged("a", "commit")] == [traced.outputs["a"]]


@pytest.mark.parametrize("size", [0, 700, 801, 802, 803, 5000])
def test_any_record_fits_in_short_lines_and_comes_back_whole(size):
    body = b"x y " * (size // 4) + b"z" * (size % 4)
    lines = records.lines("0123abcd.0.aaaaaa", 10**9, "header", request_name("n" * 96), 7, 99, body)
    assert max(map(len, lines)) < 900
    assert b"".join(records.parse(line).body for line in lines) == body


def test_a_repeated_header_is_cut_at_the_same_places():
    early, late = (
        records.lines("0123abcd.0.aaaaaa", sequence, "header", "-", 0, 0, b"x" * 2000) for sequence in (6, 10**9)
    )
    assert [records.parse(line).body for line in early] == [records.parse(line).body for line in late]
