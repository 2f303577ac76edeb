"""One word for a whole request, by which the page counts it and colours it."""

from __future__ import annotations

from typing import Literal

from markertrace.analyzers.receipts.entry import Entry
from markertrace.analyzers.verdicts.codes import FORCED, NOT_RECONCILED, UNKNOWN, Code

RequestOutcome = Literal["forced", "sampled", "unknown", "unclosed"]


def outcome_of(request: Entry) -> RequestOutcome:
    if request.status == UNKNOWN:
        return "unknown"
    if not request.closes:
        return "unknown" if is_unfinished(request) else "unclosed"  # a close may have come after the last record
    return "forced" if any(close.verdict == FORCED for close in request.closes) else "sampled"


def is_unfinished(request: Entry) -> bool:
    """Its records stop before it ends. The closes that they do hold have verdicts."""
    return request.status == NOT_RECONCILED and any(each.code == Code.INCOMPLETE_TRACE for each in request.reasons)
