"""MARKERTRACE_MAX_AGE, on a clock that the tests move."""

import os
import time
from types import SimpleNamespace

import pytest

from markertrace.runtime_patches.tracer import sinks
from markertrace.runtime_patches.tracer.settings import TracerSettings

HOUR = 3600


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=time.time())
    monkeypatch.setattr(sinks, "time", SimpleNamespace(time=lambda: clock.now, monotonic=lambda: clock.now))
    return clock


def sink_in(folder, **more):
    settings = TracerSettings.read({"MARKERTRACE_DIR": str(folder), "MARKERTRACE_MAX_AGE": "10h"} | more)
    return settings.open_sink("0123abcd.0.aaaaaa")


def written(path, hours_ago):
    path.write_text("text\n")
    os.utime(path, (time.time() - hours_ago * HOUR,) * 2)
    return path


def test_old_files_of_earlier_starts_go_and_nothing_else(tmp_path):
    expired = [
        written(tmp_path / "markertrace-ffffffff.1.bbbbbb-000003.log", 11),
        written(tmp_path / "markertrace-api-ffffffff.0.cccccc-000000.log", 11),
    ]
    kept = [
        written(tmp_path / "markertrace-ffffffff.1.bbbbbb-000004.log", 9),
        written(tmp_path / "markertrace-ffffffff.1.bbbbbb-000002.log.gz", 11),
        written(tmp_path / "markertrace-notes.log", 11),
        written(tmp_path / "server.log", 11),
        tmp_path / "markertrace-ffffffff.1.bbbbbb-000001.log",
    ]
    kept[-1].symlink_to("server.log")
    sink_in(tmp_path).tidy()
    assert [path.exists() for path in expired + kept] == [False] * 2 + [True] * 5


def test_an_idle_servers_own_file_goes_and_the_next_line_begins_another(tmp_path, clock):
    sink = sink_in(tmp_path)
    sink.write([b"old\n"])
    clock.now += 9 * HOUR
    sink.tidy()
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old\n"]
    clock.now += 2 * HOUR
    sink.tidy()
    assert (list(tmp_path.iterdir()), sink.begins_a_file()) == ([], True)
    assert sink.write([b"new\n"]) == 0
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"new\n"]


@pytest.mark.parametrize("cap", [{}, {"MARKERTRACE_MAX_BYTES": "1G"}])
def test_steady_writing_keeps_no_line_much_longer_than_the_age(tmp_path, clock, cap):
    sink = sink_in(tmp_path, **cap)
    for tenth_of_an_hour in range(300):
        clock.now += HOUR / 10
        sink.tidy()
        sink.write([b"%d\n" % tenth_of_an_hour])
        os.utime(max(tmp_path.iterdir()), (clock.now, clock.now))
    kept = sorted(int(line) for file in tmp_path.iterdir() for line in file.read_bytes().split())
    assert kept == list(range(kept[0], 300))
    assert 100 <= len(kept) <= 112


def test_no_line_is_lost_to_a_file_that_another_process_removed(tmp_path):
    sink = sink_in(tmp_path)
    next(tmp_path.iterdir()).unlink()
    sink.tidy()
    sink.write([b"line\n"])
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"line\n"]
