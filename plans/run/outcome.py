"""run.json: what happened, worked out from the journal and the receipts alone."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Literal

import msgspec

from markertrace.bundles.replay import Verdicts
from markertrace.plans.capture.follower import analyzable
from markertrace.plans.qualification.results import Qualification
from markertrace.plans.recording.events import (
    Begun,
    Check,
    Examined,
    Judged,
    Noted,
    Replied,
    Seen,
    Sending,
    Skipped,
    Stopped,
    Untraced,
)
from markertrace.plans.recording.journal import Journal
from markertrace.plans.run.judged import JudgedChoice, judged_choices
from markertrace.plans.servers.incumbent import Restoration
from markertrace.plans.spec.plan import Plan

NOT_EXERCISED, UNKNOWN = "not exercised", "unknown"


class Sent(msgspec.Struct):
    name: str
    #: Why there is no usable reply.
    problem: str | None
    right_answer: bool | None
    #: One for each choice. Empty if the request was not analyzed.
    judged: list[JudgedChoice]
    #: Why the excerpt lacks all or part of its trace.
    trace_problem: str | None = None


class Receipted(msgspec.Struct):
    receipt: str
    rules: str
    status: str
    reasons: list[str]


class Outcome(msgspec.Struct, tag_field="schema", tag="markertrace-run/1", kw_only=True):
    plan: str
    status: Literal["passed", "failed"]
    labels: list[str]
    question: str
    answer: str
    stopped: list[Stopped]
    request_limit: int
    requests: list[Sent]
    skipped: list[Skipped]
    #: The plan's own first.
    receipts: list[Receipted]
    candidate: Seen | None
    checks: list[Check]
    restoration: Restoration | None
    notes: list[str]
    qualification: Qualification | None = None


def outcome_of(plan: Plan, journal: Journal, receipts: dict[str, Verdicts], restoration: Restoration | None) -> Outcome:
    verdicts = next(iter(receipts.values()), None)
    requests = list(_requests(journal, verdicts))
    checks = [*journal.all(Check), *_expectations(plan, requests)]
    stopped = journal.all(Stopped)
    qualification = next((each.qualification for each in journal.all(Examined)), None)
    # Checks judge replies. They use a trace where there is one, and do not depend on it.
    judged = (
        qualification is not None and qualification.status != "failed"
        if plan.checks
        else verdicts is not None and verdicts.status == "reconciled"
    )
    passed = (
        not stopped
        and all(check.status != "failed" for check in checks)
        and judged
        and (restoration is None or restoration.acceptable)
    )
    handled = {each.name for each in requests} | {each.name for each in journal.all(Skipped)}
    never = [Skipped(case.name, "the run had stopped") for case in plan.cases if case.name not in handled]
    return Outcome(
        plan=plan.name,
        status="passed" if passed else "failed",
        labels=journal.all(Begun)[0].labels,
        question=plan.question,
        answer=_answer(plan, requests, bool(never)) if plan.cases else _verdict(passed, qualification, journal),
        stopped=stopped,
        request_limit=plan.limits.requests,
        requests=requests,
        skipped=[*journal.all(Skipped), *never],
        receipts=[Receipted(name, each.rules, each.status, _codes(each)) for name, each in receipts.items()],
        candidate=next(iter(journal.all(Seen)), None),
        checks=checks,
        restoration=restoration,
        notes=list(dict.fromkeys(each.text for each in journal.all(Noted))),
        qualification=qualification,
    )


def _requests(journal: Journal, verdicts: Verdicts | None) -> Iterator[Sent]:
    replies = {each.number: each for each in journal.all(Replied)}
    answers = {each.name: each.right_answer for each in journal.all(Judged)}
    judged = _by_request(journal, judged_choices(verdicts.requests) if verdicts else [])
    gaps = {each.number: each.why for each in journal.all(Untraced)}
    for sending in journal.all(Sending):
        replied = replies.get(sending.number)
        problem = replied.problem if replied else "recorded for sending, and the run ended before any reply"
        yield Sent(
            sending.name, problem, answers.get(sending.name), judged.get(sending.number, []), gaps.get(sending.number)
        )


def _by_request(journal: Journal, entries: Sequence[JudgedChoice]) -> dict[int, list[JudgedChoice]]:
    """A receipt has an entry for each choice, in order. If the counts differ, no entry is put down to a request."""
    counts = {sending.number: max(replied.choices, 1) for sending, replied in analyzable(journal)}
    if sum(counts.values()) != len(entries):
        return {}
    remaining = iter(entries)
    return {number: [next(remaining) for _ in range(count)] for number, count in counts.items()}


def _expectations(plan: Plan, requests: list[Sent]) -> Iterator[Check]:
    judged = {each.name: each.judged for each in requests}
    for case in plan.cases:
        if case.expect and judged.get(case.name):
            first = next((close.verdict for close in judged[case.name][0].closes), "absent")
            detail = f"Its first close was to be {case.expect}, and is {first}."
            yield Check(f"case {case.name}", "passed" if first == case.expect else "failed", detail)


def _answer(plan: Plan, requests: list[Sent], cut_short: bool) -> str:
    """A request that was not judged, or never sent, may have held the close that the plan asks about."""
    entries = [entry for request in requests for entry in request.judged]
    asked = [close for entry in entries for close in entry.closes if plan.close in (None, close.ordinal)]
    counts = ", ".join(f"{count} {verdict}" for verdict, count in sorted(Counter(c.verdict for c in asked).items()))
    whole = all(request.judged for request in requests) and all(entry.status == "reconciled" for entry in entries)
    if whole and not cut_short:
        return counts or NOT_EXERCISED
    return f"{UNKNOWN} (so far: {counts})" if any(close.verdict != UNKNOWN for close in asked) else UNKNOWN


def _verdict(passed: bool, qualification: Qualification | None, journal: Journal) -> str:
    """A rehearsal and a run that was cut short say nothing either way."""
    if qualification is None or journal.all(Begun)[0].mode == "cpu":
        return UNKNOWN
    failed = any(check.has_a_fault for gate in qualification.gates for check in gate.checks)
    return "yes" if passed else "no" if failed else UNKNOWN


def _codes(verdicts: Verdicts) -> list[str]:
    reasons = [*verdicts.reasons, *(reason for request in verdicts.requests for reason in request.reasons)]
    return list(dict.fromkeys(reason.code for reason in reasons))
