"""Runs the site's own commands: argument lists, no shell, each with a deadline."""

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

from markertrace.plans.recording.events import Ran, Started

KEPT_OUTPUT = 16 << 10
#: For a command that is under way at Ctrl-C. One that is cut short may act later, against the restoration.
GRACE_S = 30
_POLL_S, _DYING_S = 0.02, 10


async def run_command(
    what: str,
    argv: Sequence[str],
    deadline_s: float,
    folder: Path | None = None,
    *,
    output: IO[bytes] | None = None,
    started: Callable[[Started], None] | None = None,
) -> Ran:
    """Failure is in the result. With `started` it is an action, which an interruption lets finish."""
    with contextlib.ExitStack() as stack:
        sink = output or stack.enter_context(_scratch(in_memory=started is None))
        try:
            # In a session of its own, so that Ctrl-C reaches neither it nor a server that it leaves running.
            process = subprocess.Popen(
                argv, cwd=folder, stdin=subprocess.DEVNULL, stdout=sink, stderr=sink, start_new_session=True
            )
        except (OSError, ValueError) as error:
            return Ran(what, f"could not be started ({getattr(error, 'strerror', error)})", "")
        if started:
            started(Started(what, process.pid, ticks_of(process.pid)))
        try:
            code = await _wait(process, deadline_s)
        except asyncio.CancelledError:
            await _wait(process, min(GRACE_S, deadline_s) if started else 0)
            raise
        size = os.fstat(sink.fileno()).st_size
        text = os.pread(sink.fileno(), KEPT_OUTPUT, max(size - KEPT_OUTPUT, 0)).decode(errors="replace").strip()
    problem = f"did not end in {deadline_s:.3g} s" if code is None else f"exited with {code}" if code else None
    return Ran(what, problem, text)


async def _wait(process: subprocess.Popen[bytes], seconds: float) -> int | None:
    deadline = time.monotonic() + seconds
    while process.poll() is None and time.monotonic() < deadline:
        await asyncio.sleep(_POLL_S)
    if process.returncode is not None:
        return process.returncode
    _signal_group(process.pid, signal.SIGKILL)
    process.wait()
    return None


@contextlib.contextmanager
def _scratch(in_memory: bool) -> Iterator[IO[bytes]]:
    """Never a pipe: a server that inherited one would hold us up, and die of it once we are gone."""
    with contextlib.ExitStack() as stack:
        try:
            if in_memory and hasattr(os, "memfd_create"):
                file: IO[bytes] = stack.enter_context(open(os.memfd_create("output"), "w+b"))
            else:
                file = stack.enter_context(tempfile.TemporaryFile(buffering=0))
                file.write(b"\n")
        except OSError:  # a full disk must not fail the command that restores the server
            file = stack.enter_context(open(os.devnull, "w+b"))
        yield file


def ticks_of(pid: int) -> str | None:
    """When a live process started, by the kernel's clock. None if it is gone, or where there is no /proc."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return None
    return None if state == "Z" else fields[18]


async def end_orphan(orphan: Started, grace_s: float) -> None:
    """For a process that a killed run left behind."""
    deadline = time.monotonic() + grace_s
    while orphan.ticks and ticks_of(orphan.pid) == orphan.ticks:
        if time.monotonic() >= deadline + _DYING_S:
            return
        if time.monotonic() >= deadline:
            _signal_group(orphan.pid, signal.SIGKILL)
        await asyncio.sleep(0.1)


def _signal_group(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, number)
