"""Finds what must count only once, as each repeat would narrow the intervals for nothing."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from markertrace.analyzers.verdicts.codes import NOT_RECONCILED, RECONCILED, UNKNOWN
from markertrace.studies.budget.inputs import Record
from markertrace.studies.budget.rows import Row

#: A name in the log: a response's id, with the numbers that vLLM adds for a sample, a prompt or a first turn.
_LOGGED_NAME = re.compile(
    r"(?:(?P<sample>[0-9]{1,9})_)?"
    r"(?:(?P<completion>cmpl-.+)-(?P<prompt>[0-9]{1,9})|(?P<response>resp_.+)_0|(?P<other>.+))"
)
_STRENGTH = {RECONCILED: 0, NOT_RECONCILED: 1, UNKNOWN: 2}


def distinct_requests(records: Iterable[Record]) -> list[Record]:
    """Each request once, from the input that knows most about it.

    Clients may reuse an id, so two records must also share their engine and time. Where one of them lacks those, as
    the first release's rows do, they must share their number of tokens.
    """
    arrivals: set[object] = set()
    shapes: set[object] = set()
    shapes_with_no_arrival: set[object] = set()
    kept = []
    for record in sorted(records, key=_best_first):
        row = record.row
        name = _name_of(row)
        shape = name, row.tokens
        if row.engine and row.time:
            arrival = name, row.engine, re.sub("[^0-9]", "", row.time)[:14]  # DuckDB respells a time
            is_repeat = arrival in arrivals or shape in shapes_with_no_arrival
            arrivals.add(arrival)
        else:
            is_repeat = shape in shapes
            if not is_repeat:
                shapes_with_no_arrival.add(shape)
        shapes.add(shape)
        if row.id is None or not is_repeat:
            kept.append(record)
    return kept


def distinct_draws(records: Sequence[Record]) -> list[Record]:
    """One prompt and seed gives the same reasoning under every budget and cap, so only the roomiest request is kept."""
    free: list[Record] = []
    repeatable: dict[bytes, Record] = {}
    for record in sorted(records, key=lambda record: record.room, reverse=True):
        if record.asked and record.asked.draw:
            repeatable.setdefault(record.asked.draw, record)
        else:
            free.append(record)
    return [*free, *repeatable.values()]


def _best_first(record: Record) -> tuple[int, bool, bool, bool, bool]:
    row = record.row
    return _STRENGTH[row.status], record.asked is None, row.ended_by is None, row.spans is None, not record.build.vllm


def _name_of(row: Row) -> tuple[str, int]:
    """The response's id and the choice, whether the row was made from that response or from the log alone."""
    name = row.id or ""
    is_from_the_log = row.status != RECONCILED or row.response_from == "server"
    if not is_from_the_log or row.choice or not (match := _LOGGED_NAME.fullmatch(name)):
        return name, row.choice
    if match["sample"] and int(match["prompt"] or 0):
        return name, 0  # its choice's number depends on the request's n
    return match["completion"] or match["response"] or match["other"], int(match["sample"] or match["prompt"] or 0)
