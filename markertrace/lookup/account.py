"""One entry of a receipt in plain words, for someone on call who has never read the rules."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from markertrace.analyzers.findings.finding import in_tokens
from markertrace.analyzers.findings.vocabulary import Vocabulary
from markertrace.analyzers.receipts.entry import Close, Entry
from markertrace.analyzers.receipts.plain_words import shaping, why_forced
from markertrace.analyzers.verdicts.codes import FORCED, RECONCILED, SAMPLED, UNKNOWN
from markertrace.lookup import passages

_ENDINGS = {
    "stop_token": "with a stop token",
    "stop_string": "at one of the request's stop strings",
    "max_tokens": "cut off by the request's max_tokens",
    "max_model_len": "cut off by the server's --max-model-len",
    "repetition": "stopped by vLLM for repeating itself",
    "abort": "aborted, as when the client disconnects",
}
_UNITS = (("day", 86400), ("hour", 3600), ("minute", 60), ("second", 1))


class Row(NamedTuple):
    label: str
    words: str
    #: Lines of the model's text, which are never wrapped.
    quotes: Sequence[str] = ()


def account(entry: Entry, server: Mapping[str, Any] | None, vocabulary: Vocabulary, now: datetime) -> Iterator[Row]:
    """`server` is the receipt's description of the entry's engine."""
    is_described = entry.reasoning_tokens is not None
    for close in entry.closes:
        yield Row(f"Close {close.ordinal}", _close(close, entry), passages.around(close, entry, vocabulary))
    if is_described and not entry.closes:
        yield Row("Close", "none" if entry.tail is not None else "none so far", passages.at_the_end(entry, vocabulary))
    for finding in entry.faults:
        yield Row("Finding", f"{finding.code}: {finding.message} {finding.next_step}")
    if entry.status == RECONCILED and not entry.faults:
        yield Row("Findings", "none")
    yield Row("Rests on", _basis(entry))
    for reason in entry.reasons:
        yield Row("Why", f"{reason.code}: {reason.message}")
    if is_described:
        yield Row("Output", _output(entry))
        yield Row("Ended", _ending(entry))
    yield Row("When", when(entry.time, now) if entry.time else "not in the log")
    if server and server["vllm"]:
        yield Row("Model", f"{server['model'] or 'not named'}, on vLLM {server['vllm']} (engine {server['engine']})")


def when(iso_time: str, now: datetime) -> str:
    """Such as `2026-03-01T14:00:05Z, 62 minutes ago`."""
    age = int((now - datetime.fromisoformat(iso_time)).total_seconds())
    for unit, seconds in _UNITS:
        if age >= 2 * seconds:
            return f"{iso_time}, {age // seconds} {unit}s ago"
    return iso_time


def _output(entry: Entry) -> str:
    budget = "there was no thinking budget" if entry.budget is None else f"the thinking budget was {entry.budget}"
    return f"{in_tokens(entry.tokens)}, {entry.reasoning_tokens} of them reasoning; {budget}"


def _close(close: Close, entry: Entry) -> str:
    verdict = f"{close.verdict.upper()} at token {close.index}"
    if close.verdict == FORCED:
        return f"{verdict}: {why_forced(close, entry)}."
    if close.verdict == SAMPLED:
        return f"{verdict}: the model chose it{shaping(close)}, and no budget acted on that token."
    return f"{verdict}: the log cannot show whether the budget or the model chose it."


def _ending(entry: Entry) -> str:
    if entry.ended:
        words = _ENDINGS.get(entry.ended.by, entry.ended.by)
        return words if entry.status == RECONCILED else f"{words}, unless a stop string or a disconnect came sooner"
    return "not yet, as far as the log goes" if entry.tail is None else "the log does not show how"


def _basis(entry: Entry) -> str:
    if entry.status == RECONCILED:
        return "every rank's trace and the server's own record of what it returned, which agree (reconciled)"
    if entry.status == UNKNOWN:
        return "nothing that can be trusted in full (unknown)"
    return "the workers' trace alone, not checked against what was returned (not reconciled)"
