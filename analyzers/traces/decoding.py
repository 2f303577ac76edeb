"""Decodes the lines of one request on one rank, or of one process, in our format."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from markertrace.analyzers.facts.flaws import Flaw, FlawKind
from markertrace.analyzers.facts.native import ProcessRecords, RankRecords
from markertrace.analyzers.traces.index import RawPiece
from markertrace.format import bodies, served
from markertrace.format.header import FAILED, FAILED_SELFTEST_PREFIX, Dropped, Header, LoggedSelftest
from markertrace.format.pieces import Piece, body_of, group_pieces, is_finished
from markertrace.format.served import ServedOutput
from markertrace.strict_json import Malformed, loads


def whole_records(raw: Iterable[RawPiece]) -> Iterator[Piece | Flaw]:
    """Records in order, with a flaw wherever their numbering breaks.

    Exact repeats count once. A last record that breaks off is as if it were never written.
    """
    pieces = [Piece(number, kind.decode("latin-1"), body) for number, kind, body in sorted(set(raw))]
    expected, is_continuing = 0, False
    for group in group_pieces(pieces):
        first, last = group[0], group[-1]
        if first.piece < expected:
            yield Flaw(FlawKind.CONFLICT, f"has two different records numbered {first.piece}")
        elif first.piece > expected:
            yield Flaw(FlawKind.GAP, f"has no record {expected}; the next is {first.piece}")
        elif is_continuing:
            yield Flaw(FlawKind.MALFORMED, f"has a record {first.piece} that does not continue the one before")
        expected, is_continuing = last.piece + 1, not is_finished(group)
        if not is_continuing:
            yield last if first is last else last._replace(body=body_of(group))


def read_rank(raw: Iterable[RawPiece]) -> RankRecords:
    return [record if isinstance(record, Flaw) else _decode(record) for record in whole_records(raw)]


def _decode(record: Piece) -> bodies.RecordBody | Flaw:
    try:
        return bodies.decode(record.kind, record.body)
    except Malformed as error:
        return Flaw(FlawKind.MALFORMED, f"has a malformed record {record.piece} ({record.kind[:20]}): {error}")


def read_served(raw: Iterable[RawPiece]) -> list[ServedOutput]:
    """The server's record of one output, or nothing if it is damaged."""
    match list(whole_records(raw)):
        case [Piece(kind=served.OUTPUT, body=body)]:
            with contextlib.suppress(Malformed):
                return [ServedOutput.from_json(loads(body))]
    return []


def read_process(engine: str, rank: int, repeats_a_rank: bool, serials: Iterable[set[RawPiece]]) -> ProcessRecords:
    flaws, selftests, dropped = [], [], None
    headers: list[Any] = []
    for raw in serials:
        for record in whole_records(raw):
            if isinstance(record, Flaw):
                flaws.append(record)
                break  # what follows may be the tail of a record
            try:
                value = loads(record.body)
                if record.kind == "header" and value not in headers:
                    headers.append(value)
                elif record.kind == "selftest":
                    selftests.append(LoggedSelftest.from_json(value))
                elif record.kind == "dropped":
                    dropped = Dropped.from_json(value)
            except Malformed as error:
                flaws.append(_malformed(error))
        if _begins_a_failed_selftest(raw):
            selftests.append(LoggedSelftest(FAILED))  # even if the rest of it is lost
    return ProcessRecords(engine, rank, repeats_a_rank, flaws, selftests, list(map(_header, headers)), dropped)


def _begins_a_failed_selftest(raw: Collection[RawPiece]) -> bool:
    return any(kind.startswith(b"selftest") and body.startswith(FAILED_SELFTEST_PREFIX) for _, kind, body in raw)


def _header(value: Any) -> Header | Flaw:
    try:
        return Header.from_json(value)
    except Malformed as error:
        return _malformed(error)


def _malformed(error: Malformed) -> Flaw:
    return Flaw(FlawKind.MALFORMED, f"is malformed: {error}")
