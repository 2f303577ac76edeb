"""Which servers a log speaks of, for checks before anything is sent."""

from __future__ import annotations

from collections.abc import Sequence

from markertrace.analyzers.model import ServerStart
from markertrace.analyzers.readers.logs import read_paths
from markertrace.analyzers.readers.native_starts import Starts
from markertrace.analyzers.readers.sources import PathLike
from markertrace.analyzers.readers.v1 import V1Traces


def server_starts(paths: Sequence[PathLike]) -> list[ServerStart]:
    """Oldest first. marker-trace/v1 does not name its starts, so all of its lines count as one."""
    logs = read_paths(paths)
    return (V1Traces(logs).starts if logs.v1 else []) + list(Starts(logs).by_engine.values())
