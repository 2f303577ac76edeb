"""Takes from the logs all that the verdicts of one id rest on: its own records, and those about its processes."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from markertrace.analyzers.inputs import sniff, sources
from markertrace.analyzers.inputs.carriers import Carrier
from markertrace.analyzers.inputs.sources import InMemory, Inputs, PastLimit, Source
from markertrace.errors import Refused
from markertrace.format import records
from markertrace.format.names import WantedIds
from markertrace.lookup.sieve import Sieve

#: Up to so many bytes, reading every line takes no time worth saving.
READ_IN_FULL = 1 << 20
MAX_SIMILAR = MAX_HEADS = 3
_NO_REQUEST = records.NO_REQUEST.encode()
_TIME = re.compile(rb'"time":([0-9]{1,11})[,}]')
#: A record's fields, as `records.split` gives them.
_PROCESS, _KIND, _NAME = 1, 3, 4


@dataclass
class Excerpt:
    #: For the analyzer, in place of the logs.
    logs: list[InMemory] = field(default_factory=list)
    file_count: int = 0
    has_requests: bool = False
    #: When the first and the last request of any id began. None if none has a time.
    period: tuple[int, int] | None = None
    #: Names that hold the id, and belong to another.
    similar: list[str] = field(default_factory=list)
    #: Sentences about what could not be read.
    losses: list[str] = field(default_factory=list)


def take_excerpt(request_id: str, logs: Inputs) -> Excerpt:
    files = sources.expand(logs)
    if not files:
        raise Refused("--logs holds no file. Pass the server's standard output, or the folder in MARKERTRACE_DIR.")
    is_large = any(source.size is None for source in files) or sum(source.size or 0 for source in files) > READ_IN_FULL
    taker = _Taker(request_id, use_a_sieve=is_large)
    for source in files:
        taker.read(source)
    return taker.finish()


class _Taker:
    def __init__(self, request_id: str, use_a_sieve: bool) -> None:
        self._excerpt = Excerpt()
        self._wanted = WantedIds([request_id])
        self._id = request_id.encode(errors="replace")
        self._sieve = Sieve(request_id, self._wanted.digests) if use_a_sieve else None
        self._digests = {digest.encode() for digest in self._wanted.digests}

        self._own_lines: list[bytes] = []
        self._own_engines: set[bytes] = set()
        #: By worker process, and then by all but the sequence number, so that a repeated header is kept once.
        self._process_lines: dict[bytes, dict[tuple[bytes, ...], bytes]] = {}
        #: Any one line of each worker process. One that has no header spoils its engine's verdicts.
        self._sign_of_process: dict[bytes, bytes] = {}
        #: In the older format or a later one. Their presence alone can decide a verdict.
        self._foreign_lines: list[bytes] = []
        self._heads: list[InMemory] = []
        self._damaged_lines = 0

    def read(self, source: Source) -> None:
        carrier = Carrier(source)
        has_trace_lines = False
        self._damaged_lines = 0
        if self._sieve:
            batches = carrier.batches_of(self._sieve.blocks(source, carrier.losses.append))
        else:
            batches = carrier.batches(sources.ignore)
        try:
            for _, lines in batches:
                has_trace_lines |= bool(lines)
                for line in lines:
                    self._add(line)
        except PastLimit as error:
            raise Refused(f"Nothing can be said, as {error}") from None

        self._excerpt.file_count += 1
        self._excerpt.losses += carrier.losses
        if form := sniff.unreadable_form(carrier.head, has_trace_lines):
            self._excerpt.losses.append(f"Not every log could be read: {source.name} holds {form}.")
        if self._damaged_lines:
            self._excerpt.losses.append(f"{source.name} has lines that are cut or altered.")
        if not has_trace_lines and len(self._heads) < MAX_HEADS:
            self._heads.append(InMemory(source.name, carrier.head))

    def finish(self) -> Excerpt:
        """Other engines are left out, so that their models and builds do not come into it."""
        lines: list[bytes] = []
        for process, sign in self._sign_of_process.items():
            if not self._own_engines or _engine_of(process) in self._own_engines:
                lines += self._process_lines.get(process, {}).values() or [sign]
        lines += self._own_lines + self._foreign_lines
        content = b"".join(line + b"\n" for line in lines)
        # With no trace at all, the analyzer says what the files hold instead.
        self._excerpt.logs = [InMemory("the excerpt", content)] if lines else self._heads
        return self._excerpt

    def _add(self, line: bytes) -> None:
        if fields := records.split(line):
            self._add_workers_line(line, fields)
        elif fields := records.split(line, records.SERVER_PREFIX):
            if self._is_wanted(fields[_NAME]):
                self._own_lines.append(line)
        elif not line.startswith(records.SENTINELS) or records.is_sealed(line):
            self._foreign_lines.append(line)
        else:
            self._damaged_lines += 1

    def _add_workers_line(self, line: bytes, fields: list[bytes]) -> None:
        process, name = fields[_PROCESS], fields[_NAME]
        self._sign_of_process.setdefault(process, line)
        if name == _NO_REQUEST:
            self._process_lines.setdefault(process, {}).setdefault(tuple(fields[_KIND:]), line)
            return
        self._excerpt.has_requests = True
        if fields[_KIND].startswith(b"request") and (time := _TIME.search(fields[-1])):
            first, last = self._excerpt.period or (int(time[1]), int(time[1]))
            self._excerpt.period = min(first, int(time[1])), max(last, int(time[1]))
        if self._is_wanted(name):
            self._own_lines.append(line)
            self._own_engines.add(_engine_of(process))

    def _is_wanted(self, name: bytes) -> bool:
        if self._id not in name:
            return name in self._digests
        spelled, similar = name.decode(errors="replace"), self._excerpt.similar
        if self._wanted.has_name(spelled):
            return True
        if len(similar) < MAX_SIMILAR and spelled not in similar:
            similar.append(spelled)
        return False


def _engine_of(process: bytes) -> bytes:
    return process.partition(b".")[0]
