"""One pass over the logs, which checks each line and files it under its request."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any
from zlib import crc32

from markertrace.analyzers.inputs import sniff, sources
from markertrace.analyzers.inputs.carriers import Carrier
from markertrace.analyzers.inputs.sources import OnChunk, Source
from markertrace.analyzers.model import Reason, Unreadable
from markertrace.format import records

if TYPE_CHECKING:
    from markertrace.analyzers.inputs.spool import Place, Spool
    from markertrace.analyzers.traces.anvil_lines import V1Line

#: A line's piece number, kind and JSON.
Piece = tuple[int, bytes, bytes]
#: The lines of one request on one rank, or some of them: process, serial, pieces.
Fragment = tuple[bytes, bytes, list[Piece]]
HELD_LINES = 30_000
_DIGITS = bytes.maketrans(b"abcdefghijklmnop", b"0123456789abcdef")


class Logs:
    """What some logs hold. With a `spool` descriptor, requests' records go there once there are many."""

    def __init__(self, spool: int | None = None) -> None:
        self._spool = spool
        self._held: dict[tuple[bytes, bytes, bytes], list[Piece]] = {}
        self._held_lines = 0
        self.requests: dict[bytes, list[Fragment | Place]] = {}
        #: Process, then serial, in the order first seen.
        self.processes: dict[bytes, dict[bytes, set[Piece]]] = {}
        self.spools: list[Spool] = []  # kept open for as long as `requests` points into them
        self.v1: list[V1Line] = []
        self.limits: list[Reason] = []
        self.losses: dict[str, None] = {}
        self.untraced: list[str] = []
        self.damaged, self.first_damaged = 0, ""
        self.newer_format = ""

    def read(self, source: Source, on_chunk: OnChunk = len) -> None:
        carrier, traced = Carrier(source), False
        try:
            for numbers, lines in carrier.batches(on_chunk):
                traced = traced or bool(lines)
                self._file(source.name, numbers, lines)
                if self._held_lines > HELD_LINES and self._spool is not None:
                    self.settle(to_spool=True)
        except Unreadable as error:
            self.limits.append(error.reason)
        self.losses |= carrier.losses
        if not traced and len(self.untraced) < 3:
            self.untraced.append(f"{source.name} holds {sniff.describe(carrier.head)}")

    def _file(self, name: str, numbers: Sequence[int], lines: list[bytes]) -> None:
        held, prefix = self._held, records.PREFIX.rstrip()
        self._held_lines += len(lines)
        for number, line in zip(numbers, lines, strict=True):
            text = line[:-9]
            try:
                version, process, _, kind, request, serial, piece, body = text.split(b" ", 7)
                if version == prefix and line[-9:].translate(_DIGITS) == b" %08x" % crc32(text):
                    held.setdefault((request, process, serial), []).append((int(piece), kind, body))
                    continue
            except ValueError:
                pass
            self._file_other(f"{name} line {number}", line)

    def _file_other(self, where: str, line: bytes) -> None:
        if not line.startswith(records.SENTINEL):
            from markertrace.analyzers.traces.anvil_lines import read_line

            self.v1.append(read_line(line, where))
        elif line.startswith(records.PREFIX) or line[-8:] != records.checksum(line[:-9]):
            self.damaged += 1
            self.first_damaged = self.first_damaged or where
        else:
            self.newer_format = f"{where} is in format {line.split()[0].decode()[:30]}. Upgrade markertrace."

    def settle(self, to_spool: bool = False) -> None:
        """File what is held. Must be called after the last `read`."""
        names, fragments = [], []
        for (request, process, serial), pieces in self._held.items():
            serials = self.processes.setdefault(process, {})
            if request == b"-":
                serials.setdefault(serial, set()).update(pieces)
            elif pieces:
                names.append(request)
                fragments.append((process, serial, pieces))
        filed: list[Any] = fragments
        if to_spool and self._spool is not None:
            from markertrace.analyzers.inputs import spool

            filed = spool.append(self._spool, fragments)
        for name, fragment in zip(names, filed, strict=True):
            self.requests.setdefault(name, []).append(fragment)
        self._held, self._held_lines = {}, 0

    def absorb(self, other: Logs) -> None:
        for name, fragments in other.requests.items():
            self.requests.setdefault(name, []).extend(fragments)
        for process, serials in other.processes.items():
            for serial, pieces in serials.items():
                self.processes.setdefault(process, {}).setdefault(serial, set()).update(pieces)
        self.v1 += other.v1
        self.limits += other.limits
        self.losses |= other.losses
        self.untraced = [*self.untraced, *other.untraced][:3]
        self.damaged += other.damaged
        self.first_damaged = self.first_damaged or other.first_damaged
        self.newer_format = other.newer_format or self.newer_format

    def why_lost(self) -> str:
        """What the logs themselves show about a missing record, to follow a reason's message."""
        signs = list(self.losses)[:3]
        if self.damaged:
            signs.append(f"{self.damaged} lines are cut or altered, the first at {self.first_damaged}.")
        if self.newer_format:
            signs.append(self.newer_format)
        return "".join(f" {sign}" for sign in signs)


def read_in_turn(logs: Logs, listed: Sequence[Source], progress: OnChunk = len) -> str | None:
    """Returns the hash of the files, or None if one was refused before its end."""
    digest, limits = hashlib.sha256(), len(logs.limits)
    for source in listed:
        logs.read(source, lambda chunk: (digest.update(chunk), progress(chunk)))  # type: ignore[func-returns-value]
    return digest.hexdigest() if len(logs.limits) == limits else None


def read_paths(paths: sources.Inputs) -> Logs:
    logs = Logs()
    read_in_turn(logs, sources.expand(paths))
    logs.settle()
    return logs
