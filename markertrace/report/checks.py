"""What must hold of an entry before it is drawn. A receipt may come from a stranger, and decoding checks only types.

Each check raises ValueError, as decoding does.
"""

from __future__ import annotations

import sys

from markertrace.analyzers.receipts.entry import Entry, Output, OutputRank
from markertrace.analyzers.verdicts.codes import NOT_RECONCILED, UNKNOWN, Code
from markertrace.format.records import OBSERVATIONS

MAX_NUMBER = sys.maxsize
_WHAT_CAN_BE_LACKING = (Code.INCOMPLETE_TRACE, Code.NO_SERVER_RECORD, Code.REQUEST_FAILED)
#: The analyzer always writes these, but their fields have defaults, so a lost key would read as "no budget".
_REQUIRED_KEYS = frozenset({"budget", "reasoning_tokens", "forced_indices", "ended", "tail"})


def check_keys(request: Entry) -> None:
    decoded = vars(request).keys()  # a default stays an attribute of the class
    if not decoded >= _REQUIRED_KEYS:
        raise ValueError(f"the key `{min(_REQUIRED_KEYS - decoded)}` is missing")


def check_ranges(request: Entry) -> None:
    counts = [request.tokens, request.reasoning_tokens, request.tail, *(request.forced_indices or ())]
    signed = [request.choice, request.budget]
    for close in request.closes:
        counts += [close.index, close.first_forced_index]
        counts += [evidence.rank for evidence in close.ranks]
        signed.append(close.top_token)
    for finding in request.findings:
        signed.append(finding.index)
    _require_range(counts, 0)
    _require_range(signed, -MAX_NUMBER)


def check_output_ranges(output: Output) -> None:
    _require_range([*output.budget_lines, *(rank.rank for rank in output.ranks)], 0)
    _require_range([*output.token_ids, *(end for span in output.spans for end in span)], -MAX_NUMBER)
    for rank in output.ranks:
        _check_rank(rank)


def status_fits(request: Entry) -> bool:
    """Whether the status is the one that its reasons and closes allow."""
    if request.status == UNKNOWN:
        return bool(request.reasons)
    allowed_codes = _WHAT_CAN_BE_LACKING if request.status == NOT_RECONCILED else ()
    for reason in request.reasons:
        if reason.code not in allowed_codes:
            return False
    return all(close.verdict != UNKNOWN for close in request.closes)


def has_its_tokens(request: Entry, output: Output) -> bool:
    last_close_end = max((close.index + len(close.origins) for close in request.closes), default=0)
    return last_close_end <= request.tokens <= len(output.token_ids)


def _check_rank(rank: OutputRank) -> None:
    for store in rank.stores:
        _require_range([store.index, store.step, store.row, store.token, store.top_token], -MAX_NUMBER)
    for step in rank.steps:
        _require_range([step.step, step.index, step.kept], -MAX_NUMBER)
        if not set(step.rows) <= set(OBSERVATIONS):
            raise ValueError(f"the rows of step {step.step} have a letter that is none of {OBSERVATIONS}")


def _require_range(numbers: list[int | None], least: int) -> None:
    for number in numbers:
        if number is not None and not least <= number <= MAX_NUMBER:
            raise ValueError(f"a count or an index is out of range: {number}")
