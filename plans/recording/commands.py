"""Runs the site's own commands: argument lists, no shell, each with a time limit.

A command is a query, which only looks, or an action, which changes the site. An interruption kills a query at once,
and lets an action finish. Either way, a failure is in the result and is not raised.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO

from markertrace.plans.recording.events import CommandResult, ProcessStarted

#: Of a longer output, the end is kept.
MAX_OUTPUT_BYTES = 16 << 10
#: How long an action may go on after an interruption. One that is cut short may act later, against the restoration.
GRACE_S = 30
_POLL_S = 0.02
#: How long a process may take to go after SIGKILL.
_MAX_DYING_S = 10

OnStart = Callable[[ProcessStarted], None]


async def run_query(
    what: str, argv: Sequence[str], timeout_s: float, folder: Path, output: IO[bytes] | None = None
) -> CommandResult:
    """`output` gets all that the command prints."""
    if output:
        return await _run(what, argv, timeout_s, folder, output, output, grace_s=0)
    with _output_file(in_memory=True) as stdout, _output_file(in_memory=True) as stderr:
        return await _run(what, argv, timeout_s, folder, stdout, stderr, grace_s=0)


async def run_action(
    what: str, argv: Sequence[str], timeout_s: float, folder: Path, on_start: OnStart | None = None
) -> CommandResult:
    # An action may leave a server running, whose output would go on filling a file in memory.
    with _output_file(in_memory=False) as file:
        return await _run(what, argv, timeout_s, folder, file, file, min(GRACE_S, timeout_s), on_start)


async def _run(
    what: str,
    argv: Sequence[str],
    timeout_s: float,
    folder: Path,
    stdout: IO[bytes],
    stderr: IO[bytes],
    grace_s: float,
    on_start: OnStart | None = None,
) -> CommandResult:
    try:
        # In a session of its own, so that Ctrl-C reaches neither it nor a server that it leaves running.
        process = subprocess.Popen(
            argv, cwd=folder, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr, start_new_session=True
        )
    except (OSError, ValueError) as error:
        return CommandResult(what, f"could not be started ({getattr(error, 'strerror', error)})", "")
    if on_start:
        on_start(ProcessStarted(what, process.pid, start_ticks(process.pid)))
    try:
        exit_code = await _wait_or_kill(process, timeout_s)
    except asyncio.CancelledError:
        await _wait_or_kill(process, grace_s)
        raise
    problem = None
    if exit_code is None:
        problem = f"did not end in {timeout_s:.3g} s"
    elif exit_code != 0:
        problem = f"exited with {exit_code}"
    printed = _end_of(stdout)
    if stderr is stdout:
        return CommandResult(what, problem, printed)
    return CommandResult(what, problem, f"{printed}\n{_end_of(stderr)}".strip(), stdout=printed)


async def _wait_or_kill(process: subprocess.Popen[bytes], timeout_s: float) -> int | None:
    """The exit code, or None if the process had to be killed."""
    deadline = time.monotonic() + timeout_s
    while process.poll() is None and time.monotonic() < deadline:
        await asyncio.sleep(_POLL_S)
    if process.returncode is not None:
        return process.returncode
    _kill_group(process.pid)
    process.wait()
    return None


def _end_of(output: IO[bytes]) -> str:
    size = os.fstat(output.fileno()).st_size
    end = os.pread(output.fileno(), MAX_OUTPUT_BYTES, max(size - MAX_OUTPUT_BYTES, 0))
    return end.decode(errors="replace").strip()


@contextlib.contextmanager
def _output_file(in_memory: bool) -> Iterator[IO[bytes]]:
    """A nameless file. It is never a pipe: a server that inherited one would hold us up, and die once we are gone."""
    with contextlib.ExitStack() as stack:
        try:
            if in_memory and hasattr(os, "memfd_create"):
                file: IO[bytes] = stack.enter_context(open(os.memfd_create("output"), "w+b"))
            else:
                file = stack.enter_context(tempfile.TemporaryFile(buffering=0))
                file.write(b"\n")  # finds out now whether the disk is full
        except OSError:  # a full disk must not fail the command that restores the server
            file = stack.enter_context(open(os.devnull, "w+b"))
        yield file


def start_ticks(pid: int) -> str | None:
    """When a live process started, by the kernel's clock. None if it is gone, or where there is no /proc."""
    try:
        stat = Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return None
    # proc(5) counts the fields from 1. The second is the program's name in brackets, and may hold anything.
    fields = dict(enumerate(stat.rpartition(")")[2].split(), start=3))
    state, start_time = fields[3], fields[22]
    return None if state == "Z" else start_time


async def end_orphan(orphan: ProcessStarted, grace_s: float) -> None:
    """Wait for a process that a killed run left behind, and kill it after `grace_s`."""
    kill_at = time.monotonic() + grace_s
    while orphan.ticks and start_ticks(orphan.pid) == orphan.ticks:
        if time.monotonic() >= kill_at + _MAX_DYING_S:
            return
        if time.monotonic() >= kill_at:
            _kill_group(orphan.pid)
        await asyncio.sleep(0.1)


def _kill_group(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)
