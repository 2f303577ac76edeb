"""The candidate's log as plain bytes, and what has been written to it since a given moment."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import NamedTuple

from markertrace.analyzers.inputs import sources
from markertrace.errors import MarkertraceError
from markertrace.format import records
from markertrace.format.anvil import ANVIL_SENTINEL
from markertrace.plans.recording.commands import run_command
from markertrace.plans.recording.events import Ran
from markertrace.plans.recording.sender import Halt
from markertrace.plans.spec.site import Site

READ_S = 120.0
_LAST_BYTES, _TAIL_BYTES = 4 << 10, 256 << 10
#: Far more than a server prints while it starts.
_SEARCHED_BYTES = 32 << 20


class CommandFailed(Halt):
    def __init__(self, ran: Ran) -> None:
        super().__init__("logs_unreadable", f"The logs command {ran.problem}. It must print the log and end.")
        # A command that fails halfway has printed other people's records. Only a complaint on its own is kept.
        alone = "\n" not in ran.command_output and "MARKER" not in ran.command_output
        self.ran = Ran(ran.what, ran.problem, ran.command_output if alone else "")


@contextlib.asynccontextmanager
async def log_paths(site: Site, seconds: float) -> AsyncIterator[list[str]]:
    """The site's files and folders, and a file with what its logs command has just printed."""
    if not site.logs_command:
        yield site.logs
        return
    with tempfile.NamedTemporaryFile(prefix="markertrace-") as printed:
        ran = await run_command("logs", site.logs_command, seconds, Path(site.folder), output=printed)
        if ran.problem:
            raise CommandFailed(ran)
        yield [*site.logs, printed.name]


class Ending(NamedTuple):
    """The end of one file of a log. If these bytes are no longer in it, the log has been replaced."""

    path: str
    size: int
    last: bytes
    modified_ns: int


class Added(NamedTuple):
    has_v1_receipt: bool
    #: The end of what the server itself printed, without trace lines.
    tail: bytes


async def endings(site: Site) -> list[Ending]:
    with contextlib.suppress(CommandFailed):  # before the candidate starts, there may be no log
        async with log_paths(site, READ_S) as paths:
            return list(_endings(paths, _LAST_BYTES))
    return []


async def added_since(earlier: list[Ending], site: Site, seconds: float = READ_S) -> Added:
    has_receipt, lines = False, list[bytes]()
    async with log_paths(site, seconds) as paths:
        for now in _endings(paths, _SEARCHED_BYTES):
            added = now.last[max((_old_bytes(then, now) for then in earlier), default=0) :]
            has_receipt |= b"gpu_selftest" in added
            cut = len(added) > _TAIL_BYTES  # then its first line is half of one, which may be a trace line
            lines += added[-_TAIL_BYTES:].splitlines(keepends=True)[cut:]
    plain = (line for line in lines if records.SENTINEL not in line and ANVIL_SENTINEL not in line)
    return Added(has_receipt, b"".join(plain)[-_TAIL_BYTES:])


def _old_bytes(then: Ending, now: Ending) -> int:
    if (then.path, then.size) == (now.path, now.size) and then.modified_ns != now.modified_ns:
        return 0  # written again from its start, perhaps with the very same lines
    end = then.size - (now.size - len(now.last))
    if 0 < end <= len(now.last) and now.last.endswith(then.last, 0, end):
        return end
    found = now.last.rfind(then.last)  # `docker logs --tail` moves it
    return found + len(then.last) if found >= 0 else 0


def _endings(paths: list[str], most: int) -> Iterator[Ending]:
    """Of the files that can be read and are not empty."""
    for path in paths:
        with contextlib.suppress(MarkertraceError, OSError):
            for source in sources.expand([path]):
                if source.size:
                    with open(source.path, "rb") as file:
                        start = file.seek(max(source.size - most, 0))
                        last, modified_ns = file.read(source.size - start), os.fstat(file.fileno()).st_mtime_ns
                    yield Ending(source.path, start + len(last), last, modified_ns)
