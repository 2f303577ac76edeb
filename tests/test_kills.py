"""A kill leaves no process, no part of an output and no broken bundle."""

import contextlib
import itertools
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from markertrace.bundles.verify import verify
from tests.plans.rig import markertrace
from tests.released.rig import BUNDLES
from tests.traces import Evidence, traced

#: Runs a command once for each of its steps that can change a file, in a fork that gets the signal just before it.
#: It waits for a line of input between runs, so that the test can look at what was left.
AT_EACH_STEP = """
import itertools, os, signal, sys
from markertrace import cli
import markertrace.publishing.publish, markertrace.report.page, markertrace.analyzers.analyze

STEPS = {"os.link", "os.rename", "os.mkdir", "os.remove", "os.rmdir", "os.truncate", "subprocess.Popen", "chunk"}
ending, nameless, sys.argv[1:] = int(sys.argv[1]), sys.argv[2] == "True", sys.argv[3:]
if not nameless:
    del os.O_TMPFILE

def in_chunks(rows):
    def audited(*arguments):
        for row in rows(*arguments):
            sys.audit("chunk")
            yield row
    return audited

Receipt = markertrace.analyzers.analyze.Receipt
Receipt.rows = in_chunks(Receipt.rows)

def hook(event, arguments):
    is_a_write = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if (event in STEPS or is_a_write) and next(steps) == fatal_step:
        signal.raise_signal(ending)

for fatal_step in itertools.count():
    if os.fork() == 0:
        os.dup2(2, 1)
        steps = itertools.count()
        sys.addaudithook(hook)
        cli.main()
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
    sys.stdin.readline()
"""
SIGNALS = [signal.SIGKILL, signal.SIGTERM]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(BUNDLES / "failed", "bundle")


def kills(ending, *arguments, nameless=True):
    """Yields after each killed run. It ends when a run gets through all its steps."""
    command = [sys.executable, "-c", AT_EACH_STEP, str(int(ending)), str(nameless), *arguments]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as runner:
        try:
            for count in itertools.count():
                code = int(runner.stdout.readline())
                if code != -ending:
                    assert code == 0 and count >= 2
                    return
                yield
                print(file=runner.stdin, flush=True)
        finally:
            runner.kill()


@pytest.mark.parametrize(
    ("ending", "nameless"), [(signal.SIGKILL, True), (signal.SIGTERM, True), (signal.SIGTERM, False)]
)
@pytest.mark.parametrize(
    "arguments",
    [["analyze", "--logs", str(BUNDLES / "private/logs"), "--format", "jsonl"], ["report", "bundle"]],
    ids=["analyze", "report"],
)
def test_an_output_is_whole_or_absent(ending, nameless, arguments):
    left = []
    for _ in kills(ending, *arguments, "--output", "output", nameless=nameless):
        assert set(os.listdir()) <= {"bundle", "output"}
        if os.path.exists("output"):
            left.append(Path("output").read_bytes())
            os.unlink("output")
    assert set(left) <= {Path("output").read_bytes()}


@pytest.mark.parametrize("ending", SIGNALS)
def test_a_bundle_verifies_after_a_killed_addition_and_takes_the_next(ending):
    Path("review.md").write_text("It replays.")
    unfinished = set()
    for _ in kills(ending, "bundle", "add", "bundle", "review.md"):
        unfinished.update(verify(Path("bundle")).unfinished)
        assert markertrace("bundle", "add", "bundle", "review.md")[0] == 0
        assert not verify(Path("bundle")).unfinished
        subprocess.run(["sha256sum", "--check", "--quiet", "SHA256SUMS"], cwd="bundle", check=True)
        shutil.rmtree("bundle")
        shutil.copytree(BUNDLES / "failed", "bundle")
    assert unfinished == ({".partial", "manifest.2.json", "reviews/review.md"} if ending == signal.SIGKILL else set())


def test_only_the_file_that_the_next_manifest_names_passes_as_unfinished():
    sums = Path("bundle/SHA256SUMS").read_bytes()
    Path("review.md").write_text("It replays.")
    markertrace("bundle", "add", "bundle", "review.md")
    Path("bundle/SHA256SUMS").write_bytes(sums)
    code, printed = markertrace("bundle", "verify", "bundle")
    assert code == 0 and "not sealed: reviews/review.md, manifest.2.json" in printed
    Path("bundle/reviews/other.md").touch()
    assert "added: reviews/other.md" in markertrace("bundle", "verify", "bundle")[1]


@pytest.mark.slow
@pytest.mark.parametrize("ending", SIGNALS)
def test_a_public_copy_is_whole_or_absent_at_every_step(ending):
    for _ in kills(ending, "bundle", "publish", "bundle"):
        if os.path.exists("bundle-public"):
            verify(Path("bundle-public"))
            shutil.rmtree("bundle-public")
        shutil.rmtree(".bundle-public.partial", ignore_errors=True)
        assert os.listdir() == ["bundle"]


def children_of(process):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
    return []


def is_running(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def kill_once_it_has_children(ending, *arguments, **environment):
    command = [sys.executable, "-m", "markertrace", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | environment) as process:
        while not (children := children_of(process)):
            assert process.poll() is None
            time.sleep(0.005)
        time.sleep(0.05)
        process.send_signal(ending)
        process.communicate(timeout=30)  # it ends only when no child holds its stdout
    assert process.returncode == -ending
    for _ in range(200):
        if not any(map(is_running, children)):
            return
        time.sleep(0.01)
    pytest.fail(f"{children} outlived the command")


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="one core gets no workers")
@pytest.mark.parametrize("ending", SIGNALS)
def test_the_analyzers_workers_end_with_it(ending):
    evidence = traced("r " * 3000 + "X a $", budget=None)
    log, responses = Evidence(evidence.lines, evidence.responses * 3000).write(Path())
    kill_once_it_has_children(ending, "analyze", "--logs", log, "--response", responses, "--output", "receipt.json")
    assert not os.path.exists("receipt.json")


@pytest.mark.parametrize("ending", SIGNALS)
def test_the_scanner_ends_with_a_publication_and_the_next_one_clears_the_draft(ending, tmp_path_factory):
    empty_cache = str(tmp_path_factory.mktemp("cache"))  # so that the scanner has its rules to compile
    kill_once_it_has_children(ending, "bundle", "publish", "bundle", XDG_CACHE_HOME=empty_cache)
    assert sorted(os.listdir()) == ([".bundle-public.partial", "bundle"] if ending == signal.SIGKILL else ["bundle"])
    assert markertrace("bundle", "publish", "bundle")[0] == 0
    assert sorted(os.listdir()) == ["bundle", "bundle-public"]


@pytest.mark.parametrize(
    "arguments", [["bundle", "replay", "bundle"], ["analyze", "--logs", str(BUNDLES / "private/logs")], ["-h"]]
)
def test_a_closed_stdout_gives_no_traceback(arguments):
    command = [sys.executable, "-m", "markertrace", *arguments]
    reader, writer = os.pipe()
    os.close(reader)
    unread = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    closed = subprocess.run(["sh", "-c", '"$@" >&-', "sh", *command], stderr=subprocess.PIPE)
    assert (unread.stderr, closed.stderr, closed.returncode) == (b"", b"", 0)
