"""The bundle while it is being written: its files, and a journal that survives a kill.

There are two ways to write, because the disk may fill. What is about to be done must be on disk first, so
`record_before` and `write_file` raise. What has happened already must not stop a restoration, so `record_after` and
`write_or_defer` hold it in memory until there is room.
"""

from __future__ import annotations

import contextlib
import datetime
import os
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec

from markertrace import files
from markertrace.bundles import layout
from markertrace.bundles.manifest import member, read_index
from markertrace.errors import Refused
from markertrace.plans.api.keys import Redactor
from markertrace.plans.recording.events import (
    CandidateFacts,
    Event,
    Mode,
    Phase,
    PhaseName,
    Replied,
    RunStarted,
    Sending,
)

#: A file that only takes up room. It is given up when the disk fills, so that the bundle can still be sealed.
RESERVE = ".reserve"
RESERVE_BYTES = 4 << 20

E = TypeVar("E")
_DECODER: msgspec.json.Decoder[Event] = msgspec.json.Decoder(Event)


class Analyzable(NamedTuple):
    """A request that asked for token ids and got a whole reply."""

    number: int
    request_file: str
    response_file: str
    choices: int


class Journal:
    """One process holds it at a time. `key` is kept out of everything written, and `watcher` sees each new event."""

    def __init__(self, folder: Path, key: str | None = None, watcher: Callable[[Event], None] | None = None) -> None:
        self.folder = folder
        self.events: list[Event] = []
        self._by_kind: defaultdict[type, list[Any]] = defaultdict(list)
        #: Files that are not on disk, by name.
        self.deferred_files: dict[str, bytes] = {}
        self._deferred_lines: list[bytes] = []
        self.redactor = Redactor(key)
        self._watcher = watcher
        self._in_memory = False
        self._size = 0
        flags = os.O_RDWR | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW
        self._descriptor = os.open(folder / layout.JOURNAL, flags, 0o666)
        try:
            self._lock()
            self._load()
        except Refused:
            self.close()
            raise

    def close(self) -> None:
        os.close(self._descriptor)

    # What it holds.

    def events_of(self, kind: type[E]) -> list[E]:
        return list(self._by_kind[kind])

    def count(self, kind: type) -> int:
        return len(self._by_kind[kind])

    def first(self, kind: type[E]) -> E | None:
        return next(iter(self._by_kind[kind]), None)

    def last(self, kind: type[E]) -> E | None:
        return next(reversed(self._by_kind[kind]), None)

    def reached(self, name: PhaseName) -> bool:
        return any(phase.name == name for phase in self.events_of(Phase))

    @property
    def mode(self) -> Mode:
        return self.events_of(RunStarted)[0].mode

    @property
    def candidate(self) -> CandidateFacts:
        """Until the candidate has been inspected, nothing in this is known."""
        return self.first(CandidateFacts) or CandidateFacts()

    def analyzable(self) -> list[Analyzable]:
        """In the order sent, which is also the order of a receipt's entries."""
        replies = {replied.number: replied for replied in self.events_of(Replied)}
        found = []
        for sending in self.events_of(Sending):
            replied = replies.get(sending.number)
            if sending.traced and replied and replied.file and not replied.problem:
                found.append(Analyzable(sending.number, sending.file, replied.file, max(replied.choices, 1)))
        return found

    def read_file(self, name: str) -> bytes:
        return self.deferred_files.get(name) or read_index(self.folder, name)

    # Writing.

    def record_before(self, event: Event) -> None:
        """Record what is about to be done. If this raises, the event is not in the journal, and must not be done."""
        line = self._encode(event)
        self._append([*self._deferred_lines, line])
        self._remember(line)

    def record_after(self, event: Event) -> None:
        """Record what has happened. On a full disk, the line goes out with a later one."""
        line = self._encode(event)
        self._deferred_lines.append(line)
        with contextlib.suppress(OSError):
            self._append(self._deferred_lines)
        self._remember(line)

    def write_file(self, name: str, content: bytes) -> None:
        """The file appears whole or not at all, and replaces nothing."""
        content = self.redactor.in_evidence(content)
        if self._in_memory:
            self.deferred_files[name] = content
            return
        path = self.folder / name
        path.parent.mkdir(exist_ok=True)
        files.write_synced(path, content, self.folder / layout.PARTIAL)

    def write_or_defer(self, name: str, content: bytes) -> None:
        """As `write_file`. On a full disk, the file waits for `flush_deferred`."""
        try:
            self.write_file(name, content)
        except OSError:
            self.deferred_files[name] = content

    def flush_deferred(self) -> None:
        """Write all that a full disk held up, in the reserved space. Raises OSError if that is not enough."""
        self.release_space()
        self._append(self._deferred_lines)
        for name in list(self.deferred_files):
            self.write_file(name, self.deferred_files[name])
            del self.deferred_files[name]

    def continue_in_memory(self) -> None:
        """For a sealed bundle, which must not change: later events and files do not reach the disk."""
        self._in_memory = True

    def reserve_space(self) -> None:
        self.write_file(RESERVE, os.urandom(RESERVE_BYTES))  # zeros would take no room on a compressing disk

    def release_space(self) -> None:
        with contextlib.suppress(OSError):
            (self.folder / RESERVE).unlink()

    def _lock(self) -> None:
        try:
            files.lock_until_closed(self._descriptor, self.folder / layout.JOURNAL, wait=False)
        except files.Busy:
            advice = "Stop it with Ctrl-C, and it restores by itself."
            raise Refused(f"The run in {self.folder} is still going. {advice}") from None

    def _load(self) -> None:
        path = member(self.folder, layout.JOURNAL)
        content = path.read_bytes()
        self._size = content.rfind(b"\n") + 1  # a last line that a kill tore is written over
        try:
            events = _DECODER.decode_lines(content[: self._size])
        except (msgspec.MsgspecError, ValueError) as error:
            raise Refused(f"{path} is damaged: {error}. Restore the server by hand.") from None
        for event in events:
            self._add(event)

    def _add(self, event: Event) -> None:
        self.events.append(event)
        self._by_kind[type(event)].append(event)

    def _encode(self, event: Event) -> bytes:
        now = datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")
        stamped = msgspec.structs.replace(event.redacted(self.redactor), at=now)
        return self.redactor.in_evidence(msgspec.json.encode(stamped)) + b"\n"

    def _remember(self, line: bytes) -> None:
        """The event is read back from its line, so that this run sees just what a later `restore` would."""
        event = _DECODER.decode(line)
        self._add(event)
        if self._watcher:
            self._watcher(event)

    def _append(self, lines: list[bytes]) -> None:
        """All of the lines reach the disk, or none does."""
        if self._in_memory:
            return
        content = b"".join(lines)
        try:
            os.ftruncate(self._descriptor, self._size)
            unwritten = memoryview(content)
            while unwritten:
                written = os.write(self._descriptor, unwritten)
                unwritten = unwritten[written:]
            os.fsync(self._descriptor)
        except OSError:
            with contextlib.suppress(OSError):
                os.ftruncate(self._descriptor, self._size)
            raise
        self._size += len(content)
        self._deferred_lines = []
