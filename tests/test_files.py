import os
import subprocess
import sys

import pytest

from markertrace import files
from markertrace.errors import MarkertraceError


def test_a_file_is_read_up_to_the_limit_and_no_further(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(bytes(1 << 20))
    assert len(files.read_limited(path, 1 << 20)) == 1 << 20
    path.write_bytes(bytes((1 << 20) + 1))
    with pytest.raises(MarkertraceError, match="over the limit of 1 MiB"):
        files.read_limited(path, 1 << 20)
    with pytest.raises(MarkertraceError, match=r"Cannot read .*absent"):
        files.read_limited(tmp_path / "absent")


@pytest.mark.parametrize("name", ["file", "."])
def test_a_lock_keeps_others_out_until_it_is_given_up(tmp_path, name):
    (tmp_path / "file").touch()
    with files.locked(tmp_path / name, wait=True), pytest.raises(files.Busy), files.locked(tmp_path / name, wait=False):
        pass
    with files.locked(tmp_path / name, wait=False):
        pass


def test_a_synced_write_replaces_nothing(tmp_path):
    files.write_synced(tmp_path / "file", b"first", tmp_path / "partial")
    with pytest.raises(FileExistsError):
        files.write_synced(tmp_path / "file", b"second", tmp_path / "partial")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"file": b"first"}


def test_a_file_that_did_not_reach_the_disk_does_not_appear(tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError("the disk is full")

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="full"):
        files.write_synced(tmp_path / "file", b"content", tmp_path / "partial")
    assert list(tmp_path.iterdir()) == []


def test_it_imports_where_there_is_no_fcntl():
    code = "import sys; sys.modules['fcntl'] = None; import markertrace.files"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
