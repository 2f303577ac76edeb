"""A sweep's result in words, for the terminal and for the bundle's README."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import Any

from markertrace.analyzers.verdicts.codes import FORCED, SAMPLED
from markertrace.chance import CONFIDENCE, percent
from markertrace.plans.run.judged import RecordedClose, RequestOutcome
from markertrace.plans.run.sweep_result import Hunt, SettingRow, SweepResult
from markertrace.text import aligned, shorten

_WRITERS: dict[str, str] = {FORCED: "forced: the budget wrote it", SAMPLED: "sampled: the model wrote it"}
_ONE_TRY = "Requests with one prompt count once if they share a seed, or are at temperature 0."
_HEADINGS = ("case", "setting", "requests", "unknown", "forced", "findings", "right answers")


def hunt_lines(sweep: SweepResult, requests: Sequence[RequestOutcome]) -> Iterator[str]:
    hunt = sweep.hunt
    if hunt is None:
        return
    if hunt.hit:
        yield from _hit_lines(hunt, next(request for request in requests if request.name == hunt.hit))
    elif hunt.rate_ruled_out is None:
        yield f"Unknown whether it reproduces: no request could be judged for {hunt.finding}."
    else:
        yield f"Not reproduced: 0 of {sweep.known:,} requests had {hunt.finding}."
        yield f"  With {CONFIDENCE:.0%} confidence that rules out a rate above {percent(hunt.rate_ruled_out)}."
        if hunt.independent_tries != sweep.known:
            yield f"  Independent tries among them: {hunt.independent_tries:,}. {_ONE_TRY}"
        if sweep.unknown:
            yield f"  Not counted, as they are unknown and may have had it: {sweep.unknown:,}."


def _hit_lines(hunt: Hunt, hit: RequestOutcome) -> Iterator[str]:
    settings = f" ({_describe_settings(hit.settings)})" if hit.settings else ""
    yield f"Reproduced: {hit.name}{settings} has {hunt.finding}."
    for number, choice in enumerate(hit.judged):
        findings = [finding for finding in choice.findings if finding.code == hunt.finding]
        if not findings:
            continue
        prefix = f"  choice {number}, " if len(hit.judged) > 1 else "  "
        yield from (prefix + _who_wrote(close) for close in choice.closes)
        yield from (f"  {reason.code}: {reason.message}" for reason in choice.reasons)
        yield f"  {findings[0].message}"
    if hunt.sent_after_hit:
        yield f"  Requests sent after it, before it was judged: {hunt.sent_after_hit}. The table counts them."


def _who_wrote(close: RecordedClose) -> str:
    return f"close {close.ordinal}, at index {close.index}, is {_WRITERS.get(close.verdict, close.verdict)}"


def _describe_settings(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{key} = {shorten(json.dumps(value), 60)}" for key, value in settings.items())


def table_lines(sweep: SweepResult, requests: Sequence[RequestOutcome]) -> Iterator[str]:
    if not sweep.rows:
        return
    yield ""
    rows = [_HEADINGS, *(line for row in sweep.rows for line in _row_lines(row))]
    yield from (f"  {line}" for line in aligned(_without_empty_columns(rows)))
    yield ""
    yield from _caveats(sweep, requests)
    yield ""


def _row_lines(row: SettingRow) -> Iterator[tuple[str, ...]]:
    """Each swept key and each finding has a line of its own."""
    none_found = "none" if row.requests > row.unknown else "-"
    return zip_longest(
        [row.case],
        [_describe_settings({key: value}) for key, value in row.settings.items()],
        [str(row.requests)],
        [str(row.unknown)],
        [str(row.forced)],
        [f"{code} {share}" for code, share in row.findings.items() if share.total] or [none_found],
        [str(row.right_answers)],
        fillvalue="",
    )


def _without_empty_columns(rows: list[tuple[str, ...]]) -> Iterator[tuple[str, ...]]:
    """The first row has the headings."""
    columns = [column for column in zip(*rows, strict=True) if set(column[1:]) - {"", "-"}]
    return zip(*columns, strict=True)


def _caveats(sweep: SweepResult, requests: Sequence[RequestOutcome]) -> Iterator[str]:
    yield f"Brackets hold {CONFIDENCE:.0%} intervals. {_ONE_TRY}"
    if sweep.unknown:
        yield "An unknown request is left out of the forced share, and out of the share of any finding that it lacks."
    if sweep.hit and sweep.sent < sweep.planned:
        yield "The sweep stopped at its first hit, which overstates that finding's rate. Remove `until` to measure it."
    if sweep.hunt and not sweep.hit and len(sweep.rows) > 1:
        yield "The rate ruled out is over all rows. One row alone may rule out less."
    if any(len(request.judged) > 1 for request in requests):
        yield "A request counts once, whatever its `n`. Choice i has the seed plus i, so near seeds share choices."
