"""Cuts a shared log down to its headers, its selftest receipts and the records of our own requests."""

from __future__ import annotations

import functools
import re
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from markertrace.format import pieces, records
from markertrace.format.names import MIN_CHOICES, all_worker_names
from markertrace.format.records import Record
from markertrace.plans.capture.anvil_excerpt import AnvilExcerpt
from markertrace.plans.capture.unclaimed import Unclaimed

_SAMPLE_NUMBER = re.compile(r"^[0-9]+_")
_PROMPT_OR_TURN_NUMBER = re.compile(r"[-_][0-9]+$")


class SentRequest(NamedTuple):
    """How to know one of our requests in a log."""

    request_id: str
    response_id: str | None = None
    choices: int = 1

    def response_ids(self) -> list[str]:
        """vLLM makes a response's id from our X-Request-Id. If a router drops that, the reply's own id is the one."""
        ids = [f"chatcmpl-{self.request_id}", f"cmpl-{self.request_id}"]
        if self.response_id and self.response_id not in ids:
            ids.append(self.response_id)
        return ids


@dataclass
class _Trace:
    """The records under one response's id."""

    max_choices: int = 0
    lines: list[bytes] = field(default_factory=list)
    #: The (process, worker's name) pairs that have ended it.
    ends: set[tuple[str, str]] = field(default_factory=set)


class Excerpt:
    """What a log has shown of ours. It must hear of each request before its lines come. A line may come twice."""

    def __init__(self) -> None:
        self._traces: dict[str, _Trace] = {}  # by response id
        #: The id behind each name that does not spell it out.
        self._ids_by_digest: dict[str, str] = {}
        self.unclaimed = Unclaimed()
        self._unfinished_headers: dict[str, list[Record]] = {}  # by process
        # These three hold lines. Their keys drop repeats.
        self._selftests: dict[Hashable, bytes] = {}
        self._process_lines: dict[Hashable, bytes] = {}
        self._request_lines: dict[bytes, None] = {}
        self.anvil = AnvilExcerpt([])

    def expect(self, request: SentRequest) -> None:
        """Keep this request's records from now on, and those that were held while it was in flight."""
        max_choices = max(request.choices, MIN_CHOICES)
        for response_id in request.response_ids():
            trace = self._traces.setdefault(response_id, _Trace())
            if max_choices <= trace.max_choices:
                continue
            trace.max_choices = max_choices
            names = _names_of(response_id, max_choices)
            self._ids_by_digest |= {name: response_id for name in names if name.startswith("#")}
            for line in self.unclaimed.claim(sorted(names)):
                self.feed(line)

    def feed(self, line: bytes) -> bool:
        """Takes a line in our own format. Returns False if it is damaged."""
        record = records.parse(line)
        if record is None:
            return False  # it may be anyone's, so it stays out; if it was ours, the gap shows
        if record.kind.startswith("header"):
            self._feed_header(record)
        elif record.request == records.NO_REQUEST:
            kept = self._selftests if record.kind.startswith("selftest") else self._process_lines
            kept.setdefault(record._replace(sequence=0), line)
        elif line not in self._request_lines:
            self._feed_request(record, line)
        return True

    def gap(self, request: SentRequest, ranks: int) -> str | None:
        """Why this request's trace is not whole. None once every rank has ended it."""
        traces = self._traces_of([request])
        if not any(trace.lines for trace in traces):
            return "The log has no record with its id. Check that it is this server's, or raise limits.trace_s."
        if len({end for trace in traces for end in trace.ends}) < ranks * request.choices:
            return "Not every rank had ended its trace."
        return None

    def startup_log(self) -> bytes:
        lines = list(self._selftests.values())
        if self.anvil.last_selftest:
            lines.append(self.anvil.last_selftest)
        return _as_log(lines)

    def trace_log(self, only: Iterable[SentRequest] | None = None) -> bytes:
        """With `only`, our other requests are left out. marker-trace/v1 pairs by order, so all of its lines stay."""
        request_lines: Iterable[bytes] = self._request_lines
        if only is not None:
            request_lines = dict.fromkeys(line for trace in self._traces_of(only) for line in trace.lines)
        return _as_log([*self._process_lines.values(), *request_lines, *self.anvil.lines()])

    def _traces_of(self, requests: Iterable[SentRequest]) -> list[_Trace]:
        response_ids = dict.fromkeys(each for request in requests for each in request.response_ids())
        return [self._traces[each] for each in response_ids]

    def _traces_named(self, name: str) -> list[_Trace]:
        """A response has a hundred possible names, too many to keep for each. So the name is taken apart."""
        without_sample = _SAMPLE_NUMBER.sub("", name)
        ids = {name, without_sample, self._ids_by_digest.get(name, name)}
        ids |= {_PROMPT_OR_TURN_NUMBER.sub("", each) for each in (name, without_sample)}
        traces = {each: self._traces[each] for each in ids if each in self._traces}
        return [trace for each, trace in traces.items() if name in _names_of(each, trace.max_choices)]

    def _feed_request(self, record: Record, line: bytes) -> None:
        traces = self._traces_named(record.request)
        if not traces:
            self.unclaimed.hold(record.request, line)
            return
        self._request_lines[line] = None
        for trace in traces:
            trace.lines.append(line)
            if record.kind in ("end", "lost"):
                trace.ends.add((record.process, record.request))

    def _feed_header(self, record: Record) -> None:
        """Keep one whole copy of each header. A repeat may break elsewhere, so they are compared once joined."""
        if self._unfinished_headers.get(record.process, [])[-1:] == [record]:  # it was read before its newline
            return
        lines = [*self._unfinished_headers.pop(record.process, []), record]
        *_, header = pieces.group_records(lines)
        if not pieces.is_finished(header):
            self._unfinished_headers[record.process] = header
        elif header[0].piece == 0:
            text = b"".join(piece.line() for piece in header).removesuffix(b"\n")
            self._process_lines.setdefault((record.process, pieces.body_of(header)), text)


@functools.lru_cache(maxsize=1024)
def _names_of(response_id: str, max_choices: int) -> frozenset[str]:
    return frozenset(all_worker_names(response_id, max_choices))


def _as_log(lines: Iterable[bytes]) -> bytes:
    return b"".join(line + b"\n" for line in lines)
