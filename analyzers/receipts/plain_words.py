"""Verdicts in plain words, for every command that prints one."""

from __future__ import annotations

from collections.abc import Mapping

from markertrace.analyzers.receipts.entry import Close, Entry
from markertrace.analyzers.verdicts.codes import FORCED, NOT_RECONCILED, SAMPLED, UNKNOWN


def answer(closes: Mapping[str, int], requests: Mapping[str, int]) -> str:
    """What happened, from a receipt's counts of verdicts and of statuses."""
    forced, sampled, unknown = closes[FORCED], closes[SAMPLED], requests[UNKNOWN]
    total = sum(requests.values())
    of_the_unknown = f" {unknown:,} of {total:,} requests {'is' if unknown == 1 else 'are'} unknown." if unknown else ""
    if unknown == total and not (forced or sampled):
        return "It is unknown whether the budget or the model ended the reasoning."
    if not (forced or sampled) and requests.get(NOT_RECONCILED):  # its records may stop before its close
        return f"The trace shows no close, as far as it goes.{of_the_unknown}"
    if not (forced or sampled):
        return f"No reasoning was closed, by the budget or by the model.{of_the_unknown}"
    if forced + sampled == 1 and total == 1 and not unknown:
        return (
            "The budget ended the reasoning: it forced the close."
            if forced
            else "The model ended its reasoning by itself."
        )
    return f"The budget forced {_closes(forced)}, and the model wrote {_closes(sampled)} by itself.{of_the_unknown}"


def _closes(count: int) -> str:
    return f"{count:,} close{'s' if count > 1 else ''}" if count else "no close"


def why_forced(close: Close, entry: Entry) -> str:
    was_not_due = any(finding.code == "force_not_due" for finding in entry.findings)
    if entry.budget is None or was_not_due:
        cause = "vLLM's budget put it there"
    else:
        cause = f"the budget of {entry.budget} ran out"
    if close.probability is None or isinstance(close.probability, str):
        return cause
    return f"{cause}; {own_chance(close.probability, close.was_argmax)}{shaping(close)}"


def own_chance(probability: float, was_argmax: bool | None) -> str:
    """How likely the model was to write the first forced token. It is no finer than a log of markers only has it."""
    percent = "less than 1%" if probability < 0.01 else f"{probability:.0%}"
    return f"the model gave that token {percent}" + (", its top choice anyway" if was_argmax else "")


def shaping(close: Close) -> str:
    return f" (under {', '.join(close.shaping)})" if close.shaping else ""
