"""The answer in words: the first thing on the page, and so the part that must never say too much."""

from __future__ import annotations

from typing import NamedTuple

from markertrace.analyzers.receipts.entry import Entry
from markertrace.analyzers.verdicts.codes import FORCED, NOT_RECONCILED, SAMPLED, UNKNOWN, Code
from markertrace.report.outcomes import RequestOutcome, is_unfinished, outcome_of
from markertrace.report.schema import ReceiptDocument
from markertrace.report.summary import Summary


class Answer(NamedTuple):
    tone: RequestOutcome  # which gives it its colour
    headline: str
    detail: str


def count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def share(part: int, whole: int) -> str:
    """A percentage. It is never 0% for some, nor 100% for not all."""
    percent = 100 * part / whole
    if 0 < percent < 1:
        return "<1%"
    if 99 < percent < 100:
        return ">99%"
    return f"{percent:.0f}%"


def probability(value: float) -> str:
    return ">0.99" if 0.99 < value < 1 else f"{value:.2g}"


def answer(document: ReceiptDocument, summary: Summary, only: Entry | None) -> Answer:
    """`only` is the receipt's request, where it has just one."""
    if any(reason.code == Code.NO_TRACE for reason in document.reasons):
        detail = measures(only) if only else f"{count(summary.requests, 'response')}."
        return Answer("unknown", "Unknown: there is no trace", detail if summary.requests else "")
    found = _for_one(only) if only else _for_many(summary)
    if document.status == NOT_RECONCILED and (reconciled := summary.reconciled_with.total()):
        detail = f"{found.detail} {reconciled:,} of {summary.requests:,} requests are reconciled."
        return Answer("unknown", f"Not all reconciled: {_lower(found.headline)}", detail.lstrip())
    if document.status == NOT_RECONCILED:
        return Answer("unknown", f"Not reconciled. By the trace alone: {_lower(found.headline)}", found.detail)
    if document.status == UNKNOWN and found.tone != "unknown":
        return Answer("unknown", "Unknown: the evidence gives no verdict on the whole", found.headline + ".")
    return found


def _lower(text: str) -> str:
    return text[0].lower() + text[1:]


def _for_one(request: Entry) -> Answer:
    outcome = outcome_of(request)
    if is_unfinished(request) and not request.closes:
        return Answer(outcome, "No close came before the records stop", measures(request))
    if outcome == "unknown":
        return Answer(outcome, "Unknown: the evidence gives no verdict", "")
    if outcome == "unclosed":
        return Answer(outcome, "The output has no close", measures(request))
    if len(request.closes) > 1:
        forced = sum(close.verdict == FORCED for close in request.closes)
        return Answer(outcome, _forced_of(forced, len(request.closes)), measures(request))
    who = "The budget forced" if outcome == "forced" else "The model sampled"
    return Answer(outcome, f"{who} the close", f"Index {request.closes[0].index} \u00b7 {measures(request)}")


def _for_many(summary: Summary) -> Answer:
    if not summary.requests:
        return Answer("unknown", "Unknown: no request could be judged", "")
    forced, sampled, unjudged = summary.closes[FORCED], summary.closes[SAMPLED], summary.closes[UNKNOWN]
    closes = summary.closes.total()
    verdicts = f"{forced:,} forced, {sampled:,} sampled, {unjudged:,} unknown"
    detail = f"Closes in {count(summary.requests, 'request')}: {verdicts}." if closes else ""
    if unknown := summary.outcomes["unknown"]:
        return Answer("unknown", f"Unknown for {unknown:,} of {summary.requests:,} requests", detail)
    if not closes:
        return Answer("unclosed", "No output has a close", f"{count(summary.requests, 'request')}.")
    return Answer("forced" if forced else "sampled", _forced_of(forced, closes), detail)


def _forced_of(forced: int, closes: int) -> str:
    if 0 < forced < closes:
        return f"The budget forced {forced:,} of {closes:,} closes"
    every = {1: "the only close", 2: "both closes"}.get(closes, f"all {closes:,} closes")
    return f"The budget forced {every}" if forced else f"The model sampled {every}"


def measures(request: Entry) -> str:
    so_far = " so far" if is_unfinished(request) else ""
    if request.reasoning_tokens is None:
        return count(request.tokens, "token") + so_far if request.tokens or not request.has_no_trace else ""
    reasoning = count(request.reasoning_tokens, "reasoning token") + so_far
    if request.budget is not None:
        return f"{reasoning}, budget {request.budget:,}"
    return reasoning if request.has_no_trace else f"{reasoning}, no budget"  # only a trace shows that there was none
