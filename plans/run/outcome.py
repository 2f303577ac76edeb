"""run.json: what happened, worked out from the journal and the receipts alone."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

import msgspec

from markertrace.analyzers.receipts.entry import Entry
from markertrace.analyzers.verdicts.codes import RECONCILED, UNKNOWN
from markertrace.bundles.replay import Verdicts
from markertrace.plans.api.client import json_object
from markertrace.plans.qualification.results import Qualification
from markertrace.plans.recording.events import (
    AnswerChecked,
    CandidateFacts,
    CaseSkipped,
    Check,
    QualificationDone,
    Replied,
    RunNote,
    RunStarted,
    RunStopped,
    Sending,
    SweepStarted,
    TraceGap,
)
from markertrace.plans.recording.journal import Journal
from markertrace.plans.run.judged import RecordedChoice, RequestOutcome, recorded_choices
from markertrace.plans.run.sweep_result import SweepResult, draws_of, sweep_result
from markertrace.plans.servers.restoration import Restoration
from markertrace.plans.spec.plan import Plan
from markertrace.privacy import Prose

#: The answer of a run in which no response has the close that the plan asks about.
NOT_EXERCISED = "not exercised"


class ReceiptSummary(msgspec.Struct):
    receipt: str
    rules: str
    status: str
    reasons: list[str]


class RunOutcome(msgspec.Struct, tag_field="schema", tag="markertrace-run/1", kw_only=True):
    plan: Prose
    status: Literal["passed", "failed"]
    labels: list[str]
    question: Prose
    answer: str
    stopped: list[RunStopped]
    request_limit: int
    requests: list[RequestOutcome]
    skipped: list[CaseSkipped]
    #: The plan's own first.
    receipts: list[ReceiptSummary]
    candidate: CandidateFacts | None
    checks: list[Check]
    restoration: Restoration | None
    notes: list[Prose]
    qualification: Qualification | None = None
    sweep: SweepResult | None = None
    #: Which close of each response the question is about. None is all of them.
    close: int | None = None


def outcome_of(
    plan: Plan, journal: Journal, receipts: dict[str, Verdicts], restoration: Restoration | None
) -> RunOutcome:
    """`receipts` are by their files' names, the plan's own first."""
    verdicts = next(iter(receipts.values()), None)
    requests = list(_request_outcomes(journal, verdicts))
    checks = [*journal.events_of(Check), *_check_expectations(plan, requests)]
    stopped = journal.events_of(RunStopped)
    skipped = journal.events_of(CaseSkipped)
    unreached = _unreached_cases(plan, requests, skipped)
    sweep = _sweep_of(plan, journal, requests)
    done = journal.first(QualificationDone)
    qualification = done.qualification if done else None

    passed = (
        not stopped
        and not any(check.failed for check in checks)
        and _work_succeeded(plan, verdicts, qualification)
        and (restoration is None or restoration.acceptable)
    )
    if plan.cases:
        answer = _answer_from_closes(plan, requests, cut_short=sweep.was_cut_short if sweep else bool(unreached))
    else:
        answer = _answer_from_gates(passed, qualification, journal)
    return RunOutcome(
        plan=plan.name,
        status="passed" if passed else "failed",
        labels=journal.events_of(RunStarted)[0].labels,
        question=plan.question,
        answer=answer,
        stopped=stopped,
        request_limit=plan.limits.requests,
        requests=requests,
        skipped=skipped + unreached,
        receipts=[_summarize_receipt(name, receipt) for name, receipt in receipts.items()],
        candidate=journal.first(CandidateFacts),
        checks=checks,
        restoration=restoration,
        notes=list(dict.fromkeys(note.text for note in journal.events_of(RunNote))),
        qualification=qualification,
        sweep=sweep,
        close=plan.close,
    )


def _sweep_of(plan: Plan, journal: Journal, requests: list[RequestOutcome]) -> SweepResult | None:
    if plan.sweep is None:
        return None
    started = journal.first(SweepStarted)
    draws = {
        sending.name: draws_of(sending.name, json_object(journal.read_file(sending.file)))
        for sending in journal.events_of(Sending)
    }
    return sweep_result(started.requests if started else plan.request_count, plan.sweep.until, requests, draws)


def _work_succeeded(plan: Plan, verdicts: Verdicts | None, qualification: Qualification | None) -> bool:
    """Cases must be reconciled. Checks judge replies: they use a trace where there is one, and do not depend on it."""
    if plan.checks:
        return qualification is not None and qualification.status != "failed"
    return verdicts is not None and verdicts.status == RECONCILED


def _request_outcomes(journal: Journal, verdicts: Verdicts | None) -> Iterator[RequestOutcome]:
    replies = {replied.number: replied for replied in journal.events_of(Replied)}
    answers = {checked.name: checked for checked in journal.events_of(AnswerChecked)}
    gaps = {gap.number: gap.why for gap in journal.events_of(TraceGap)}
    judged = _choices_by_number(journal, verdicts.requests if verdicts else [])
    for sending in journal.events_of(Sending):
        replied = replies.get(sending.number)
        checked = answers.get(sending.name) or AnswerChecked(sending.name, None)
        yield RequestOutcome(
            name=sending.name,
            problem=replied.problem if replied else "recorded for sending, and the run ended before any reply",
            right_answer=checked.right_answer,
            judged=judged.get(sending.number, []),
            trace_problem=gaps.get(sending.number),
            case=sending.case,
            settings=sending.settings,
            file=sending.file,
            response_id=replied.response_id if replied else None,
            right_by_choice=checked.by_choice,
        )


def _choices_by_number(journal: Journal, entries: Sequence[Entry]) -> dict[int, list[RecordedChoice]]:
    """A receipt has an entry for each choice, in order. If the counts differ, only ids tie entries to requests."""
    requests = journal.analyzable()
    if sum(request.choices for request in requests) != len(entries):
        return _choices_by_id(journal.events_of(Replied), entries)
    choices = recorded_choices(entries)
    by_number = {}
    first = 0
    for request in requests:
        by_number[request.number] = choices[first : first + request.choices]
        first += request.choices
    return by_number


def _choices_by_id(replies: list[Replied], entries: Sequence[Entry]) -> dict[int, list[RecordedChoice]]:
    """For the requests whose id is theirs alone, and is on as many entries as they have choices."""
    uses = Counter(replied.response_id for replied in replies)
    by_id = defaultdict(list)
    for entry in entries:
        by_id[entry.id].append(entry)
    return {
        replied.number: recorded_choices(by_id[replied.response_id])
        for replied in replies
        if replied.response_id and uses[replied.response_id] == 1 and len(by_id[replied.response_id]) == replied.choices
    }


def _unreached_cases(plan: Plan, requests: list[RequestOutcome], skipped: list[CaseSkipped]) -> list[CaseSkipped]:
    if plan.sweep:
        return []  # its result counts them
    reached = {request.name for request in requests} | {case.name for case in skipped}
    return [CaseSkipped(case.name, "the run had stopped") for case in plan.cases if case.name not in reached]


def _check_expectations(plan: Plan, requests: list[RequestOutcome]) -> Iterator[Check]:
    first_closes: dict[str, list[str]] = defaultdict(list)
    for request in requests:
        for choice in request.judged:
            first_closes[request.case or request.name].append(choice.closes[0].verdict if choice.closes else "absent")
    for case in plan.cases:
        found = first_closes[case.name]
        if case.expect and found:
            actual = found[0] if len(found) == 1 else _tally(Counter(found))
            detail = f"Its first close was to be {case.expect}, and is {actual}."
            yield Check(f"case {case.name}", "passed" if set(found) == {case.expect} else "failed", detail)


def _tally(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {verdict}" for verdict, count in sorted(counts.items()))


def _answer_from_closes(plan: Plan, requests: list[RequestOutcome], cut_short: bool) -> str:
    """Counts the verdicts of the closes that the plan asks about, as in "1 forced, 1 sampled"."""
    choices = [choice for request in requests for choice in request.judged]
    closes = [close for choice in choices for close in choice.closes]
    counts: Counter[str] = Counter(close.verdict for close in closes if plan.close in (None, close.ordinal))
    tally = _tally(counts)

    # A request that was not judged, or never sent, may have held another such close.
    all_analyzed = all(request.judged for request in requests)
    all_reconciled = all(choice.status == RECONCILED for choice in choices)
    if all_analyzed and all_reconciled and not cut_short:
        return tally or NOT_EXERCISED
    if counts.keys() - {UNKNOWN}:
        return f"{UNKNOWN} (so far: {tally})"
    return UNKNOWN


def _answer_from_gates(passed: bool, qualification: Qualification | None, journal: Journal) -> str:
    """Yes or no. A rehearsal, and a run that was cut short before any fault, say nothing either way."""
    if qualification is None or journal.mode == "cpu":
        return UNKNOWN
    if passed:
        return "yes"
    any_fault = any(check.has_fault for gate in qualification.gates for check in gate.checks)
    return "no" if any_fault else UNKNOWN


def _summarize_receipt(name: str, verdicts: Verdicts) -> ReceiptSummary:
    reasons = [*verdicts.reasons, *(reason for request in verdicts.requests for reason in request.reasons)]
    codes = list(dict.fromkeys(reason.code for reason in reasons))
    return ReceiptSummary(name, verdicts.rules, verdicts.status, codes)
