"""What a sweep found: a row of shares for each case and setting, and how its hunt ended.

A request that was not reconciled is unknown. It is counted, and is never taken for one without a force or a finding.
Requests that rest on the same luck, as one prompt and seed does under several settings, are one try.
"""

from __future__ import annotations

import functools
import json
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, Literal

import msgspec

from markertrace.analyzers.findings.finding import CODES, POST_STOP_TAIL
from markertrace.analyzers.verdicts.codes import FORCED, RECONCILED, UNKNOWN
from markertrace.asked import asked_in
from markertrace.chance import Share, Value, rate_ruled_out, share_in
from markertrace.plans.run.judged import RequestOutcome
from markertrace.privacy import Prose, RequestMembers

#: By a request's name, the luck that each of its choices rests on.
Draws = Mapping[str, Sequence[Hashable]]


class SettingRow(msgspec.Struct, frozen=True):
    case: Prose
    #: Without the seed.
    settings: RequestMembers
    requests: int
    unknown: int
    #: Of the known requests, those with a forced close.
    forced: Share
    #: By code: each fault that some request had, and the hunted one.
    findings: dict[str, Share]
    right_answers: Share


class Hunt(msgspec.Struct, frozen=True):
    finding: str
    result: Literal["reproduced", "not reproduced", "unknown"]
    #: The name of the first request that has it, and how many were sent after that one.
    hit: Prose | None = None
    sent_after_hit: int = 0
    #: Without a hit: how many known requests share no luck. In so many, any higher rate would very likely have shown.
    independent_tries: int | None = None
    rate_ruled_out: float | None = None


class SweepResult(msgspec.Struct, frozen=True):
    planned: int
    sent: int
    unknown: int
    rows: list[SettingRow]
    hunt: Hunt | None

    @property
    def known(self) -> int:
        return self.sent - self.unknown

    @property
    def hit(self) -> str | None:
        return self.hunt.hit if self.hunt else None

    @property
    def was_cut_short(self) -> bool:
        return self.sent < self.planned and not self.hit


def sweep_result(planned: int, until: str | None, requests: Sequence[RequestOutcome], draws: Draws) -> SweepResult:
    groups = defaultdict(list)
    for request in requests:
        groups[request.case, json.dumps(_setting_of(request))].append(request)
    rows = [_row(group, until, draws) for group in groups.values()]
    unknown = sum(row.unknown for row in rows)
    hunt = _hunt(until, requests, draws) if until else None
    return SweepResult(planned, len(requests), unknown, rows, hunt)


def draws_of(name: str, body: dict[str, Any]) -> list[Hashable]:
    """A request that has no seed, and is not greedy, has luck of its own."""
    asked = asked_in(body)
    if asked is None or asked.sampling == "unseeded":
        return [name]
    return [asked.draw(choice) for choice in range(asked.choices)]


def _setting_of(request: RequestOutcome) -> dict[str, Any]:
    return {key: value for key, value in request.settings.items() if key != "seed"}


def _row(requests: list[RequestOutcome], until: str | None, draws: Draws) -> SettingRow:
    def share(trait: Callable[[RequestOutcome], bool | None]) -> Share:
        """Of the requests for which it is not None."""
        values = ((draws[each.name][0], trait(each)) for each in requests)
        return share_in([Value(draw, value) for draw, value in values if value is not None])

    codes = {until}.union(*map(_faults_of, requests))
    return SettingRow(
        case=requests[0].case or requests[0].name,
        settings=_setting_of(requests[0]),
        requests=len(requests),
        unknown=sum(not is_known(request) for request in requests),
        forced=share(_was_forced),
        findings={code: share(functools.partial(_has, code)) for code in CODES if code in codes},
        right_answers=share(lambda request: request.right_answer),
    )


def _was_forced(request: RequestOutcome) -> bool | None:
    return FORCED in _verdicts_of(request) if is_known(request) else None


def _has(code: str, request: RequestOutcome) -> bool | None:
    """An unknown request can have a finding, and some findings make it unknown. Only their absence says nothing."""
    if code in _faults_of(request):
        return True
    return False if is_known(request) else None


def _hunt(finding: str, requests: Sequence[RequestOutcome], draws: Draws) -> Hunt:
    for number, request in enumerate(requests, start=1):
        if finding in _faults_of(request):
            return Hunt(finding, "reproduced", hit=request.name, sent_after_hit=len(requests) - number)
    tries = _count_independent(draws[request.name] for request in requests if is_known(request))
    if not tries:
        return Hunt(finding, "unknown")
    return Hunt(finding, "not reproduced", independent_tries=tries, rate_ruled_out=rate_ruled_out(tries))


def _count_independent(draws_of_requests: Iterable[Sequence[Hashable]]) -> int:
    count = 0
    counted: set[Hashable] = set()
    for draws in draws_of_requests:
        if counted.isdisjoint(draws):
            counted.update(draws)
            count += 1
    return count


def is_known(request: RequestOutcome) -> bool:
    statuses = {choice.status for choice in request.judged}
    return statuses == {RECONCILED} and UNKNOWN not in _verdicts_of(request)


def _verdicts_of(request: RequestOutcome) -> set[str]:
    return {close.verdict for choice in request.judged for close in choice.closes}


def _faults_of(request: RequestOutcome) -> set[str]:
    return {finding.code for choice in request.judged for finding in choice.findings} - {POST_STOP_TAIL}
