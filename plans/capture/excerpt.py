"""Cuts a shared log down to its headers, its receipts and the records of our own requests."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from markertrace.format import records
from markertrace.format.names import all_worker_names
from markertrace.plans.capture.anvil_excerpt import Likeness, V1Excerpt


class Ours(NamedTuple):
    """How to know one of our requests in a log."""

    request_id: str
    response_id: str | None = None
    choices: int = 1
    #: Only on marker-trace/v1, and only once it has a reply.
    likeness: Likeness | None = None


class Excerpt:
    """Feed it every trace line of the log, in order."""

    def __init__(self, ours: Sequence[Ours], lines: Iterable[bytes] = ()) -> None:
        self._owners = {
            name: mine
            for mine in ours
            for response_id in (f"chatcmpl-{mine.request_id}", f"cmpl-{mine.request_id}", mine.response_id)
            if response_id
            for name in all_worker_names(response_id, max(mine.choices, 16))
        }
        self._receipts: dict[object, bytes] = {}
        self._headers: dict[object, bytes] = {}
        self._header_pieces: dict[str, list[tuple[bytes, bytes]]] = {}
        self._records: dict[bytes, None] = {}
        self._begun: set[str] = set()
        self._ends: dict[str, set[tuple[str, str]]] = {}
        self.v1 = V1Excerpt([mine.likeness for mine in ours if mine.likeness])
        self.damaged = 0
        for line in lines:
            self.feed(line)

    def feed(self, line: bytes) -> None:
        if not line.startswith(records.SENTINEL):
            self.damaged += not self.v1.feed(line)
        elif (record := records.parse(line)) is None:
            self.damaged += 1  # it may be anyone's, so it stays out; if it was ours, the gap shows
        elif record.kind.startswith("header"):
            self._feed_header(record, line)
        elif record.request == records.NO_REQUEST:
            kept = self._receipts if record.kind.startswith("selftest") else self._headers
            kept.setdefault(record._replace(sequence=0), line)
        elif mine := self._owners.get(record.request):
            self._records[line] = None
            self._begun.add(mine.request_id)
            if record.kind in ("end", "lost"):
                self._ends.setdefault(mine.request_id, set()).add((record.process, record.request))

    def _feed_header(self, record: records.Record, line: bytes) -> None:
        """One whole copy is kept. Repeats break between lines at other places, so they compare only once joined."""
        pieces = self._header_pieces.pop(record.process, [])
        pieces = [*pieces, (record.body, line)] if record.piece else [(record.body, line)]
        if len(pieces) != record.piece + 1:
            return
        if record.kind.endswith(records.CONTINUED):
            self._header_pieces[record.process] = pieces
        else:
            bodies, lines = zip(*pieces, strict=True)
            self._headers.setdefault((record.process, b"".join(bodies)), b"\n".join(lines))

    def inherit(self, earlier: Excerpt) -> None:
        """Keep what an earlier read had, in case the log has been rotated since."""
        self._receipts = earlier._receipts | self._receipts
        self._headers = earlier._headers | self._headers
        self._records = earlier._records | self._records
        self._begun |= earlier._begun
        for request_id, ends in earlier._ends.items():
            self._ends.setdefault(request_id, set()).update(ends)
        self.v1.inherit(earlier.v1)

    def why_unfinished(self, mine: Ours, ranks: int) -> str | None:
        """None once every rank has ended the request."""
        if mine.likeness:
            return self.v1.why_unfinished(mine.likeness, ranks)
        if len(self._ends.get(mine.request_id, ())) >= ranks * mine.choices:
            return None
        if mine.request_id in self._begun:
            return "Not every rank had ended its trace."
        return "The log has no record with its id. Check that it is this server's, or raise limits.trace_s."

    def startup_log(self) -> bytes:
        return _joined([*self._receipts.values(), *filter(None, [self.v1.receipt])])

    def trace_log(self) -> bytes:
        return _joined([*self._headers.values(), *self._records, *self.v1.lines()])


def _joined(lines: Iterable[bytes]) -> bytes:
    return b"".join(line + b"\n" for line in lines)
