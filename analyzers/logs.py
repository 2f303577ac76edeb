"""Which servers a log speaks of, for checks before anything is sent."""

from __future__ import annotations

from collections.abc import Sequence

from markertrace.analyzers.inputs.sources import PathLike
from markertrace.analyzers.model import ServerStart
from markertrace.analyzers.traces.anvil import V1Traces
from markertrace.analyzers.traces.header import Starts
from markertrace.analyzers.traces.index import read_paths


def server_starts(paths: Sequence[PathLike]) -> list[ServerStart]:
    """Oldest first. marker-trace/v1 does not name its starts, so all of its lines count as one."""
    logs = read_paths(paths)
    return (V1Traces(logs).starts if logs.v1 else []) + list(Starts(logs).by_engine.values())
