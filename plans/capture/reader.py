"""Reads a log from where the last read ended.

A file that no longer holds what was read from it is read again from its start. So a line may be given twice, and
whoever takes the lines must drop repeats.
"""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import os
from collections.abc import Iterator, Sequence
from typing import BinaryIO, NamedTuple

from markertrace.analyzers.logs import GrowingLog, Source, expand, is_read_as_stored, naming_errors, trace_lines

_CHUNK_BYTES = 1 << 20
#: So much of a file's start, and of the bytes before the offset, shows whether it is still the file that was read.
_BOOKMARK_BYTES = 4 << 10
_LINES_IN_A_BATCH = 1000


class Batch(NamedTuple):
    """Trace lines, in the log's order."""

    lines: list[bytes]
    #: They end a file without a newline. Each read gives them again, as far as they have been written by then.
    may_be_cut: bool = False


class LogReader:
    """Knows how far each file of a log has been read. A read that is given up loses nothing."""

    def __init__(self) -> None:
        self._files: dict[str, _FollowedFile] = {}
        self._printed = _Printout("the logs command's output")

    def new_lines(self, paths: Sequence[str], printed: str | None = None) -> Iterator[Batch]:
        """`paths` are files and folders. `printed` is a file with what a logs command has just printed."""
        sources = {source.path: source for source in expand(paths)}
        for removed in self._files.keys() - sources.keys():
            self._files.pop(removed).close()
        for path, source in sources.items():
            if path not in self._files:
                self._files[path] = _FollowedFile(source)
            yield from self._files[path].new_lines()
        if printed:
            with open(printed, "rb") as file:
                yield from self._printed.new_lines(file)
            yield self._printed.last_lines()

    def rewind(self) -> None:
        """The next read begins at the log's start."""
        for file in self._files.values():
            file.rewind()
        self._printed.rewind()

    def close(self) -> None:
        for file in self._files.values():
            file.close()


class _Place:
    """How far a file has been read, and enough of it to tell if it has been truncated or written over since."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.rewind()

    def rewind(self) -> None:
        self._offset = 0
        self._log = GrowingLog(self._name)
        self._first_bytes = self._last_bytes = b""

    def new_lines(self, file: BinaryIO) -> Iterator[Batch]:
        if not self._still_holds(file):
            self.rewind()
        if not is_read_as_stored(_bytes_at(file, 0, _BOOKMARK_BYTES)):
            yield from _all_lines(file.name)  # no line of a compressed file, or of UTF-16, can be found by its offset
            return
        size = os.fstat(file.fileno()).st_size  # fixed now, so that a busy writer cannot keep this read going
        while self._offset < size:
            chunk = _bytes_at(file, self._offset, min(_CHUNK_BYTES, size - self._offset))
            if not chunk:
                break
            lines = self._log.add(chunk)
            self._move_past(chunk)
            yield Batch(lines)

    def last_lines(self) -> Batch:
        return Batch(self._log.unfinished_lines(), may_be_cut=True)

    def _still_holds(self, file: BinaryIO) -> bool:
        first = _bytes_at(file, 0, len(self._first_bytes))
        last = _bytes_at(file, self._offset - len(self._last_bytes), len(self._last_bytes))
        return (first, last) == (self._first_bytes, self._last_bytes)

    def _move_past(self, chunk: bytes) -> None:
        self._offset += len(chunk)
        self._first_bytes += chunk[: _BOOKMARK_BYTES - len(self._first_bytes)]
        self._last_bytes = (self._last_bytes + chunk[-_BOOKMARK_BYTES:])[-_BOOKMARK_BYTES:]


class _Printout(_Place):
    """A command may print its lines in another order each time, so every byte before the offset is checked."""

    def rewind(self) -> None:
        super().rewind()
        self._digest = hashlib.sha256()

    def _still_holds(self, file: BinaryIO) -> bool:
        digest = hashlib.sha256()
        for start in range(0, self._offset, _CHUNK_BYTES):
            digest.update(_bytes_at(file, start, min(_CHUNK_BYTES, self._offset - start)))
        return digest.digest() == self._digest.digest()

    def _move_past(self, chunk: bytes) -> None:
        super()._move_past(chunk)
        self._digest.update(chunk)


class _FollowedFile:
    """Whichever file has one path."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._place = _Place(source.name)
        #: A file that was named by itself stays open, so that its last lines can be read after a rotation renames it.
        self._file: BinaryIO | None = None
        #: What the file's inode, size and time were at the last read that reached its end.
        self._read_state: tuple[int, int, int] | None = None

    def new_lines(self) -> Iterator[Batch]:
        if self._source.size is None:  # a pipe
            yield from _all_lines(self._source.path)
            return
        with naming_errors(self._source):
            facts = os.stat(self._source.path)
            state = facts.st_ino, facts.st_size, facts.st_mtime_ns
            if state != self._read_state:
                yield from self._rest_of_the_rotated_file(facts)
                yield from self._read()
                self._read_state = state
        yield self._place.last_lines()

    def rewind(self) -> None:
        self._place.rewind()
        self._read_state = None

    def close(self) -> None:
        if self._file:
            self._file.close()
            self._file = None

    def _rest_of_the_rotated_file(self, present: os.stat_result) -> Iterator[Batch]:
        if self._file is None:
            return
        with contextlib.suppress(OSError):  # on NFS, a file that another host has removed is gone for us too
            if not os.path.samestat(os.fstat(self._file.fileno()), present):
                yield from self._place.new_lines(self._file)
                yield self._place.last_lines()

    def _read(self) -> Iterator[Batch]:
        self.close()  # NFS shows what another host wrote only to a file that is opened anew
        self._file = open(self._source.path, "rb")  # noqa: SIM115
        yield from self._place.new_lines(self._file)
        if self._source.in_folder:  # there may be thousands, and a renamed one is found under its new name
            self.close()


def _bytes_at(file: BinaryIO, offset: int, count: int) -> bytes:
    return os.pread(file.fileno(), count, offset)


def _all_lines(path: str) -> Iterator[Batch]:
    lines = trace_lines(path)
    while batch := list(itertools.islice(lines, _LINES_IN_A_BATCH)):
        yield Batch(batch)
