"""The bundle while it is being written: its files, and a journal that survives a kill."""

from __future__ import annotations

import contextlib
import datetime
import fcntl
import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import msgspec

from markertrace.bundles.layout import JOURNAL
from markertrace.bundles.manifest import member
from markertrace.errors import Refused
from markertrace.plans.api.keys import Redactor
from markertrace.plans.recording.events import Event, Incumbent, Phase, Ran

#: Given up when the disk fills, so that the bundle can still say what happened.
RESERVE, RESERVE_BYTES = ".reserve", 4 << 20
PARTIAL = ".partial"
E = TypeVar("E")


class Journal:
    """One process holds it at a time. With `key`, that text is kept out of everything written."""

    def __init__(self, folder: Path, key: str | None = None, watcher: Callable[[Event], None] = lambda _: None) -> None:
        self.folder, self.events = folder, list[Event]()
        self._redactor, self._watcher = Redactor(key), watcher
        self._unwritten: list[bytes] = []
        self.unsaved: dict[str, bytes] = {}
        self._detached = False
        self._descriptor = os.open(folder / JOURNAL, os.O_RDWR | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW, 0o666)
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(self._descriptor)
            raise Refused(
                f"The run in {folder} is still going. Stop it with Ctrl-C, and it restores by itself."
            ) from None
        self._read()

    def _read(self) -> None:
        content = member(self.folder, JOURNAL).read_bytes()
        self._size = content.rfind(b"\n") + 1  # a last line that a kill tore is written over
        try:
            self.events = msgspec.json.Decoder(Event).decode_lines(content[: self._size])
        except (msgspec.MsgspecError, ValueError) as error:
            self.close()
            raise Refused(f"{self.folder / JOURNAL} is damaged: {error}. Restore the server by hand.") from None

    def close(self) -> None:
        os.close(self._descriptor)

    def detach(self) -> None:
        """Keep later events and files in memory only: the bundle is sealed."""
        self._detached = True

    def reserve_space(self) -> None:
        self.write(RESERVE, os.urandom(RESERVE_BYTES))  # zeros would take no room on a compressing disk

    def release_space(self) -> None:
        with contextlib.suppress(OSError):
            (self.folder / RESERVE).unlink()

    def all(self, kind: type[E]) -> list[E]:
        return [event for event in self.events if isinstance(event, kind)]

    def reached(self, phase: str) -> bool:
        return any(event.name == phase for event in self.all(Phase))

    def commit(self, event: Event) -> None:
        """For what must be on disk before it is done. If this raises, the event did not happen."""
        self._flush([*self._unwritten, self._line(event)])
        self._remember(event)

    def note(self, event: Event) -> None:
        """For what has happened already. A full disk must not stop a restoration, so this waits for a later write."""
        self._unwritten.append(self._line(event))
        with contextlib.suppress(OSError):
            self._flush(self._unwritten)
        self._remember(event)

    def write(self, name: str, content: bytes) -> None:
        """The file appears whole or not at all, and replaces nothing."""
        if self._detached:
            self.unsaved[name] = self.scrub(content)
            return
        path, partial = self.folder / name, self.folder / PARTIAL
        try:
            path.parent.mkdir(exist_ok=True)
            if os.path.lexists(path):
                raise FileExistsError(f"{path} already exists")
            with partial.open("wb") as file:
                file.write(self.scrub(content))
                file.flush()
                os.fsync(file.fileno())
            partial.rename(path)
        finally:
            partial.unlink(missing_ok=True)

    def keep(self, name: str, content: bytes) -> None:
        """As `write`, for evidence in hand. If the disk is full, it waits in memory until `settle`."""
        try:
            self.write(name, content)
        except OSError:
            self.unsaved[name] = content

    def settle(self) -> None:
        """Write all that a full disk held up, in the reserved space. Raises if that is not enough."""
        self.release_space()
        self._flush(self._unwritten)
        for name in list(self.unsaved):
            self.write(name, self.unsaved[name])
            del self.unsaved[name]

    def scrub(self, content: bytes) -> bytes:
        return self._redactor.in_evidence(content)

    def _line(self, event: Event) -> bytes:
        for each in (event.identity, event.admission, event.resources) if isinstance(event, Incumbent) else (event,):
            if isinstance(each, Ran):
                each.command_output = self._redactor.in_command_text(each.command_output)
        event.at = datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")
        return self.scrub(msgspec.json.encode(event)) + b"\n"

    def _remember(self, event: Event) -> None:
        self.events.append(msgspec.json.decode(self.scrub(msgspec.json.encode(event)), type=Event))
        self._watcher(self.events[-1])

    def _flush(self, lines: list[bytes]) -> None:
        if self._detached:
            return
        content = b"".join(lines)
        try:
            os.ftruncate(self._descriptor, self._size)
            left = memoryview(content)
            while left:
                left = left[os.write(self._descriptor, left) :]
            os.fsync(self._descriptor)
        except OSError:
            with contextlib.suppress(OSError):
                os.ftruncate(self._descriptor, self._size)
            raise
        self._size += len(content)
        self._unwritten = []
