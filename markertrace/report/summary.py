"""One pass over every request: the counts, and which requests the page has room for."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from markertrace.analyzers.findings.finding import POST_STOP_TAIL
from markertrace.analyzers.receipts.entry import Entry
from markertrace.analyzers.verdicts.codes import CLIENT, RECONCILED, UNKNOWN, Code, ResponseFrom, Verdict
from markertrace.report.lengths import Lengths
from markertrace.report.outcomes import RequestOutcome, is_unfinished, outcome_of

#: One is no fault, and the others are true of the whole input, so none of them sets a request apart.
_NO_TROUBLES = {POST_STOP_TAIL, Code.NO_SERVER_RECORD, Code.NO_TRACE}


@dataclass
class CodeCount:
    """A reason or a finding, over all requests."""

    name: str
    first: int  # the number of the first request that has it
    requests: int = 0
    makes_unknown: bool = False
    is_reason: bool = False

    @property
    def is_harmless(self) -> bool:
        return self.name == POST_STOP_TAIL


@dataclass
class Summary:
    closes: Counter[Verdict] = field(default_factory=Counter)
    outcomes: Counter[RequestOutcome] = field(default_factory=Counter)
    #: Reconciled requests, by whose response. The first release named none, as it was always the client's.
    reconciled_with: Counter[ResponseFrom] = field(default_factory=Counter)
    with_findings: int = 0
    unfinished: int = 0
    #: Requests with a fault, or a reason of their own.
    troubled: int = 0
    lengths: Lengths = field(default_factory=Counter)
    codes: list[CodeCount] = field(default_factory=list)
    #: Request numbers, troubled ones first.
    shown: list[int] = field(default_factory=list)

    @property
    def requests(self) -> int:
        return self.outcomes.total()


def summarise(requests: Iterable[Entry], room: int) -> Summary:
    """`room` is how many requests the page can show."""
    summary = Summary()
    codes: dict[str, CodeCount] = {}
    examples = _Examples(room)
    for number, request in enumerate(requests):
        outcome = outcome_of(request)
        _count_request(summary, request, outcome)
        names = _count_codes(codes, request, number)
        if troubles := names - _NO_TROUBLES:
            summary.troubled += 1
            examples.offer(number, troubles, is_healthy=False)
        else:
            examples.offer(number, [f"{outcome}, {request.status}"], is_healthy=True)
    summary.codes = sorted(codes.values(), key=lambda code: (code.is_harmless, -code.requests, code.name))
    summary.shown = examples.choose()
    return summary


def _count_request(summary: Summary, request: Entry, outcome: RequestOutcome) -> None:
    summary.outcomes[outcome] += 1
    for close in request.closes:
        summary.closes[close.verdict] += 1
    if request.status == RECONCILED:
        summary.reconciled_with[request.response_from or CLIENT] += 1
    if request.faults:
        summary.with_findings += 1
    if is_unfinished(request):
        summary.unfinished += 1  # its length is not known, so the chart leaves it out
    elif request.reasoning_tokens is not None and not request.has_no_trace:
        summary.lengths[request.budget, request.reasoning_tokens, outcome] += 1


def _count_codes(codes: dict[str, CodeCount], request: Entry, number: int) -> set[str]:
    """Count the request once under each of its codes, and return them."""
    reasons = {reason.code for reason in request.reasons}
    names = reasons.union(finding.code for finding in request.findings)
    for name in names:
        if name not in codes:
            codes[name] = CodeCount(name, first=number, is_reason=name in reasons)
        codes[name].requests += 1
        if name in reasons and request.status == UNKNOWN:
            codes[name].makes_unknown = True
    return names


class _Priority(NamedTuple):
    """The least is shown first."""

    repeats_a_kind: bool
    is_healthy: bool
    place_in_kind: int
    number: int


class _Examples:
    """Chooses the requests to show. A request's kinds are its troubles, or else its outcome and status."""

    def __init__(self, room: int) -> None:
        self._room = room
        self._numbers: defaultdict[tuple[bool, str], list[int]] = defaultdict(list)

    def offer(self, number: int, kinds: Iterable[str], is_healthy: bool) -> None:
        for kind in kinds:
            numbers = self._numbers[is_healthy, kind]
            if len(numbers) < self._room:
                numbers.append(number)

    def choose(self) -> list[int]:
        """One of each kind comes before a second of any, so that a common fault cannot hide a rare one."""
        candidates = sorted(
            _Priority(place > 0, is_healthy, place, number)
            for (is_healthy, _), numbers in self._numbers.items()
            for place, number in enumerate(numbers)
        )
        is_healthy_by_number = {each.number: each.is_healthy for each in candidates}  # each request once
        chosen = list(is_healthy_by_number)[: self._room]
        return sorted(chosen, key=lambda number: (is_healthy_by_number[number], number))
