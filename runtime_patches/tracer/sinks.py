"""Where lines go. A sink may block, as only the writer's thread calls it, but it never raises."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections import deque
from pathlib import Path
from typing import Protocol

FILES_UNDER_A_CAP = 4
#: A file is as old as its last line. So it is written to for only this share of the greatest age.
OPEN_SHARE_OF_AGE = 0.1
MAX_S_BETWEEN_EXPIRIES = 60.0
#: How the names of a rank's files begin, and those of the server's record.
WORKER_FILES, FRONT_END_FILES = "markertrace", "markertrace-api"
_OUR_FILE = re.compile(rf"({WORKER_FILES}|{FRONT_END_FILES})-[0-9a-f]{{8}}\.[0-9]+\.[0-9a-f]{{6}}-[0-9]{{6,}}\.log")


class Sink(Protocol):
    def write(self, lines: list[bytes]) -> int:
        """Return how many of the lines were dropped."""

    def begins_a_file(self) -> bool:
        """Whether the next line will be the first of a file."""

    def tidy(self) -> None:
        """Do what falls due with time. Call it before each round of writes, and when there is nothing to write."""


class Nowhere:
    """For live verdicts with no trace."""

    def write(self, lines: list[bytes]) -> int:
        return 0

    def begins_a_file(self) -> bool:
        return False

    def tidy(self) -> None:
        pass


class Stdout:
    def __init__(self) -> None:
        self._descriptor = os.dup(1)  # vLLM points descriptor 1 at /dev/null for moments

    def write(self, lines: list[bytes]) -> int:
        dropped = 0
        for line in lines:  # one write each: ranks share the pipe, and only short writes are atomic
            try:
                dropped += os.write(self._descriptor, line) != len(line)
            except OSError:
                dropped += 1
        return dropped

    def begins_a_file(self) -> bool:
        return False

    def tidy(self) -> None:
        pass


class Folder:
    """A numbered series of files for one process. Under a cap, the oldest is removed when a new one begins."""

    def __init__(
        self, folder: Path, process: str, max_bytes: int | None, max_age_s: int | None = None, stem: str = WORKER_FILES
    ) -> None:
        self._folder, self._series = folder, f"{stem}-{process}"
        self._max_age_s = max_age_s
        self._opened_at = self._next_expiry = 0.0
        self._file_limit = max_bytes // FILES_UNDER_A_CAP if max_bytes else None
        self._max_bytes = max_bytes
        self._finished: deque[tuple[Path, int]] = deque()
        self._number, self._size = 0, 0
        self._torn = False
        folder.mkdir(parents=True, exist_ok=True)
        self._descriptor: int | None = self._open()

    @property
    def _path(self) -> Path:
        return self._folder / f"{self._series}-{self._number:06d}.log"

    def _open(self) -> int:
        self._opened_at = time.monotonic()
        # Token ids spell every user's output, so the files are not for everyone on the host.
        return os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o640)

    def begins_a_file(self) -> bool:
        return self._size == 0

    def write(self, lines: list[bytes]) -> int:
        text = b"".join(lines)
        lead = b"\n" if self._torn else b""
        written = 0
        with contextlib.suppress(OSError):
            self._make_room(len(text))
            if self._descriptor is None:
                self._descriptor = self._open()
            written = os.write(self._descriptor, lead + text)
        self._size += written
        if written:
            self._torn = written > len(lead) and text[written - len(lead) - 1] != ord("\n")
        self._end_file_if_due()
        return text.count(b"\n", max(written - len(lead), 0))

    def tidy(self) -> None:
        self._end_file_if_due()
        if self._max_age_s and time.monotonic() >= self._next_expiry:
            self._next_expiry = time.monotonic() + min(self._max_age_s * OPEN_SHARE_OF_AGE, MAX_S_BETWEEN_EXPIRIES)
            _remove_files_older_than(self._folder, time.time() - self._max_age_s)
            self._finished = deque(file for file in self._finished if os.path.exists(file[0]))

    def _make_room(self, wanted: int) -> None:
        while self._max_bytes and self._finished:
            if sum(size for _, size in self._finished) + self._size + wanted <= self._max_bytes:
                return
            self._finished.popleft()[0].unlink(missing_ok=True)

    def _end_file_if_due(self) -> None:
        if self._descriptor is None:
            return
        with contextlib.suppress(OSError):
            removed = os.fstat(self._descriptor).st_nlink == 0  # by an operator who was freeing the disk
            is_full = self._file_limit and self._size >= self._file_limit
            is_old = self._max_age_s and time.monotonic() - self._opened_at > self._max_age_s * OPEN_SHARE_OF_AGE
            if removed or is_full or is_old:
                descriptor, self._descriptor = self._descriptor, None
                self._finished.append((self._path, 0 if removed else self._size))
                self._number, self._size, self._torn = self._number + 1, 0, False
                os.close(descriptor)


def _remove_files_older_than(folder: Path, limit: float) -> None:
    """Those of any start and any process, but only by the names that `Folder` gives, and never through a link."""
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            with contextlib.suppress(OSError):  # every process tidies the folder, so another may have been first
                is_ours = _OUR_FILE.fullmatch(entry.name) and entry.is_file(follow_symlinks=False)
                if is_ours and entry.stat().st_mtime < limit:
                    os.unlink(entry.path)
