"""What a sweep found: a row of shares for each case and setting, and how its hunt ended.

A request that was not reconciled is unknown. It is counted, and is never taken for one without a force or a finding.
"""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, Literal

import msgspec

from markertrace.analyzers.findings.finding import CODES, POST_STOP_TAIL
from markertrace.analyzers.verdicts.codes import FORCED, RECONCILED, UNKNOWN
from markertrace.chance import Share, rate_ruled_out, share_of
from markertrace.plans.run.judged import RequestOutcome


class SettingRow(msgspec.Struct, frozen=True):
    case: str
    #: Without the seed.
    settings: dict[str, Any]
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
    hit: str | None = None
    sent_after_hit: int = 0
    #: Without a hit: in so many independent tries, any higher rate would very likely have shown.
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


def sweep_result(planned: int, until: str | None, requests: Sequence[RequestOutcome]) -> SweepResult:
    groups = defaultdict(list)
    for request in requests:
        groups[request.case, json.dumps(_setting_of(request))].append(request)
    rows = [_row(group, until) for group in groups.values()]
    unknown = sum(row.unknown for row in rows)
    hunt = _hunt(until, requests, known=len(requests) - unknown) if until else None
    return SweepResult(planned, len(requests), unknown, rows, hunt)


def _setting_of(request: RequestOutcome) -> dict[str, Any]:
    return {key: value for key, value in request.settings.items() if key != "seed"}


def _row(requests: list[RequestOutcome], until: str | None) -> SettingRow:
    known = [request for request in requests if is_known(request)]
    codes = {until}.union(*map(_faults_of, requests))
    checked = [request.right_answer for request in requests if request.right_answer is not None]
    return SettingRow(
        case=requests[0].case or requests[0].name,
        settings=_setting_of(requests[0]),
        requests=len(requests),
        unknown=len(requests) - len(known),
        forced=share_of(sum(FORCED in _verdicts_of(request) for request in known), len(known)),
        findings={code: _share_with(code, requests) for code in CODES if code in codes},
        right_answers=share_of(sum(checked), len(checked)),
    )


def _share_with(code: str, requests: list[RequestOutcome]) -> Share:
    """An unknown request can have a finding, and some findings make it unknown. Only their absence says nothing."""
    has_it = [code in _faults_of(each) for each in requests if is_known(each) or code in _faults_of(each)]
    return share_of(sum(has_it), len(has_it))


def _hunt(finding: str, requests: Sequence[RequestOutcome], known: int) -> Hunt:
    for number, request in enumerate(requests, start=1):
        if finding in _faults_of(request):
            return Hunt(finding, "reproduced", hit=request.name, sent_after_hit=len(requests) - number)
    if not known:
        return Hunt(finding, "unknown")
    return Hunt(finding, "not reproduced", rate_ruled_out=rate_ruled_out(known))


def is_known(request: RequestOutcome) -> bool:
    statuses = {choice.status for choice in request.judged}
    return statuses == {RECONCILED} and UNKNOWN not in _verdicts_of(request)


def _verdicts_of(request: RequestOutcome) -> set[str]:
    return {close.verdict for choice in request.judged for close in choice.closes}


def _faults_of(request: RequestOutcome) -> set[str]:
    return {finding.code for choice in request.judged for finding in choice.findings} - {POST_STOP_TAIL}
