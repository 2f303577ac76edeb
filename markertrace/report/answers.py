"""The answer in words: the first thing on the page, and so the part that must never say too much."""

from __future__ import annotations

from typing import NamedTuple

from markertrace.report.schema import Document, Request
from markertrace.report.summary import Summary


class Answer(NamedTuple):
    tone: str
    headline: str
    detail: str


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def share(part: int, whole: int) -> str:
    """Never 0% for some, nor 100% for not all."""
    percent = 100 * part / whole
    return "<1%" if 0 < percent < 1 else ">99%" if 99 < percent < 100 else f"{percent:.0f}%"


def probability(value: float) -> str:
    return ">0.99" if 0.99 < value < 1 else f"{value:.2g}"


def answer(document: Document, summary: Summary, only: Request | None) -> Answer:
    found = _for_one(only) if only else _for_many(summary)
    if document.status == "not_reconciled":
        return Answer("unknown", f"Not reconciled. By the trace alone: {_lower(found.headline)}", found.detail)
    if document.status == "unknown" and found.tone != "unknown":
        return Answer("unknown", "Unknown: the evidence gives no verdict on the whole", found.headline + ".")
    return found


def _lower(text: str) -> str:
    return text[0].lower() + text[1:]


def _for_one(request: Request) -> Answer:
    outcome = request.outcome
    if outcome == "unknown":
        return Answer(outcome, "Unknown: the evidence gives no verdict", "")
    if outcome == "unclosed":
        return Answer(outcome, "The output has no close", measures(request))
    if len(request.closes) > 1:
        forced = sum(close.verdict == "forced" for close in request.closes)
        return Answer(outcome, _forced_of(forced, len(request.closes)), measures(request))
    who = "The budget forced" if outcome == "forced" else "The model sampled"
    return Answer(outcome, f"{who} the close", f"Index {request.closes[0].index} \u00b7 {measures(request)}")


def _for_many(summary: Summary) -> Answer:
    forced, closes, unknown = summary.closes["forced"], summary.closes.total(), summary.outcomes["unknown"]
    verdicts = f"{forced:,} forced, {summary.closes['sampled']:,} sampled, {summary.closes['unknown']:,} unknown"
    detail = f"Closes in {count(summary.requests, 'request')}: {verdicts}." if closes else ""
    if not summary.requests:
        return Answer("unknown", "Unknown: no request could be judged", "")
    if unknown:
        return Answer("unknown", f"Unknown for {unknown:,} of {summary.requests:,} requests", detail)
    if not closes:
        return Answer("unclosed", "No output has a close", f"{count(summary.requests, 'request')}.")
    return Answer("forced" if forced else "sampled", _forced_of(forced, closes), detail)


def _forced_of(forced: int, closes: int) -> str:
    if 0 < forced < closes:
        return f"The budget forced {forced:,} of {closes:,} closes"
    every = {1: "the only close", 2: "both closes"}.get(closes, f"all {closes:,} closes")
    return f"The budget forced {every}" if forced else f"The model sampled {every}"


def measures(request: Request) -> str:
    if request.reasoning_tokens is None:
        return count(request.tokens, "token")
    budget = "no budget" if request.budget is None else f"budget {request.budget:,}"
    return f"{count(request.reasoning_tokens, 'reasoning token')}, {budget}"
