"""A run's outcome in words, for the terminal and for the bundle's README."""

from __future__ import annotations

from collections.abc import Iterator

from markertrace.analyzers.findings.finding import POST_STOP_TAIL
from markertrace.analyzers.receipts.plain_words import own_chance
from markertrace.analyzers.verdicts.codes import UNKNOWN, Code
from markertrace.bundles.layout import Label
from markertrace.plans.run.judged import RecordedClose, RequestOutcome
from markertrace.plans.run.outcome import NOT_EXERCISED, RunOutcome
from markertrace.plans.run.sweep_result import SweepResult, is_known
from markertrace.plans.run.sweep_summary import hunt_lines, table_lines
from markertrace.plans.servers.restoration import Restoration
from markertrace.plans.spec.trials import REPLACED_MEMBERS
from markertrace.text import printable

#: Of more requests than this, only those that failed are listed.
MAX_LISTED_REQUESTS = 20
MAX_LISTED_UNKNOWN = 5
_ANSWER_TEXT = {True: "; right answer", False: "; wrong answer", None: ""}
_FUNCTIONAL_TEXT = {
    "passed": "passed the strict-JSON smoke",
    "regressed": "REGRESSED: the strict-JSON smoke passed before the swap, and fails now",
    "failed_before_and_after": "not shown: the strict-JSON smoke failed both before and after, which is no regression",
    "failed": "failed the strict-JSON smoke",
    "not_run": "not tried",
}


def summary(outcome: RunOutcome) -> str:
    lines = [*_heading_lines(outcome), "", *_work_lines(outcome), *_receipt_lines(outcome), *_check_lines(outcome)]
    lines += [note for note in outcome.notes if note.startswith(REPLACED_MEMBERS)]
    if outcome.restoration:
        lines += restoration_lines(outcome.restoration)
    lines.append(f"The run of {outcome.plan}: {outcome.status} ({', '.join(outcome.labels) or 'no labels'})")
    return "\n".join(map(printable, lines))


def restoration_lines(restoration: Restoration) -> Iterator[str]:
    if restoration.operational == "not_needed":
        yield "Restoration: not needed; the incumbent was never stopped"
        return
    result = "restored" if restoration.operational == "restored" else "FAILED"
    if unverified := [check.name for check in restoration.checks if check.status == "unverified"]:
        result += f" (not verified: {', '.join(unverified)})"
    yield f"Operational restoration: {result}"
    for check in restoration.checks:
        if check.failed:
            yield f"  {check.name}: {check.detail}"
    for failure in dict.fromkeys(f"{each.what} {each.problem}" for each in restoration.failed_commands):
        yield f"  {failure}; its output is in restoration.json"
    yield f"Functional acceptance: {_FUNCTIONAL_TEXT[restoration.functional]}"


def _heading_lines(outcome: RunOutcome) -> Iterator[str]:
    of_a_hunt = list(hunt_lines(outcome.sweep, outcome.requests)) if outcome.sweep else []
    answer, *details = of_a_hunt or [_answer(outcome)]
    yield f"Question: {outcome.question}"
    yield f"Answer:   {answer}"
    yield from details
    for stop in outcome.stopped:
        yield f"Stopped:  {stop.code}: {stop.message}"


def _answer(outcome: RunOutcome) -> str:
    if outcome.qualification and Label.REHEARSAL in outcome.labels:
        return f"The rehearsal {outcome.status}. It grades no answers, so it says nothing of a real server."
    if outcome.qualification or outcome.answer.startswith(UNKNOWN):
        return outcome.answer
    choices = [choice for request in outcome.requests for choice in request.judged]
    which = "a close" if outcome.close is None else f"close number {outcome.close}"
    if outcome.answer == NOT_EXERCISED:
        return f"Not reproduced: 0 of {len(choices):,} responses had {which}."
    having = sum(len(choice.closes) >= (outcome.close or 1) for choice in choices)
    return f"{having:,} of {len(choices):,} responses had {which}: {outcome.answer}."


def _work_lines(outcome: RunOutcome) -> Iterator[str]:
    yield f"Requests: {len(outcome.requests)} of at most {outcome.request_limit}"
    if outcome.qualification:
        yield from outcome.qualification.lines()
    elif outcome.sweep:
        yield from _sweep_lines(outcome.sweep, outcome.requests)
    else:
        listed = outcome.requests
        if len(listed) > MAX_LISTED_REQUESTS:
            listed = [request for request in listed if request.problem][:MAX_LISTED_REQUESTS]
        for request in listed:
            yield from _request_lines(request)
    for case in outcome.skipped:
        yield f"  {case.name}: not sent, because {case.why}"


def _sweep_lines(sweep: SweepResult, requests: list[RequestOutcome]) -> Iterator[str]:
    """The table, and why the first few unknown requests are unknown."""
    if sweep.was_cut_short:
        yield f"  The run stopped before {sweep.planned - sweep.sent} of the sweep's {sweep.planned} were sent."
    unknown = [request for request in requests if not is_known(request)]
    for request in unknown[:MAX_LISTED_UNKNOWN]:
        yield from _request_lines(request)
    if len(unknown) > MAX_LISTED_UNKNOWN:
        yield f"  run.json has the reasons of {len(unknown) - MAX_LISTED_UNKNOWN} more that are unknown."
    yield from table_lines(sweep, requests)


def _receipt_lines(outcome: RunOutcome) -> Iterator[str]:
    for number, receipt in enumerate(outcome.receipts):
        heading = "Analysis:" if number == 0 else "Beside it:"
        reasons = f" ({', '.join(receipt.reasons)})" if receipt.reasons else ""
        yield f"{heading} {receipt.status} under {receipt.rules}{reasons}"


def _check_lines(outcome: RunOutcome) -> Iterator[str]:
    failures_are_in_heading = any(stop.code == "gate_failed" for stop in outcome.stopped)
    if not failures_are_in_heading:
        yield from (f"Failed: {check.name}: {check.detail}" for check in outcome.checks if check.failed)
    for status, heading in (("unverified", "Not verified"), ("waived", "Waived")):
        if names := [check.name for check in outcome.checks if check.status == status]:
            yield f"{heading}: {', '.join(names)}"


def _request_lines(request: RequestOutcome) -> Iterator[str]:
    yield f"  {request.name}: {_request_result(request)}{_ANSWER_TEXT[request.right_answer]}"
    reasons = [reason for choice in request.judged for reason in choice.reasons]
    if request.trace_problem:
        yield f"    trace: {request.trace_problem}"
        # The analyzer sees only the excerpt, so its guess at why that is empty would mislead.
        reasons = [reason for reason in reasons if reason.code not in (Code.NO_TRACE, Code.NO_MATCHING_TRACE)]
    for reason in reasons:
        yield f"    {reason.code}: {reason.message}"
    faults = {finding.code: finding.message for choice in request.judged for finding in choice.findings}
    yield from (f"    {code}: {message}" for code, message in faults.items() if code != POST_STOP_TAIL)


def _request_result(request: RequestOutcome) -> str:
    if request.problem:
        return request.problem
    if not request.judged:
        return "answered, not analyzed"
    if closes := [_describe_close(close) for choice in request.judged for close in choice.closes]:
        return ", ".join(closes)
    return UNKNOWN if any(choice.reasons for choice in request.judged) else "no close"


def _describe_close(close: RecordedClose) -> str:
    text = f"{close.verdict} at token {close.index}"
    if isinstance(close.probability, float):
        text += f" ({own_chance(close.probability, close.was_argmax)})"
    return text
