"""Cuts a shared log down to its headers, its receipts and the records of our own requests."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from markertrace import records
from markertrace.bundles.relabel import names_of

_V1_RANKS = 2
_V1_NUMBER = re.compile(rb'("request":\s*)\d+')


class Ours(NamedTuple):
    """How to know one of our requests in a log."""

    request_id: str
    response_id: str | None = None
    choices: int = 1
    #: marker-trace/v1 has no ids. There it is the one request with this prompt length and budget that began
    #: after the `starts` seen before sending, and it takes this place in the order of responses.
    prompt_length: int | None = None
    budget: int | None = None
    starts: Counter[bytes] | None = None
    place: int = 0


@dataclass
class _V1Request:
    number: int
    start: dict[str, Any]
    first_line: tuple[bytes, int]  # with how often it had been seen by then
    lines: list[bytes] = field(default_factory=list)
    ends: int = 0
    ranks: set[int] = field(default_factory=set)


class Excerpt:
    """Feed it every trace line of the log, in order."""

    def __init__(self, ours: Sequence[Ours], lines: Iterable[bytes] = ()) -> None:
        self._ours = ours
        self._owners = {
            name: mine
            for mine in ours
            for response_id in (f"chatcmpl-{mine.request_id}", f"cmpl-{mine.request_id}", mine.response_id)
            if response_id
            for name in names_of(response_id, max(mine.choices, 16))
        }
        self._receipts: dict[object, bytes] = {}
        self._headers: dict[object, bytes] = {}
        self._header_pieces: dict[str, list[tuple[bytes, bytes]]] = {}
        self._records: dict[bytes, None] = {}
        self._ends: dict[str, set[tuple[str, str]]] = {}
        self._v1_open: dict[tuple[int, int], _V1Request] = {}
        self._v1: list[_V1Request] = []
        self._v1_faults: list[bytes] = []
        self.v1_starts: Counter[bytes] = Counter()
        self.damaged = 0
        for line in lines:
            self.feed(line)

    def feed(self, line: bytes) -> None:
        if not line.startswith(records.SENTINEL):
            self._feed_v1(line)
        elif (record := records.parse(line)) is None:
            self.damaged += 1  # it may be anyone's, so it stays out; if it was ours, the gap shows
        elif record.kind.startswith("header"):
            self._feed_header(record, line)
        elif record.request == records.NO_REQUEST:
            kept = self._receipts if record.kind.startswith("selftest") else self._headers
            kept.setdefault(record._replace(sequence=0), line)
        elif mine := self._owners.get(record.request):
            self._records[line] = None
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

    def _feed_v1(self, line: bytes) -> None:
        try:
            record = json.loads(line.partition(b" ")[2])
            kind, key = record["kind"], (int(record.get("rank", -1)), int(record.get("request", -1)))
        except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
            self.damaged += 1
            return
        if kind == "gpu_selftest":
            self._receipts["v1"], self._v1_faults = line, []
        elif kind == "request_start":
            self._begin_v1(line, key, record)
        elif kind == "invalid" and key not in self._v1_open:
            self._v1_faults.append(line)
        if request := self._v1_open.get(key):
            request.lines.append(line)
            request.ends += kind == "request_end"

    def _begin_v1(self, line: bytes, key: tuple[int, int], record: dict[str, Any]) -> None:
        rank, number = key
        self.v1_starts[line] += 1
        request = next((each for each in reversed(self._v1) if each.number == number and rank not in each.ranks), None)
        fresh = _V1Request(number, record, (line, self.v1_starts[line]))
        self._v1_open.pop(key, None)
        if any(_fits(fresh, mine) for mine in self._ours):
            if request is None:
                self._v1.append(request := fresh)
            request.ranks.add(rank)
            self._v1_open[key] = request

    def _v1_request(self, mine: Ours) -> _V1Request | None:
        """None if two fit: a guess could publish a bystander's tokens, or judge them in place of ours."""
        later = [other for other in self._ours if other.starts != mine.starts and other.place > mine.place]
        fits = [each for each in self._v1 if _fits(each, mine) and not any(_is_new(each, other) for other in later)]
        return fits[0] if len(fits) == 1 else None

    def inherit(self, earlier: Excerpt) -> None:
        """Keep what an earlier read had, in case the log has been rotated since."""
        self._receipts = earlier._receipts | self._receipts
        self._headers = earlier._headers | self._headers
        self._records = earlier._records | self._records
        for request_id, ends in earlier._ends.items():
            self._ends.setdefault(request_id, set()).update(ends)
        lost = {request.first_line for request in earlier._v1} - {request.first_line for request in self._v1}
        self._v1[:0] = [request for request in earlier._v1 if request.first_line in lost]

    def has_ended(self, mine: Ours, ranks: int) -> bool:
        if request := self._v1_request(mine):
            return request.ends >= max(len(request.ranks), _V1_RANKS)
        return len(self._ends.get(mine.request_id, ())) >= ranks * mine.choices

    @property
    def renumbered(self) -> list[tuple[int, int]]:
        """marker-trace/v1 requests match responses by number, so ours must count from 1 with no one between."""
        found = [(request.number, mine.place) for mine in self._ours if (request := self._v1_request(mine))]
        return [(number, place) for number, place in found if number != place]

    def startup_log(self) -> bytes:
        return _joined(self._receipts.values())

    def trace_log(self) -> bytes:
        v1 = [
            _V1_NUMBER.sub(rb"\g<1>%d" % mine.place, line, count=1)
            for mine in self._ours
            if (request := self._v1_request(mine))
            for line in request.lines
        ]
        return _joined([*self._headers.values(), *self._records, *v1, *self._v1_faults])


def _is_new(request: _V1Request, mine: Ours) -> bool:
    line, occurrence = request.first_line
    return mine.starts is not None and occurrence > mine.starts[line]


def _fits(request: _V1Request, mine: Ours) -> bool:
    budget = request.start.get("budget")
    same_budget = budget == mine.budget or (mine.budget is None and budget == -1)
    return same_budget and _is_new(request, mine) and request.start.get("prompt_length") == mine.prompt_length


def _joined(lines: Iterable[bytes]) -> bytes:
    return b"".join(line + b"\n" for line in lines)
