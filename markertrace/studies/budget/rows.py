"""Reads the rows that `markertrace analyze --format jsonl` writes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Annotated

import msgspec

from markertrace.analyzers.inputs.bodies import Body, read_bodies
from markertrace.analyzers.inputs.sources import PastLimit, Source, blocks, ignore
from markertrace.analyzers.verdicts.codes import Status, Verdict
from markertrace.errors import MarkertraceError
from markertrace.strict_json import Malformed

MAX_TOKENS = 2**31 - 1
#: Every row has this key, and no receipt does.
_SIGN_OF_ROWS = b'"close_indices"'
#: The second comes first where a receipt's keys were sorted.
_SIGNS_OF_A_RECEIPT = b"markertrace-receipt", b'"analyzer_sha256"'
_WAY_OUT = "Write the rows again with `markertrace analyze --format jsonl`, and keep all their columns."

Count = Annotated[int, msgspec.Meta(ge=0, le=MAX_TOKENS)]
Index = Annotated[int, msgspec.Meta(ge=-MAX_TOKENS, le=MAX_TOKENS)]


class Row(msgspec.Struct, gc=False):
    """The columns that an estimate reads. The first release wrote none of those that have a default."""

    id: str | None
    choice: Index
    status: Status
    tokens: Count
    budget: int | None
    reasoning_tokens: Count | None
    ended_by: str | None
    close_indices: tuple[Count, ...]
    verdicts: tuple[Verdict, ...]
    forced_indices: tuple[Count, ...] | None
    findings: tuple[str, ...]
    response_from: str | None = None
    time: str | None = None
    engine: str | None = None
    model: object = None
    spans: tuple[tuple[Index, Count], ...] | None = None

    def __post_init__(self) -> None:
        if len(self.verdicts) != len(self.close_indices):
            raise ValueError("`verdicts` and `close_indices` differ in length")
        if any(not first <= until <= self.tokens for first, until in self.spans or ()):
            raise ValueError("a span ends before it begins, or after the last token")
        if self.budget is not None:
            self.budget = None if self.budget < 0 else min(self.budget, MAX_TOKENS)  # -1 is vLLM's "none"


def as_row(value: object, where: str) -> Row:
    try:
        return msgspec.convert(value, Row, strict=False)  # pandas saves a column with gaps as floats
    except msgspec.ValidationError as error:
        raise MarkertraceError(f"{where} is damaged: {error!s:.200}. {_WAY_OUT}") from None


def holds_rows(source: Source) -> bool:
    """False for a receipt. It goes by the start of the file. A pipe can be read only once, so it is taken for rows."""
    if source.size is None:
        return True
    try:
        start = next(blocks(source, ignore, lambda damage: None), b"")
    except PastLimit:  # as a receipt on one line can be
        return False
    if _SIGN_OF_ROWS in start:
        return True
    if any(sign in start for sign in _SIGNS_OF_A_RECEIPT):
        return False
    raise MarkertraceError(
        f"{source.path} is neither rows nor a receipt. Give a bundle's folder, or what "
        "`markertrace analyze --logs LOG --format jsonl --output rows.jsonl` writes, with all its columns."
    )


def read_rows(source: Source) -> Iterator[Row]:
    rows_read = 0
    for body in read_bodies(source, ignore):
        for value in _values(body, rows_read):
            if isinstance(value, dict) and "schema" in value:
                raise MarkertraceError(f"{body.where} is a receipt. Give it as a file of its own, and not in a pipe.")
            rows_read += 1
            yield as_row(value, f"Row {rows_read:,} of {source.name}")


def _values(body: Body, rows_read: int) -> Iterator[object]:
    if body.flaw or body.events:
        place = f"after row {rows_read:,}" if rows_read else "from its start"
        raise MarkertraceError(
            f"{body.where} cannot be read {place}: it is cut short, or is not JSON Lines. {_WAY_OUT}"
        )
    try:
        yield from body.values()
    except Malformed as error:
        raise MarkertraceError(f"{body.where} is cut short or is not JSON ({error!s:.200}). {_WAY_OUT}") from None
