"""Finds our requests in a marker-trace/v1 log, which has no request ids.

A logged request is ours if it began between our sending and our next request's, and has our prompt length, budget,
cap and first tokens. If two fit, neither is kept: a guess could publish a bystander's tokens, or judge them as ours.
"""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from markertrace.format.anvil import ANVIL, DEFAULT_RANKS
from markertrace.plans.recording.events import CandidateFacts

#: Only so many are compared, so that a trace which departs from its response later on is kept, and reported.
MAX_COMPARED_TOKENS = 16
SELFTEST_KIND = "gpu_selftest"
_REQUEST_NUMBER = re.compile(rb'("request":\s*)\d+')
_RANK = re.compile(rb'"rank":\s*(\d{1,3})\b')


class AnvilSignature(NamedTuple):
    """What one of our requests must look like in the log."""

    #: The request_start lines that the log had before we sent it. Equal lines are common, so they are counted.
    earlier_starts: Counter[bytes]
    prompt_length: int
    budget: int | None
    max_tokens: int | None
    tokens: Sequence[int]
    #: Its place among the responses, from 1. The analyzer pairs responses with requests by this number.
    place: int


class _AnvilLine(NamedTuple):
    text: bytes
    fields: dict[str, Any]
    kind: str
    rank: int
    number: int
    tokens_by_position: dict[int, object]


@dataclass
class _LoggedRequest:
    """One request in the log, over all of its ranks."""

    number: int
    start: _AnvilLine
    #: Counts from 1 among the log's lines that are equal to `start`.
    occurrence: int
    lines: list[bytes] = field(default_factory=list)
    tokens_by_position: dict[int, object] = field(default_factory=dict)
    ranks: set[int] = field(default_factory=set)
    ends: int = 0

    @property
    def identity(self) -> tuple[bytes, int]:
        """The same in each read of the log."""
        return self.start.text, self.occurrence

    def began_after_sending(self, signature: AnvilSignature) -> bool:
        return self.occurrence > signature.earlier_starts[self.start.text]

    def add(self, line: _AnvilLine) -> None:
        self.lines.append(line.text)
        if line.kind == "request_end":
            self.ends += 1
        for position, token in line.tokens_by_position.items():
            self.tokens_by_position.setdefault(position, token)


def ranks_to_analyze(candidate: CandidateFacts, trace: bytes) -> int | None:
    """The count of ranks that the analyzer must be told, or None for our own format, whose header states it.

    A log can show more ranks than were expected, and never fewer.
    """
    if candidate.format != ANVIL:
        return None
    expected = candidate.ranks or len(DEFAULT_RANKS)
    shown = max((int(rank) + 1 for rank in _RANK.findall(trace)), default=0)
    return max(expected, shown)


