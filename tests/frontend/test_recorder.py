"""The server's record: what it holds, and what becomes of it under a slow, full or capped disk."""

import errno
import json
import multiprocessing
import os
import threading
import time
from types import SimpleNamespace

import pytest
from vllm.v1.engine import FinishReason

from markertrace.format import records
from markertrace.format.header import Markers
from markertrace.format.names import request_name
from markertrace.runtime_patches.frontend import recorder as module
from markertrace.runtime_patches.frontend.outputs import FinishedOutput
from markertrace.runtime_patches.frontend.recorder import Recorder
from markertrace.runtime_patches.tracer.disclosure import Disclosure
from markertrace.runtime_patches.tracer.sinks import FRONT_END_FILES, Folder
from tests.frontend.rig import SUFFIX, FrontEnd

PROCESS = "0123abcd.0.aaaaaa"
MARKERS = Markers((5,), (12, 13), (12, 13))


def recorder_in(folder, markers_only=False, max_bytes=None):
    sink = Folder(folder, PROCESS, max_bytes, stem=FRONT_END_FILES)
    return Recorder(PROCESS, sink, MARKERS, Disclosure(markers_only, {"turn_start": [30]}))


def logged(folder):
    """The JSON of each whole record, by its request's name. That of the last report of drops is under "-"."""
    lines = [line for file in sorted(folder.iterdir()) for line in file.read_bytes().splitlines()]
    found = (records.parse(line, records.SERVER_PREFIX) for line in lines)
    return {record.request: json.loads(record.body) for record in found if record}


def serve(front, name, tokens=(7, 8), **params):
    front.add(name, **params)
    assert front.step(name, tokens, FinishReason.LENGTH)


def test_an_output_is_recorded_by_the_name_and_suffix_that_the_workers_log(tmp_path):
    recorder, began = recorder_in(tmp_path), int(time.time())
    serve(FrontEnd(recorder), "an odd id é")
    assert logged(tmp_path) == {}  # the event loop writes nothing
    recorder.drain()
    record = logged(tmp_path)[request_name("an odd id é")]
    assert began <= record.pop("time") <= time.time()
    assert record == {"suffix": SUFFIX, "length": 2, "finish_reason": "length", "digest": records.digest_of([7, 8])}


def test_an_id_that_vllm_left_as_it_was_has_no_suffix(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_DISABLE_REQUEST_ID_RANDOMIZATION", "1")
    recorder = recorder_in(tmp_path)
    serve(FrontEnd(recorder), "a")
    recorder.drain()
    assert "suffix" not in logged(tmp_path)[f"a-{SUFFIX}"]


def test_with_markers_only_it_has_marks_and_no_text(tmp_path):
    recorder = recorder_in(tmp_path, markers_only=True)
    front = FrontEnd(recorder)
    front.add("a", prompt=[5, 12], stop_token_ids=[31])
    front.step("a", [13, 77, 12, 30, 12, 13, 31], FinishReason.STOP, stop_reason="a user's words")
    recorder.drain()
    record = logged(tmp_path)["a"]
    assert record["marks"] == [[0, 13], [3, 30], [4, 12], [5, 13], [6, 31]]
    assert (record["stop_reason"], "digest" in record) == ("", False)


def test_a_stalled_disk_never_stalls_an_output_and_what_does_not_fit_is_counted(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "MAX_QUEUED", 1)
    recorder = recorder_in(tmp_path)
    front, stalled, freed, write = FrontEnd(recorder), threading.Event(), threading.Event(), recorder._sink.write
    monkeypatch.setattr(recorder._sink, "write", lambda lines: (stalled.set(), freed.wait(), write(lines))[2])
    serve(front, "before")
    recorder.start()
    stalled.wait()
    for name in ("queued", "dropped", "dropped-too"):
        serve(front, name)
    recorder.stop(timeout_s=0.01)  # nor an exit
    freed.set()
    recorder.stop(timeout_s=60)
    assert logged(tmp_path).keys() == {"before", "queued", "-"}
    assert logged(tmp_path)["-"] == {"requests": 2, "lines": 0}


def test_a_full_disk_costs_only_the_lines_that_it_drops(tmp_path, monkeypatch):
    def full(descriptor, data):
        raise OSError(errno.ENOSPC, "No space left on device")

    recorder = recorder_in(tmp_path)
    front = FrontEnd(recorder)
    serve(front, "dropped")
    with monkeypatch.context() as patch:
        patch.setattr(os, "write", full)
        recorder.drain()
    serve(front, "after")
    recorder.drain()
    assert (logged(tmp_path).keys(), logged(tmp_path)["-"]) == ({"after", "-"}, {"requests": 0, "lines": 1})


def test_an_output_that_cannot_be_described_costs_only_its_own_record(tmp_path):
    recorder = recorder_in(tmp_path)
    front = FrontEnd(recorder)
    serve(front, "spoilt", tokens=[-1])
    serve(front, "after")
    recorder.drain()
    assert (logged(tmp_path).keys(), logged(tmp_path)["-"]) == ({"after", "-"}, {"requests": 1, "lines": 0})


def test_a_burst_keeps_to_the_cap(tmp_path):
    recorder = recorder_in(tmp_path, max_bytes=1 << 20)
    for number in range(10_000):
        recorder.finished(None, FinishedOutput(f"id{number}-{SUFFIX}", None, [7], "length", None, False))
    recorder.drain()
    assert 1 << 19 <= sum(file.stat().st_size for file in tmp_path.iterdir()) <= 1 << 20
    assert "id9999" in logged(tmp_path)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_servers_each_write_their_own_file_as_they_exit(tmp_path, monkeypatch):
    def one_server(name):
        config = SimpleNamespace(reasoning_config=None, model_config=None)
        serve(FrontEnd(module.recorder_for(SimpleNamespace(vllm_config=config, output_processor=kept_alive))), name)

    kept_alive = FrontEnd().processor
    monkeypatch.setenv("MARKERTRACE_DIR", str(tmp_path))
    monkeypatch.setattr(module, "ROUND_S", 600)
    servers = [multiprocessing.get_context("fork").Process(target=one_server, args=[name]) for name in "ab"]
    for server in servers:
        server.start()
    for server in servers:
        server.join()
    assert (logged(tmp_path).keys(), len(list(tmp_path.iterdir()))) == ({"a", "b"}, 2)
