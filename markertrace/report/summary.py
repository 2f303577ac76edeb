"""One pass over every request: the counts, and which requests the page has room for."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from markertrace.analyzers.findings.finding import POST_STOP_TAIL
from markertrace.report.lengths import Lengths
from markertrace.report.schema import Outcome, Request, Verdict


@dataclass
class Code:
    """A reason or a finding, over all requests."""

    name: str
    is_reason: bool
    first: int  # the number of a request that has it
    requests: int = 0

    @property
    def is_information(self) -> bool:
        return self.name == POST_STOP_TAIL


@dataclass
class Summary:
    closes: Counter[Verdict] = field(default_factory=Counter)
    outcomes: Counter[Outcome] = field(default_factory=Counter)
    with_findings: int = 0
    troubled: int = 0
    lengths: Lengths = field(default_factory=Counter)
    codes: list[Code] = field(default_factory=list)
    #: Request numbers, troubled ones first.
    shown: list[int] = field(default_factory=list)

    @property
    def requests(self) -> int:
        return self.outcomes.total()


def summarise(requests: Iterable[Request], room: int) -> Summary:
    summary = Summary()
    codes: dict[str, Code] = {}
    kinds: defaultdict[tuple[bool, str], list[int]] = defaultdict(list)
    for number, request in enumerate(requests):
        outcome, faults = request.outcome, request.faults
        troubled = bool(request.reasons or faults)
        summary.outcomes[outcome] += 1
        summary.with_findings += bool(faults)
        summary.troubled += troubled
        for close in request.closes:
            summary.closes[close.verdict] += 1
        if request.reasoning_tokens is not None:
            summary.lengths[request.budget, request.reasoning_tokens, outcome] += 1
        names = {reason.code: True for reason in request.reasons} | {f.code: False for f in request.findings}
        for name, is_reason in names.items():
            if name not in codes:
                codes[name] = Code(name, is_reason, number)
            codes[name].requests += 1
        for kind in names.keys() - {POST_STOP_TAIL} if troubled else (outcome,):
            if len(kinds[troubled, kind]) < room:
                kinds[troubled, kind].append(number)
    summary.codes = sorted(codes.values(), key=lambda code: (code.is_information, -code.requests, code.name))
    summary.shown = _choose(kinds, room)
    return summary


def _choose(kinds: dict[tuple[bool, str], list[int]], room: int) -> list[int]:
    """One of each kind comes before a second of any, so that a common fault cannot hide a rare one."""
    candidates = sorted(
        (place > 0, not troubled, place, number)
        for (troubled, _), numbers in kinds.items()
        for place, number in enumerate(numbers)
    )
    healthy = {number: is_healthy for _, is_healthy, _, number in candidates}
    return sorted(list(healthy)[:room], key=lambda number: (healthy[number], number))