class AnvilExcerpt:
    """What one read of a whole log holds of ours. Feed it every marker-trace/v1 line, in order."""

    def __init__(self, signatures: Sequence[AnvilSignature]) -> None:
        self._signatures = signatures
        #: The latest request under each number. It is None if it began before all of ours.
        self._by_number: dict[int, _LoggedRequest | None] = {}
        self._new_requests: list[_LoggedRequest] = []
        #: The tracer's complaints that concern no request, since the last selftest.
        self._faults: list[bytes] = []
        self._start_counts: Counter[bytes] = Counter()
        self.start_lines: list[bytes] = []
        self.last_selftest: bytes | None = None
        self.selftest_count = 0
        self.damaged_lines = 0

    def feed(self, text: bytes) -> None:
        line = _parse(text)
        if line is None:
            self.damaged_lines += 1
            return
        if line.kind == SELFTEST_KIND:
            self.last_selftest = text
            self.selftest_count += 1
            self._faults = []
        elif line.kind == "request_start":
            self._begin(line)
        elif line.kind == "invalid" and line.number not in self._by_number:
            self._faults.append(text)
        request = self._by_number.get(line.number)
        if request and (line.rank in request.ranks or line.kind == "invalid") and self._may_be_ours(request):
            request.add(line)

    def inherit(self, earlier: AnvilExcerpt) -> None:
        """Keep what an earlier read had, in case the log has been rotated since."""
        self.last_selftest = self.last_selftest or earlier.last_selftest
        self.selftest_count = max(self.selftest_count, earlier.selftest_count)
        present = {request.identity for request in self._new_requests}
        rotated_away = [request for request in earlier._new_requests if request.identity not in present]
        self._new_requests = rotated_away + self._new_requests

    def gap(self, signature: AnvilSignature, ranks: int) -> str | None:
        """Why this request's trace is not whole, or None. It quotes nothing of what may be a bystander's request."""
        request = self._only_match(signature)
        if request is None:
            return self._why_no_match(signature)
        if len(request.ranks) < ranks:
            advice = "If that is all the server has, set candidate.tp in the plan."
            return f"{len(request.ranks)} of {ranks} ranks traced it. {advice}"
        if request.ends < len(request.ranks):
            return "Not every rank had ended its trace."
        return None

    def lines(self) -> Iterator[bytes]:
        """Our requests' lines, renumbered to count from 1 with no bystander between, and then the faults."""
        for request, place in self._matches():
            for line in request.lines:
                yield _REQUEST_NUMBER.sub(rb"\g<1>%d" % place, line, count=1)
        yield from self._faults

    def notes(self) -> Iterator[str]:
        for request, place in self._matches():
            if request.number != place:
                yield f"The log's request {request.number} is numbered {place} here, as others were left out."

    def _begin(self, line: _AnvilLine) -> None:
        self.start_lines.append(line.text)
        self._start_counts[line.text] += 1
        fresh = _LoggedRequest(line.number, line, occurrence=self._start_counts[line.text])
        if not any(map(fresh.began_after_sending, self._signatures)):
            self._by_number[line.number] = None
            return
        request = self._by_number.get(line.number)
        # Each rank starts a request once. A second start from one rank is another request under the same number.
        if request is None or line.rank in request.ranks:
            request = fresh
            self._new_requests.append(request)
        request.ranks.add(line.rank)
        self._by_number[line.number] = request

    def _may_be_ours(self, request: _LoggedRequest) -> bool:
        prompt_length = request.start.fields.get("prompt_length")
        return any(signature.prompt_length == prompt_length for signature in self._signatures)

    def _began_during(self, signature: AnvilSignature) -> list[_LoggedRequest]:
        """The requests that began after this one of ours was sent, and before our next."""
        later = [
            other
            for other in self._signatures
            if other.place > signature.place and other.earlier_starts != signature.earlier_starts
        ]
        return [
            request
            for request in self._new_requests
            if request.began_after_sending(signature) and not any(map(request.began_after_sending, later))
        ]

    def _only_match(self, signature: AnvilSignature) -> _LoggedRequest | None:
        matches = [request for request in self._began_during(signature) if not _difference(request, signature)]
        return matches[0] if len(matches) == 1 else None

    def _matches(self) -> Iterator[tuple[_LoggedRequest, int]]:
        for signature in self._signatures:
            if request := self._only_match(signature):
                yield request, signature.place

    def _why_no_match(self, signature: AnvilSignature) -> str:
        differences = Counter(_difference(request, signature) for request in self._began_during(signature))
        if matches := differences[None]:
            return f"{matches} new requests in the log fit it, so none was kept. Drain the server first."
        if differences:
            found = "; ".join(f"{count} with {difference}" for difference, count in differences.items())
            return f"No new request in the log fits it ({found}). Did a router change it, or send it elsewhere?"
        return "No new request appeared in the log. Check that it is this server's, or raise limits.trace_s."


def _parse(text: bytes) -> _AnvilLine | None:
    """Reads only what tells whose line it is. A line of ours that is wrong in other ways must reach the analyzer."""
    _, _, body = text.partition(b" ")
    try:
        fields = json.loads(body)
        return _AnvilLine(
            text,
            fields,
            kind=fields["kind"],
            rank=int(fields.get("rank", -1)),
            number=int(fields.get("request", -1)),
            tokens_by_position={int(each["position"]): each["token"] for each in fields.get("committed", ())},
        )
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
        return None


def _difference(request: _LoggedRequest, signature: AnvilSignature) -> str | None:
    """What shows that the request is not ours, in words that follow "1 with". None if nothing does."""
    if request.start.fields.get("prompt_length") != signature.prompt_length:
        return "another prompt length"
    budget = _budget_or_none(request.start.fields.get("budget"))
    if budget != _budget_or_none(signature.budget):
        return f"its prompt length but {'no' if budget is None else 'another'} budget"
    if not _cap_fits(request, signature):
        return "another max_tokens"
    if not _first_tokens_fit(request, signature):
        return "other tokens"
    return None


def _budget_or_none(budget: object) -> object:
    """Any negative budget stands for none, as it does for the analyzer."""
    return None if isinstance(budget, int) and budget < 0 else budget


def _cap_fits(request: _LoggedRequest, signature: AnvilSignature) -> bool:
    cap = request.start.fields.get("max_tokens")
    if signature.max_tokens is None or signature.max_tokens == cap:
        return True
    # A server lowers a cap that its context cannot hold. Then every token must agree, and not just the first few.
    was_lowered = isinstance(cap, int) and cap < signature.max_tokens
    ours = enumerate(signature.tokens, start=signature.prompt_length)
    all_agree = all(request.tokens_by_position.get(position) == token for position, token in ours)
    return was_lowered and bool(signature.tokens) and all_agree


def _first_tokens_fit(request: _LoggedRequest, signature: AnvilSignature) -> bool:
    logged = request.tokens_by_position
    first_half = (len(signature.tokens) + 1) // 2
    first_tokens = signature.tokens[: min(first_half, MAX_COMPARED_TOKENS)]
    if not logged or not first_tokens:
        return True
    ours = enumerate(first_tokens, start=signature.prompt_length)
    agreements = [logged[position] == token for position, token in ours if position in logged]
    return bool(agreements) and all(agreements)
