"""Reading, writing and locking files. An output never replaces anything, and never stays half written.

This runs inside an image and in a replay, so it needs only the standard library.
"""

from __future__ import annotations

import contextlib
import errno
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from markertrace.errors import MarkertraceError, Refused

#: For a file that is read whole, such as a diff, a manifest or one of vLLM's sources.
MAX_SMALL_FILE_BYTES = 8 << 20


class Busy(Refused):
    """Another process holds the lock. A caller who knows what that process is doing should say so instead."""


def read_limited(path: Path, max_bytes: int = MAX_SMALL_FILE_BYTES) -> bytes:
    """A whole file or pipe. The limit keeps a wrong path, such as that of a model's weights, from filling memory."""
    try:
        with path.open("rb") as file:
            content = file.read(max_bytes + 1)
    except OSError as error:
        raise MarkertraceError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if len(content) > max_bytes:
        raise MarkertraceError(f"{path} is over the limit of {max_bytes >> 20} MiB. Check that it is the right file.")
    return content


def indented_json(document: object) -> bytes:
    """JSON as it is stored for people to read: ASCII, indented, and with a last newline."""
    return json.dumps(document, indent=2).encode() + b"\n"


def _exists(path: str | os.PathLike[str]) -> MarkertraceError:
    return MarkertraceError(f"{path} already exists, and outputs are never overwritten. Choose a new name.")


def require_new(path: str | os.PathLike[str]) -> None:
    """Fail before the work is done, not after it."""
    if os.path.lexists(path):
        raise _exists(path)
    folder = os.path.dirname(path) or "."
    if not os.path.isdir(folder):
        raise MarkertraceError(f"Cannot write {path}: there is no folder {folder}. Create it first.")


def write_new(path: str | os.PathLike[str], content: bytes | Iterable[bytes]) -> None:
    """Write a command's output. If that fails or is interrupted, no part of it is left."""
    created = False
    try:
        with open(path, "xb") as file:
            created = True
            file.writelines([content] if isinstance(content, bytes) else content)
    except BaseException as error:
        if created:
            os.unlink(path)
        if isinstance(error, FileExistsError):
            raise _exists(path) from None
        if isinstance(error, OSError):
            raise MarkertraceError(f"Cannot write {path}: {error.strerror}. Choose another place.") from None
        raise


def write_synced(path: Path, content: bytes, partial: Path) -> None:
    """Write a new file that survives a kill or a power cut, whole or not at all.

    It is staged as `partial`, which a kill may leave behind. Failures stay OSError, so that a caller can try again.
    """
    if os.path.lexists(path):
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(path))
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.rename(path)
    finally:
        partial.unlink(missing_ok=True)
    # Some file systems cannot sync a folder. The file is in place by now, so that is no reason to report a failure.
    with contextlib.suppress(OSError):
        sync(path.parent)


def sync(path: Path) -> None:
    """Wait until a file's content, or a folder's list of names, is on disk."""
    with _opened(path) as descriptor:
        os.fsync(descriptor)


@contextlib.contextmanager
def locked(path: Path, wait: bool) -> Iterator[None]:
    """Hold an existing file or folder alone. Unless `wait`, raises Busy if another process holds it."""
    with _opened(path) as descriptor:
        lock_until_closed(descriptor, path, wait)
        yield


def lock_until_closed(descriptor: int, path: Path, wait: bool) -> None:
    """`locked` for a file that is open already. NFS locks only a file that was opened for writing."""
    import fcntl  # Windows has none, and can still analyze and replay

    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise Busy(f"Another markertrace command is using {path}. Wait for it to end.") from None


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
