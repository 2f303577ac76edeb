"""The analyzer's front door for plans, which follow a server's log before there is anything to judge."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterable, Iterator

from markertrace.analyzers.inputs import sources
from markertrace.analyzers.inputs.carriers import Carrier
from markertrace.analyzers.inputs.sources import (
    InMemory,
    Inputs,
    PastLimit,
    PathLike,
    Source,
    expand,
    is_read_as_stored,
    naming_errors,
)
from markertrace.analyzers.loading import matcher_for
from markertrace.analyzers.traces.index import index_logs
from markertrace.analyzers.verdicts import sets
from markertrace.analyzers.verdicts.model import ServerStart
from markertrace.errors import MarkertraceError
from markertrace.format.anvil import ANVIL
from markertrace.format.records import NATIVE, SERVER_SENTINEL

__all__ = [
    "GrowingLog",
    "InMemory",
    "ServerStart",
    "Source",
    "expand",
    "file_sizes",
    "is_read_as_stored",
    "naming_errors",
    "server_starts",
    "trace_lines",
]

_CONTEXT_BYTES = 4 << 10


class GrowingLog:
    """`trace_lines` for a plain log that is handed over in chunks, which may end anywhere."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._carrier = Carrier(Source(name, None))
        self._unfinished = bytearray()
        self._last_whole_lines = b""

    def add(self, chunk: bytes) -> list[bytes]:
        """The trace lines that this chunk completes."""
        end = chunk.rfind(b"\n") + 1
        with _limits_as_errors():
            if not end:
                if len(self._unfinished) + len(chunk) > sources.MAX_LINE:
                    raise sources.line_too_long(self._name)
                self._unfinished += chunk
                return []
            block = bytes(self._unfinished) + chunk[:end]
            _, lines = self._carrier.batch_of(block, before=self._last_whole_lines)
        self._last_whole_lines = block[-_CONTEXT_BYTES:]
        self._unfinished = bytearray(chunk[end:])
        return _of_workers(lines)

    def unfinished_lines(self) -> list[bytes]:
        """The trace lines that are left, if the log ends here. More can still be added."""
        if not self._unfinished and not self._carrier.is_inside_a_line:
            return []
        blocks = [bytes(self._unfinished) + b"\n"] if self._unfinished else []
        with _limits_as_errors():
            batches = copy.deepcopy(self._carrier).batches_of(blocks)
            return _of_workers(line for _, lines in batches for line in lines)


def file_sizes(path: PathLike) -> dict[str, int]:
    """Each regular file that the analyzer would read under `path`, with its size now."""
    return {source.path: source.size for source in expand(path) if source.size is not None}


def trace_lines(logs: Inputs) -> Iterator[bytes]:
    """Each of the workers' trace lines, in either format, from its sentinel on and without its newline."""
    with _limits_as_errors():
        for source in expand(logs):
            for _, lines in Carrier(source).batches(sources.ignore):
                yield from _of_workers(lines)


def server_starts(logs: Inputs) -> list[ServerStart]:
    """Oldest first. marker-trace/v1 does not name its starts, so all of its lines count as one."""
    index = index_logs(expand(logs))
    formats = [ANVIL, NATIVE] if index.anvil_lines else [NATIVE]
    starts = []
    for trace_format in formats:
        starts += matcher_for(trace_format, index, sets.default_for(trace_format), ranks=None).starts
    return starts


def _of_workers(lines: Iterable[bytes]) -> list[bytes]:
    return [line for line in lines if not line.startswith(SERVER_SENTINEL)]


@contextlib.contextmanager
def _limits_as_errors() -> Iterator[None]:
    try:
        yield
    except PastLimit as error:
        raise MarkertraceError(str(error)) from None
