"""One pass over the logs, which checks each line and files it under its request."""

from __future__ import annotations

from collections.abc import Sequence

from markertrace.analyzers.facts.survey import MAX_EXAMPLES, LogSurvey
from markertrace.analyzers.inputs import sniff
from markertrace.analyzers.inputs.carriers import Carrier
from markertrace.analyzers.inputs.sources import Digest, OnChunk, PastLimit, Source, ignore
from markertrace.analyzers.spool import Place, Spool
from markertrace.analyzers.traces.anvil_lines import AnvilLine, read_line
from markertrace.format import records

# These are plain tuples of undecoded bytes, as a fleet's log has millions of lines and they may wait on disk.
#: A line's piece number, kind and JSON.
RawPiece = tuple[int, bytes, bytes]
#: Some lines of one request on one rank: the process, the request's serial there, and the lines.
Fragment = tuple[bytes, bytes, list[RawPiece]]

MAX_HELD_LINES = 30_000
#: Goes before the process in a fragment of the server's own record. No worker's name can have a space.
FRONT_END = b"front end "
_NO_REQUEST = records.NO_REQUEST.encode()


class RecordIndex:
    """What some logs hold."""

    def __init__(self) -> None:
        self.survey = LogSurvey()
        #: By the request's name.
        self.requests: dict[bytes, list[Fragment | Place]] = {}
        #: What each process logged about itself, by process and then by serial, in the order first seen.
        self.processes: dict[bytes, dict[bytes, set[RawPiece]]] = {}
        self.anvil_lines: list[AnvilLine] = []
        #: Kept open for as long as `requests` points into them.
        self.spools: list[Spool] = []

    def merge(self, later: RecordIndex) -> None:
        self.survey.merge(later.survey)
        for name, fragments in later.requests.items():
            self.requests.setdefault(name, []).extend(fragments)
        for process, serials in later.processes.items():
            known = self.processes.setdefault(process, {})  # even if it logged only requests
            for serial, pieces in serials.items():
                known.setdefault(serial, set()).update(pieces)
        self.anvil_lines += later.anvil_lines
        self.spools += later.spools


def index_logs(files: Sequence[Source], on_chunk: OnChunk = ignore, spool: Spool | None = None) -> RecordIndex:
    """With a spool, requests' records wait there and not in memory."""
    indexer = _Indexer(spool)
    for source in files:
        indexer.read(source, on_chunk)
    indexer.flush()
    return indexer.index


def index_and_hash(
    files: Sequence[Source], on_chunk: OnChunk, spool: Spool | None = None
) -> tuple[RecordIndex, str | None]:
    """The hash is None if reading stopped at a limit."""
    digest = Digest(on_chunk)
    index = index_logs(files, digest.update, spool)
    return index, None if index.survey.limits_passed else digest.hexdigest()


class _Indexer:
    def __init__(self, spool: Spool | None) -> None:
        self.index = RecordIndex()
        self._survey = self.index.survey
        self._spool = spool
        #: Lines that are not yet in the index, by request name, process and serial.
        self._held: dict[tuple[bytes, bytes, bytes], list[RawPiece]] = {}
        self._held_lines = 0

    def read(self, source: Source, on_chunk: OnChunk) -> None:
        carrier = Carrier(source)
        has_trace_lines = False
        try:
            for numbers, lines in carrier.batches(on_chunk):
                has_trace_lines |= bool(lines)
                self._add_lines(source, numbers, lines)
                if self._spool and self._held_lines > MAX_HELD_LINES:
                    self.flush()
        except PastLimit as error:
            self._survey.limits_passed.append(str(error))
        self._survey.carrier_losses += carrier.losses
        if form := sniff.unreadable_form(carrier.head, has_trace_lines):
            self._survey.unreadable_files.append(f"{source.name} holds {form}")
        if not has_trace_lines and len(self._survey.other_contents) < MAX_EXAMPLES:
            self._survey.other_contents.append(f"{source.name} holds {sniff.describe(carrier.head)}")

    def _add_lines(self, source: Source, numbers: Sequence[int], lines: list[bytes]) -> None:
        held = self._held
        self._held_lines += len(lines)
        for number, line in zip(numbers, lines, strict=True):
            fields = records.split(line)
            if fields is not None:
                _, process, _, kind, request, serial, piece, body = fields
            elif fields := records.split(line, records.SERVER_PREFIX):
                _, process, _, kind, request, serial, piece, body = fields
                process = FRONT_END + process
            else:
                self._add_other(f"{source.name} line {number}", line)
                continue
            held.setdefault((request, process, serial), []).append((int(piece), kind, body))

    def _add_other(self, where: str, line: bytes) -> None:
        survey = self._survey
        if not line.startswith(records.SENTINELS):
            anvil_line = read_line(line, where)
            self.index.anvil_lines.append(anvil_line)
            survey.anvil_kinds.add(anvil_line.kind)
        elif records.is_sealed(line) and not line.startswith((records.PREFIX, records.SERVER_PREFIX)):
            version = line.split()[0].decode(errors="replace")[:30]
            survey.newer_format = f"{where} is in format {version}. Upgrade markertrace."
        else:
            survey.damaged_lines += 1
            survey.first_damaged_line = survey.first_damaged_line or where

    def flush(self) -> None:
        names, fragments = [], []
        for (request, process, serial), pieces in self._held.items():
            if process.startswith(FRONT_END):
                self._survey.has_server_records |= request != _NO_REQUEST
            else:
                serials = self.index.processes.setdefault(process, {})
                self._survey.has_native_requests |= request != _NO_REQUEST
                if request == _NO_REQUEST:
                    serials.setdefault(serial, set()).update(pieces)
            if request != _NO_REQUEST:
                names.append(request)
                fragments.append((process, serial, pieces))
        filed: Sequence[Fragment | Place] = self._spool.append(fragments) if self._spool else fragments
        for name, fragment in zip(names, filed, strict=True):
            self.index.requests.setdefault(name, []).append(fragment)
        self._survey.has_native_records = bool(self.index.processes)
        self._held, self._held_lines = {}, 0
