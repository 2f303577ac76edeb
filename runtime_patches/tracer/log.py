"""Numbers a process's records, repeats its header, and counts what could not be written."""

from __future__ import annotations

import os
import time
from typing import Any

from markertrace.format import records
from markertrace.format.bodies import KIND_OF_TYPE, Commit, MaskedCommit, RecordBody
from markertrace.format.header import Dropped
from markertrace.runtime_patches.tracer.encoding import encode, encode_tokens
from markertrace.runtime_patches.tracer.requests import Request
from markertrace.runtime_patches.tracer.sinks import Sink

#: So that any rotated file, and any minute of a busy log, can be judged alone.
HEADER_EVERY_BYTES = 1 << 20
HEADER_EVERY_S = 60.0
_HEADER_SERIAL, _SELFTEST_SERIAL = 0, 1
_COMMIT = KIND_OF_TYPE[Commit]


def process_identity(engine: str, rank: int) -> str:
    return f"{engine}.{rank}.{os.urandom(3).hex()}"


class TraceLog:
    def __init__(self, process: str, sink: Sink) -> None:
        self._process, self._sink = process, sink
        self._header = b""
        self._header_time, self._since_header = 0.0, 0
        self._sequence = 0
        self._lines: list[bytes] = []
        self.lines_dropped = 0
        self._reported, self._report_serial = Dropped(requests=0, lines=0), _SELFTEST_SERIAL

    def announce(self, receipt: dict[str, Any], header: dict[str, Any] | None) -> bool:
        """Log the selftest's receipt and, if the server may go on, the header. False if that could not be written."""
        self._add("selftest", records.NO_REQUEST, _SELFTEST_SERIAL, 0, encode(receipt))
        if header is not None:
            self._header = encode(header)
            self._add_header()
        self.flush()
        return not self.lines_dropped

    def write(self, request: Request, body: RecordBody | MaskedCommit) -> None:
        self._write_text(request, KIND_OF_TYPE[type(body)], encode(body.to_json()))

    def write_commit(self, request: Request, position: int, observations: str, packed_tokens: bytes) -> None:
        """Like `write` with a `Commit`, but it makes no Python object of a token."""
        self._write_text(request, _COMMIT, Commit.encode(position, observations, encode_tokens(packed_tokens)))

    def tidy(self) -> None:
        """Call before each round's records, as it may end the file, and the next one needs a header."""
        self._sink.tidy()

    def flush(self, requests_dropped: int = 0) -> None:
        counts = Dropped(requests_dropped, self.lines_dropped)
        if counts != self._reported and self._lines:
            self._reported, self._report_serial = counts, self._report_serial + 1
            self._add("dropped", records.NO_REQUEST, self._report_serial, 0, encode(counts.to_json()))
        if not self._lines:
            return
        lines, self._lines = self._lines, []
        self._since_header += sum(map(len, lines))
        if dropped := self._sink.write(lines):
            self.lines_dropped += dropped
            self._since_header = HEADER_EVERY_BYTES + 1  # the header may have been among them

    def _write_text(self, request: Request, kind: str, text: bytes) -> None:
        if request.closed:
            return
        if not self._lines:
            self._repeat_header_if_due()
        request.next_piece += self._add(kind, request.name, request.serial, request.next_piece, text)

    def _repeat_header_if_due(self) -> None:
        stale = self._since_header > HEADER_EVERY_BYTES or time.monotonic() - self._header_time > HEADER_EVERY_S
        if self._sink.begins_a_file() or stale:
            self._add_header()

    def _add_header(self) -> None:
        self._header_time, self._since_header = time.monotonic(), 0
        self._add("header", records.NO_REQUEST, _HEADER_SERIAL, 0, self._header)

    def _add(self, kind: str, name: str, serial: int, piece: int, body: bytes) -> int:
        lines = records.lines(self._process, self._sequence, kind, name, serial, piece, body)
        self._lines += lines
        self._sequence += len(lines)
        return len(lines)
