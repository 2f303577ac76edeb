"""What each request shows of the budget that it needed.

vLLM forces a row once as many tokens follow the open marker as the budget allows, in prompt and output together.
So a request is left alone only if its budget is at least its span's length, the close included: 26 tokens of reasoning
are forced by a budget of 26, and need 27.
"""

from __future__ import annotations

import statistics
from collections.abc import Iterable
from enum import Enum

from markertrace.analyzers.verdicts.codes import FORCED, UNKNOWN
from markertrace.studies.budget.curve import Need
from markertrace.studies.budget.rows import Row


class LeftOut(Enum):
    """Each value follows a count of requests."""

    UNKNOWN = "unknown, for the reasons in their rows or receipt"
    NOT_JUDGED = "sent by a run, and failed or never judged"
    REOPENED = "opened a second span, where the budget starts again"
    SPENT_BY_PROMPT = "had the budget spent by the prompt"
    FORCED_UNDUE = "forced where no budget was due"
    NO_TOKENS = "ended before the first token"


def is_unknown(row: Row) -> bool:
    return row.status == UNKNOWN or row.reasoning_tokens is None


def need_of(row: Row, held_by_prompt: int = 0) -> Need | LeftOut:
    """For a row that is not unknown. `held_by_prompt` is used only where `rests_on_a_guess`."""
    if "budget_spent_by_prompt" in row.findings:
        return LeftOut.SPENT_BY_PROMPT
    if "force_not_due" in row.findings:
        return LeftOut.FORCED_UNDUE
    if not row.tokens:
        return LeftOut.NO_TOKENS
    spans = _spans_of_old_row(row, held_by_prompt) if row.spans is None else row.spans
    if not spans:
        return Need(0, False, row.budget)
    if len(spans) > 1:
        return LeftOut.REOPENED

    ((first, until),) = spans
    length = until - first
    is_closed = until < row.tokens or any(index >= first for index in row.close_indices)
    if row.budget is not None and (length > row.budget or FORCED in row.verdicts):
        return Need(row.budget, True, row.budget)
    # A stop token is the model's own end. A cap, a stop string, an abort or the end of the log is not.
    has_ended = is_closed or row.ended_by == "stop_token"
    return Need(length, not has_ended, row.budget)


def rests_on_a_guess(row: Row) -> bool:
    """Whether the prompt seems to have opened its span, and the row is too old to say how much of it lay there."""
    if row.spans is not None or not row.reasoning_tokens or "span_never_opened" in row.findings:
        return False
    return _text_end(row) <= row.reasoning_tokens


def usually_held_by_prompt(rows: Iterable[Row]) -> int:
    """Old rows show it only where they were forced: the force came that many tokens before the budget."""
    shown = [
        row.budget - (row.forced_indices or row.close_indices)[0]
        for row in rows
        if row.budget and row.verdicts[:1] == (FORCED,) and rests_on_a_guess(row)
        if "budget_spent_by_prompt" not in row.findings
    ]
    return max(statistics.mode(shown), 0) if shown else 0


def _text_end(row: Row) -> int:
    """The index after the first span's reasoning."""
    return row.close_indices[0] if row.close_indices else row.tokens - (row.ended_by == "stop_token")


def _spans_of_old_row(row: Row, held_by_prompt: int) -> tuple[tuple[int, int], ...]:
    """The first release wrote no spans. They are rebuilt for a close of one token, and a second has no true bounds."""
    reasoning, text_end = row.reasoning_tokens or 0, _text_end(row)
    if "span_never_opened" in row.findings or not (reasoning or row.close_indices):
        return ()
    first = -held_by_prompt if rests_on_a_guess(row) else max(text_end - reasoning, 0)
    span = first, text_end + 1 if row.close_indices else row.tokens
    has_closed_another = len(row.close_indices) > 1 and "repeated_close" not in row.findings
    return (span, span) if has_closed_another or reasoning > text_end else (span,)
