"""The analyzer's front door for plans, which follow a server's log before there is anything to judge."""

from __future__ import annotations

from collections.abc import Iterator

from markertrace.analyzers.inputs import sources
from markertrace.analyzers.inputs.carriers import Carrier
from markertrace.analyzers.inputs.sources import InMemory, Inputs, PathLike
from markertrace.analyzers.model import ServerStart, Unreadable
from markertrace.analyzers.traces.anvil import V1Traces
from markertrace.analyzers.traces.header import Starts
from markertrace.analyzers.traces.index import read_paths
from markertrace.errors import MarkertraceError

__all__ = ["InMemory", "ServerStart", "file_sizes", "server_starts", "trace_lines"]


def file_sizes(path: PathLike) -> dict[str, int]:
    """Each regular file that the analyzer would read under `path`, with its size now."""
    return {source.path: source.size for source in sources.expand(path) if source.size is not None}


def trace_lines(logs: Inputs) -> Iterator[bytes]:
    """Each trace line of either format, from its sentinel on and without its newline."""
    try:
        for source in sources.expand(logs):
            for _, lines in Carrier(source).batches():
                yield from lines
    except Unreadable as error:
        raise MarkertraceError(error.reason.message) from None


def server_starts(logs: Inputs) -> list[ServerStart]:
    """Oldest first. marker-trace/v1 does not name its starts, so all of its lines count as one."""
    index = read_paths(logs)
    return (V1Traces(index).starts if index.v1 else []) + list(Starts(index).by_engine.values())
