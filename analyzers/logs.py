"""The analyzer's front door for plans, which follow a server's log before there is anything to judge."""

from __future__ import annotations

from collections.abc import Iterator

from markertrace.analyzers.inputs import sources
from markertrace.analyzers.inputs.carriers import Carrier
from markertrace.analyzers.inputs.sources import InMemory, Inputs, PastLimit, PathLike
from markertrace.analyzers.loading import matcher_for
from markertrace.analyzers.traces.index import index_logs
from markertrace.analyzers.verdicts import sets
from markertrace.analyzers.verdicts.model import ServerStart
from markertrace.errors import MarkertraceError
from markertrace.format.anvil import ANVIL
from markertrace.format.records import NATIVE, SERVER_SENTINEL

__all__ = ["InMemory", "ServerStart", "file_sizes", "server_starts", "trace_lines"]


def file_sizes(path: PathLike) -> dict[str, int]:
    """Each regular file that the analyzer would read under `path`, with its size now."""
    return {source.path: source.size for source in sources.expand(path) if source.size is not None}


def trace_lines(logs: Inputs) -> Iterator[bytes]:
    """Each of the workers' trace lines, in either format, from its sentinel on and without its newline."""
    try:
        for source in sources.expand(logs):
            for _, lines in Carrier(source).batches(sources.ignore):
                yield from (line for line in lines if not line.startswith(SERVER_SENTINEL))
    except PastLimit as error:
        raise MarkertraceError(str(error)) from None


def server_starts(logs: Inputs) -> list[ServerStart]:
    """Oldest first. marker-trace/v1 does not name its starts, so all of its lines count as one."""
    index = index_logs(sources.expand(logs))
    formats = [ANVIL, NATIVE] if index.anvil_lines else [NATIVE]
    starts = []
    for trace_format in formats:
        starts += matcher_for(trace_format, index, sets.default_for(trace_format), ranks=None).starts
    return starts
