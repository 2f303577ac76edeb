"""Joins the lines of a record that was too long for one."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from markertrace.format.records import CONTINUED, Record


class Piece(NamedTuple):
    """A line without the fields that say whose it is."""

    piece: int
    kind: str
    body: bytes


Line = TypeVar("Line", Piece, Record)


def group_pieces(lines: Iterable[Line], owner: Callable[[Line], Hashable] | None = None) -> Iterator[list[Line]]:
    """The lines of each record. Where several requests or processes are mixed, `owner` says whose a line is.

    If a line is lost, those before it come out alone, and `is_finished` is false for them.
    """
    unfinished: dict[Hashable, list[Line]] = {}
    for line in lines:
        key = owner(line) if owner else None
        group = unfinished.pop(key, [])
        if group and not _continues(group[-1], line):
            yield group
            group = []
        group.append(line)
        if line.kind.endswith(CONTINUED):
            unfinished[key] = group
        else:
            yield group
    yield from unfinished.values()


def group_records(records: Iterable[Record]) -> Iterator[list[Record]]:
    """`group_pieces` for a whole log, in its own order."""
    return group_pieces(records, lambda record: (record.process, record.request, record.serial))


def is_finished(group: Sequence[Piece | Record]) -> bool:
    return not group[-1].kind.endswith(CONTINUED)


def body_of(group: Sequence[Piece | Record]) -> bytes:
    return b"".join([line.body for line in group])


def _continues(earlier: Line, line: Line) -> bool:
    return line.piece == earlier.piece + 1 and line.kind.rstrip(CONTINUED) == earlier.kind.rstrip(CONTINUED)
