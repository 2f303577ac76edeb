"""Cuts a shared log down to its headers, its selftest receipts and the records of our own requests."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from markertrace.format import pieces, records
from markertrace.format.names import all_worker_names
from markertrace.format.records import Record
from markertrace.plans.capture.anvil_excerpt import AnvilExcerpt, AnvilSignature

#: A request that failed or was streamed does not show how many choices it had, so names are made for at least so many.
MIN_CHOICES = 16


class SentRequest(NamedTuple):
    """How to know one of our requests in a log."""

    request_id: str
    response_id: str | None = None
    choices: int = 1
    #: Only on marker-trace/v1, and only once it has a reply.
    anvil_signature: AnvilSignature | None = None

    def worker_names(self) -> list[str]:
        """vLLM makes a response's id from our X-Request-Id. If a router drops that, the reply's own id is the one."""
        response_ids = [f"chatcmpl-{self.request_id}", f"cmpl-{self.request_id}"]
        if self.response_id:
            response_ids.append(self.response_id)
        max_choices = max(self.choices, MIN_CHOICES)
        return [name for response_id in response_ids for name in all_worker_names(response_id, max_choices)]


class Excerpt:
    """What one read of a log holds of ours. Feed it every trace line, in order."""

    def __init__(self, sent: Sequence[SentRequest]) -> None:
        self._request_ids = {name: request.request_id for request in sent for name in request.worker_names()}
        self._unfinished_headers: dict[str, list[Record]] = {}  # by process
        # These three hold lines. Their keys drop repeats.
        self._selftests: dict[Hashable, bytes] = {}
        self._process_lines: dict[Hashable, bytes] = {}
        self._request_lines: dict[bytes, None] = {}
        #: For each of our request ids that has a record: the (process, worker's name) pairs that have ended it.
        self._ends: dict[str, set[tuple[str, str]]] = {}
        self.anvil = AnvilExcerpt([request.anvil_signature for request in sent if request.anvil_signature])
        self.damaged_lines = 0

    def feed(self, line: bytes) -> None:
        if not line.startswith(records.SENTINEL):
            if not self.anvil.feed(line):
                self.damaged_lines += 1
            return
        record = records.parse(line)
        if record is None:
            self.damaged_lines += 1  # it may be anyone's, so it stays out; if it was ours, the gap shows
        elif record.kind.startswith("header"):
            self._feed_header(record)
        elif record.request == records.NO_REQUEST:
            kept = self._selftests if record.kind.startswith("selftest") else self._process_lines
            kept.setdefault(record._replace(sequence=0), line)
        elif request_id := self._request_ids.get(record.request):
            self._request_lines[line] = None
            ends = self._ends.setdefault(request_id, set())
            if record.kind in ("end", "lost"):
                ends.add((record.process, record.request))

    def inherit(self, earlier: Excerpt) -> None:
        """Keep what an earlier read had, in case the log has been rotated since."""
        self._selftests = earlier._selftests | self._selftests
        self._process_lines = earlier._process_lines | self._process_lines
        self._request_lines = earlier._request_lines | self._request_lines
        for request_id, ends in earlier._ends.items():
            self._ends.setdefault(request_id, set()).update(ends)
        self.anvil.inherit(earlier.anvil)

    def gap(self, request: SentRequest, ranks: int) -> str | None:
        """Why this request's trace is not whole. None once every rank has ended it."""
        if request.anvil_signature:
            return self.anvil.gap(request.anvil_signature, ranks)
        if request.request_id not in self._ends:
            return "The log has no record with its id. Check that it is this server's, or raise limits.trace_s."
        if len(self._ends[request.request_id]) < ranks * request.choices:
            return "Not every rank had ended its trace."
        return None

    def startup_log(self) -> bytes:
        lines = list(self._selftests.values())
        if self.anvil.last_selftest:
            lines.append(self.anvil.last_selftest)
        return _as_log(lines)

    def trace_log(self) -> bytes:
        return _as_log([*self._process_lines.values(), *self._request_lines, *self.anvil.lines()])

    def _feed_header(self, record: Record) -> None:
        """Keep one whole copy of each header. A repeat may break elsewhere, so they are compared once joined."""
        lines = [*self._unfinished_headers.pop(record.process, []), record]
        *_, header = pieces.group_records(lines)
        if not pieces.is_finished(header):
            self._unfinished_headers[record.process] = header
        elif header[0].piece == 0:
            text = b"".join(piece.line() for piece in header).removesuffix(b"\n")
            self._process_lines.setdefault((record.process, pieces.body_of(header)), text)


def _as_log(lines: Iterable[bytes]) -> bytes:
    return b"".join(line + b"\n" for line in lines)
