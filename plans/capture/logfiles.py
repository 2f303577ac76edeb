"""The candidate's log as plain bytes, and what has been written to it since a given moment."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import NamedTuple

from markertrace.analyzers.logs import file_sizes
from markertrace.errors import MarkertraceError
from markertrace.format import records
from markertrace.format.anvil import ANVIL_SENTINEL
from markertrace.plans.capture.anvil_excerpt import SELFTEST_KIND
from markertrace.plans.recording.commands import run_query
from markertrace.plans.recording.events import CommandResult
from markertrace.plans.recording.halt import Halt
from markertrace.plans.spec.site import Site

#: The time allowed for one read of the log.
READ_S = 120.0
#: Of what a server printed, so much is kept to show why it failed.
MAX_PRINTED_BYTES = 256 << 10
#: Enough of a file's end to find that place again.
_BOOKMARK_BYTES = 4 << 10
#: Far more than a server prints while it starts.
_MAX_SEARCHED_BYTES = 32 << 20


class LogsCommandFailed(Halt):
    def __init__(self, result: CommandResult) -> None:
        super().__init__("logs_unreadable", f"The logs command {result.problem}. It must print the log and end.")
        # A command that fails halfway has printed other people's records. Only a complaint on its own is kept.
        output = result.command_output
        is_only_a_complaint = "\n" not in output and "MARKER" not in output
        self.result = CommandResult(result.what, result.problem, output if is_only_a_complaint else "")


class FileTail(NamedTuple):
    """The end of one file of a log. If these bytes are no longer in it, the log has been replaced."""

    path: str
    size: int
    content: bytes
    modified_ns: int


class LogGrowth(NamedTuple):
    has_anvil_selftest: bool
    #: The end of what the server itself printed, without trace lines.
    printed: bytes


@contextlib.asynccontextmanager
async def printed_log(site: Site, timeout_s: float) -> AsyncIterator[str | None]:
    """A file with what the site's logs command has just printed, which may be huge. None if it has no such command."""
    if not site.logs_command:
        yield None
        return
    with tempfile.NamedTemporaryFile(prefix="markertrace-") as printed:
        result = await run_query("logs", site.logs_command, timeout_s, Path(site.folder), output=printed)
        if result.problem:
            raise LogsCommandFailed(result)
        yield printed.name


def log_paths(site: Site, printed: str | None) -> list[str]:
    return [*site.logs, printed] if printed else site.logs


async def tails(site: Site) -> list[FileTail]:
    """Where the log ends now, for `growth_since`."""
    with contextlib.suppress(LogsCommandFailed):  # before the candidate starts, there may be no log
        async with printed_log(site, READ_S) as printout:
            return list(_read_tails(log_paths(site, printout), _BOOKMARK_BYTES))
    return []


async def growth_since(earlier_tails: list[FileTail], site: Site, timeout_s: float = READ_S) -> LogGrowth:
    has_anvil_selftest = False
    printed = b""
    async with printed_log(site, timeout_s) as printout:
        for tail in _read_tails(log_paths(site, printout), _MAX_SEARCHED_BYTES):
            old_bytes = max((_count_old_bytes(earlier, tail) for earlier in earlier_tails), default=0)
            added = tail.content[old_bytes:]
            has_anvil_selftest |= SELFTEST_KIND.encode() in added
            printed = (printed + _last_plain_lines(added))[-MAX_PRINTED_BYTES:]
    return LogGrowth(has_anvil_selftest, printed)


def _last_plain_lines(text: bytes) -> bytes:
    lines = text[-MAX_PRINTED_BYTES:].splitlines(keepends=True)
    if len(text) > MAX_PRINTED_BYTES:
        del lines[0]  # it is half of a line, which may be a trace line
    sentinels = (*records.SENTINELS, ANVIL_SENTINEL)
    return b"".join(line for line in lines if not any(sentinel in line for sentinel in sentinels))


def _count_old_bytes(then: FileTail, now: FileTail) -> int:
    """How much of `now.content` had been written by the time of `then`."""
    if (then.path, then.size) == (now.path, now.size) and then.modified_ns != now.modified_ns:
        return 0  # written again from its start, perhaps with the very same lines
    bytes_before_content = now.size - len(now.content)
    old_end = then.size - bytes_before_content
    if 0 < old_end <= len(now.content) and now.content.endswith(then.content, 0, old_end):
        return old_end
    moved_to = now.content.rfind(then.content)  # `docker logs --tail` drops the log's beginning
    return moved_to + len(then.content) if moved_to >= 0 else 0


def _read_tails(paths: list[str], max_bytes: int) -> Iterator[FileTail]:
    """Of the files that can be read and are not empty."""
    for path in paths:
        with contextlib.suppress(MarkertraceError, OSError):
            for file, size in file_sizes(path).items():
                if size:
                    yield _read_tail(file, size, max_bytes)


def _read_tail(path: str, size: int, max_bytes: int) -> FileTail:
    with open(path, "rb") as file:
        start = file.seek(max(size - max_bytes, 0))
        content = file.read(size - start)
        return FileTail(path, start + len(content), content, os.fstat(file.fileno()).st_mtime_ns)
