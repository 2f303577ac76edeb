"""Lists the input files, reads the logs among them, and picks the matcher for their format."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from markertrace.analyzers.facts.flaws import FlawKind
from markertrace.analyzers.inputs.bodies import Body, read_bodies
from markertrace.analyzers.inputs.sources import COMPRESSED_SUFFIXES, Digest, OnChunk, Source
from markertrace.analyzers.traces.anvil import read_anvil_log
from markertrace.analyzers.traces.index import RecordIndex, index_and_hash
from markertrace.analyzers.traces.native import IndexedLog
from markertrace.analyzers.verdicts.anvil_matching import AnvilMatcher
from markertrace.analyzers.verdicts.id_matching import IdMatcher
from markertrace.analyzers.verdicts.judgement import Matcher
from markertrace.analyzers.verdicts.matching import NativeMatcher
from markertrace.analyzers.verdicts.ruleset import RuleSet
from markertrace.errors import MarkertraceError
from markertrace.format.anvil import ANVIL, DEFAULT_RANKS

#: From here on, temporary files and more processes repay their start-up.
LARGE_BYTES = 4 << 20


@dataclass(frozen=True)
class InputFiles:
    logs: list[Source]
    startup_logs: list[Source]
    responses: list[Source]
    requests: list[Source]

    def __post_init__(self) -> None:
        if sum(source.is_stdin for source in self._all) > 1:
            raise MarkertraceError("Standard input can stand for only one file. Save the other first.")

    @property
    def _all(self) -> list[Source]:
        return [*self.logs, *self.startup_logs, *self.responses, *self.requests]

    @property
    def size(self) -> int:
        """In bytes. A pipe is taken to be large."""
        return sum(LARGE_BYTES if source.size is None else source.size for source in self._all)

    @property
    def is_large(self) -> bool:
        return self.size >= LARGE_BYTES or any(source.path.endswith(COMPRESSED_SUFFIXES) for source in self.logs)


class ProgressMeter:
    """Tells `report` the bytes read so far and their total."""

    def __init__(self, report: Callable[[int, int], object] | None, total: int) -> None:
        self._report = report
        self._total = total
        self._done = 0

    def count(self, chunk: bytes) -> None:
        self._done += len(chunk)
        if self._report:
            self._report(self._done, max(self._total, self._done))


class LoadedLogs(NamedTuple):
    records: RecordIndex
    # Each is None if there was no such file, or reading stopped at a limit.
    logs_sha256: str | None
    startup_logs_sha256: str | None


def load_logs(files: InputFiles, on_chunk: OnChunk) -> LoadedLogs:
    index, startup_hash = index_and_hash(files.startup_logs, on_chunk)
    index.survey.other_contents.clear()  # most of a start-up log is vLLM's own, and that needs no mention
    if files.is_large:
        from markertrace.analyzers.parallel import index_large_logs  # slow to import, and a replay never needs it

        worker_index, logs_hash = index_large_logs(files.logs, on_chunk)
    else:
        worker_index, logs_hash = index_and_hash(files.logs, on_chunk)
    index.merge(worker_index)
    return LoadedLogs(index, logs_hash, startup_hash if files.startup_logs else None)


def matcher_for(trace_format: str, index: RecordIndex, rule_set: RuleSet, ranks: Sequence[int] | None) -> Matcher:
    """`ranks` are only for the older format, which does not state them."""
    signs_of_loss = index.survey.signs_of_loss
    if trace_format == ANVIL:
        return AnvilMatcher(rule_set, read_anvil_log(index.anvil_lines), ranks or DEFAULT_RANKS, signs_of_loss)
    matcher_type = IdMatcher if rule_set.matches_by_id else NativeMatcher
    return matcher_type(rule_set, IndexedLog(index), signs_of_loss)


class ResponseFiles:
    """Reads responses as they are judged, and hashes each file on the way."""

    def __init__(self, files: Sequence[Source], on_chunk: OnChunk) -> None:
        self._files = files
        self._on_chunk = on_chunk
        #: For each file read so far. None if reading stopped at a limit.
        self.hashes: list[str | None] = []

    def bodies(self) -> Iterator[Body]:
        for source in self._files:
            digest = Digest(self._on_chunk)
            stopped = False
            for body in read_bodies(source, digest.update):
                stopped = body.flaw is not None and body.flaw.kind == FlawKind.PAST_LIMIT
                yield body
            self.hashes.append(None if stopped else digest.hexdigest())
