"""The commands that read evidence work without the calls that Windows lacks, and under a cap on memory."""

import gzip
import json
import resource
import subprocess
import sys

import pytest

from markertrace.analyzers.tokenizer import MAX_TOKENIZER_BYTES
from markertrace.bundles.manifest import MAX_INDEX_BYTES
from markertrace.report.reading import MAX_RECEIPT_BYTES
from tests.plans.standin import DEMO
from tests.traces import compact, traced

AS_ON_WINDOWS = """
import os, signal, sys
del os.O_TMPFILE
import multiprocessing, subprocess, tempfile  # these have their own code for Windows
sys.modules["fcntl"] = None
for name in ("fork", "pread", "killpg", "memfd_create", "sched_getaffinity"):
    delattr(os, name)
del signal.SIGHUP, signal.SIGQUIT, signal.SIGKILL
from markertrace import cli
cli.main()
"""


def test_reading_evidence_needs_no_fcntl_fork_or_pread(tmp_path):
    def markertrace(*arguments):
        command = [sys.executable, "-c", AS_ON_WINDOWS, *map(str, arguments)]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    (tmp_path / "trace.log.gz").write_bytes(gzip.compress((DEMO / "logs/trace.log").read_bytes()))
    markertrace("analyze", "--logs", "trace.log.gz", "--response", DEMO / "responses", "--output", "receipt.json")
    assert json.loads((tmp_path / "receipt.json").read_bytes())["summary"]["closes"]["forced"] == 2
    assert "Wrote" in markertrace("report", "receipt.json", "--output", "page.html")
    assert "as sealed" in markertrace("bundle", "verify", DEMO)
    assert "the same verdicts" in markertrace("bundle", "replay", DEMO)
    assert "FORCED" in markertrace("show", "anon-request-1", "--logs", "trace.log.gz")
    assert "promote" in markertrace("--help")


def capped(*arguments, mebibytes=1024):
    done = subprocess.run(
        [sys.executable, "-m", "markertrace", *map(str, arguments)],
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (mebibytes << 20,) * 2),
    )
    assert "Traceback" not in done.stderr
    return done.returncode, done.stdout + done.stderr


def json_list(folder, megabytes):
    """Responses of 1,000 tokens, of which only the first has a trace."""
    evidence = traced("r r X! a $")
    log, _ = evidence.write(folder)
    other = traced("r " * 1000 + "$", id="chatcmpl-2").responses[0]
    other["choices"][0]["token_ids"] = list(range(100_000, 101_000))
    members = [compact(evidence.responses[0]), *[compact(other)] * (megabytes * 1_000_000 // len(compact(other)))]
    (folder / "list.json").write_bytes(b"[" + b",".join(members) + b"]")
    return ["--logs", log, "--response", folder / "list.json"], len(members)


@pytest.mark.parametrize(("megabytes", "cap"), [(10, 256), pytest.param(100, 1024, marks=pytest.mark.slow)])
def test_a_long_json_list_is_analyzed_under_the_cap(tmp_path, megabytes, cap):
    files, count = json_list(tmp_path, megabytes)
    assert capped("analyze", *files, "--output", tmp_path / "receipt.json", mebibytes=cap)[0] == 1
    summary = json.loads((tmp_path / "receipt.json").read_bytes())["summary"]
    assert summary["requests"] == {"reconciled": 1, "unknown": count - 1}


@pytest.mark.parametrize("ending", [b"", b",", b"]x", b",]"])
def test_a_damaged_long_list_reads_as_a_short_one_does(tmp_path, monkeypatch, ending):
    evidence = traced("r r X! a $")
    (tmp_path / "list.json").write_bytes(b"[ " + compact(evidence.responses[0]) + ending)
    as_short = evidence.receipt(responses=tmp_path / "list.json")
    monkeypatch.setattr("markertrace.analyzers.inputs.bodies.LONG_LIST_BYTES", 0)
    assert evidence.receipt(responses=tmp_path / "list.json") == as_short


def test_running_out_of_memory_is_a_message(tmp_path):
    (tmp_path / "one.json").write_bytes(b'{"choices":[' + b"[]," * 10_000_000 + b"[]]}")
    code, printed = capped("analyze", "--response", tmp_path / "one.json", mebibytes=256)
    assert code == 2 and "not enough memory" in printed


def test_a_file_past_its_limit_is_refused_unread(tmp_path):
    def sparse(name, limit):
        with (tmp_path / name).open("wb") as file:
            file.truncate(limit + 1)
        return tmp_path / name

    sparse("SHA256SUMS", MAX_INDEX_BYTES)
    for arguments in (
        ["report", sparse("receipt.json", MAX_RECEIPT_BYTES), "--output", tmp_path / "page.html"],
        ["analyze", "--logs", DEMO / "logs", "--tokenizer", sparse("tokenizer.json", MAX_TOKENIZER_BYTES)],
        ["bundle", "verify", tmp_path],
    ):
        assert "over the limit" in capped(*arguments)[1]
