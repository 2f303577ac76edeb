"""Finds our requests in a marker-trace/v1 log, which has no request ids."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

DEFAULT_RANKS = 2
#: Only so many are compared, so that a trace which departs from its response later on is kept, and reported.
FIRST_TOKENS = 16
_NUMBER = re.compile(rb'("request":\s*)\d+')
_RANK = re.compile(rb'"rank":\s*(\d{1,3})\b')


class Likeness(NamedTuple):
    """Ours is the one request like this that began after the `starts` seen before sending."""

    starts: Counter[bytes]
    prompt_length: int
    budget: int | None
    max_tokens: int | None
    tokens: Sequence[int]
    #: In the order of responses.
    place: int = 0


@dataclass
class _Request:
    number: int
    start: dict[str, Any]
    first_line: tuple[bytes, int]  # with how often it had been seen by then
    lines: list[bytes] = field(default_factory=list)
    tokens: dict[int, object] = field(default_factory=dict)  # by position
    ends: int = 0
    ranks: set[int] = field(default_factory=set)


def ranks_in(trace: bytes, expected: int | None) -> int:
    """The format does not say how many there are. A log can show more than were expected, and never fewer."""
    return max([expected or DEFAULT_RANKS, *(int(rank) + 1 for rank in _RANK.findall(trace))])


class V1Excerpt:
    def __init__(self, ours: Sequence[Likeness]) -> None:
        self._ours = ours
        self._latest: dict[int, _Request | None] = {}  # by number; None began before any of ours
        self._new: list[_Request] = []
        self._faults: list[bytes] = []
        self._counts: Counter[bytes] = Counter()
        self.starts: list[bytes] = []
        self.receipt: bytes | None = None
        self.receipts = 0

    def feed(self, line: bytes) -> bool:
        """False for a damaged line."""
        try:
            record = json.loads(line.partition(b" ")[2])
            kind, rank, number = record["kind"], int(record.get("rank", -1)), int(record.get("request", -1))
            tokens = {int(each["position"]): each["token"] for each in record.get("committed", ())}
        except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
            return False
        if kind == "gpu_selftest":
            self.receipt, self.receipts, self._faults = line, self.receipts + 1, []
        elif kind == "request_start":
            self._begin(line, rank, number, record)
        elif kind == "invalid" and number not in self._latest:
            self._faults.append(line)
        request = self._latest.get(number)
        if request and (rank in request.ranks or kind == "invalid") and self._may_be_ours(request):
            request.lines.append(line)
            request.ends += kind == "request_end"
            for position, token in tokens.items():
                request.tokens.setdefault(position, token)
        return True

    def _begin(self, line: bytes, rank: int, number: int, record: dict[str, Any]) -> None:
        self.starts.append(line)
        self._counts[line] += 1
        fresh, request = _Request(number, record, (line, self._counts[line])), self._latest.get(number)
        if not any(_is_new(fresh, mine) for mine in self._ours):
            self._latest[number] = None
            return
        if request is None or rank in request.ranks:
            self._new.append(request := fresh)
        request.ranks.add(rank)
        self._latest[number] = request

    def _may_be_ours(self, request: _Request) -> bool:
        return any(request.start.get("prompt_length") == mine.prompt_length for mine in self._ours)

    def inherit(self, earlier: V1Excerpt) -> None:
        self.receipt, self.receipts = self.receipt or earlier.receipt, max(self.receipts, earlier.receipts)
        present = {request.first_line for request in self._new}
        self._new[:0] = [request for request in earlier._new if request.first_line not in present]

    def _during(self, mine: Likeness) -> list[_Request]:
        later = [other for other in self._ours if other.starts != mine.starts and other.place > mine.place]
        return [each for each in self._new if _is_new(each, mine) and not any(_is_new(each, one) for one in later)]

    def _request(self, mine: Likeness) -> _Request | None:
        """None if two fit: a guess could publish a bystander's tokens, or judge them in place of ours."""
        fits = [each for each in self._during(mine) if not _difference(each, mine)]
        return fits[0] if len(fits) == 1 else None

    def why_unfinished(self, mine: Likeness, ranks: int) -> str | None:
        """It quotes nothing of a request that may be a bystander's."""
        if request := self._request(mine):
            if len(request.ranks) < ranks:
                advice = "If that is all the server has, set candidate.tp in the plan."
                return f"{len(request.ranks)} of {ranks} ranks traced it. {advice}"
            return None if request.ends >= len(request.ranks) else "Not every rank had ended its trace."
        differences = Counter(_difference(each, mine) for each in self._during(mine))
        if differences[None]:
            return f"{differences[None]} new requests in the log fit it, so none was kept. Drain the server first."
        if differences:
            found = "; ".join(f"{count} with {difference}" for difference, count in differences.items())
            return f"No new request in the log fits it ({found}). Did a router change it, or send it elsewhere?"
        return "No new request appeared in the log. Check that it is this server's, or raise limits.trace_s."

    @property
    def renumbered(self) -> list[tuple[int, int]]:
        """Requests match responses by number, so ours must count from 1 with no one between."""
        found = [(request.number, mine.place) for mine in self._ours if (request := self._request(mine))]
        return [(number, place) for number, place in found if number != place]

    def lines(self) -> Iterator[bytes]:
        for mine in self._ours:
            if request := self._request(mine):
                yield from (_NUMBER.sub(rb"\g<1>%d" % mine.place, line, count=1) for line in request.lines)
        yield from self._faults


def _is_new(request: _Request, mine: Likeness) -> bool:
    line, occurrence = request.first_line
    return occurrence > mine.starts[line]


def _difference(request: _Request, mine: Likeness) -> str | None:
    if request.start.get("prompt_length") != mine.prompt_length:
        return "another prompt length"
    budget, cap = request.start.get("budget"), request.start.get("max_tokens")
    if (None if budget == -1 else budget) != mine.budget:
        return f"its prompt length but {'no' if budget in (None, -1) else 'another'} budget"
    agree = [request.tokens.get(at) == token for at, token in enumerate(mine.tokens, start=mine.prompt_length)]
    # A server lowers a cap that its context cannot hold. Then nothing short of every token will do.
    lowered = isinstance(cap, int) and cap < (mine.max_tokens or 0) and bool(agree) and all(agree)
    if mine.max_tokens not in (None, cap) and not lowered:
        return "another max_tokens"
    first = agree[: min(FIRST_TOKENS, (len(agree) + 1) // 2)]
    traced = [same for at, same in enumerate(first, start=mine.prompt_length) if at in request.tokens]
    return "other tokens" if request.tokens and first and not (traced and all(traced)) else None
