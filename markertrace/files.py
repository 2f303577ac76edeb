"""Reading, writing and locking files. An output never replaces anything, and never stays half written.

This runs inside an image and in a replay, so it needs only the standard library.
"""

from __future__ import annotations

import contextlib
import errno
import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from markertrace.errors import MarkertraceError, Refused
from markertrace.exits import unwinding_on_sigterm

#: For a file that is read whole, such as a diff, a manifest or one of vLLM's sources.
MAX_SMALL_FILE_BYTES = 8 << 20
_OWN_DESCRIPTORS = "/proc/self/fd"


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


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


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
    """Write a command's output. It gets its name only once it is whole, so no kill leaves a part of it there."""
    chunks = [content] if isinstance(content, bytes) else content
    folder = os.path.dirname(path) or "."
    try:
        descriptor = _open_nameless(folder)
        if descriptor is None:
            _write_by_way_of_a_hidden_file(path, chunks)
            return
        with open(descriptor, "wb") as file:
            file.writelines(chunks)
            file.flush()
            # Python follows the link in /proc only when it is given a descriptor, which is otherwise unused.
            os.link(f"{_OWN_DESCRIPTORS}/{descriptor}", path, src_dir_fd=descriptor)
    except FileExistsError:
        raise _exists(path) from None
    except OSError as error:
        raise MarkertraceError(f"Cannot write {path}: {error.strerror}. Choose another place.") from None


def _open_nameless(folder: str) -> int | None:
    """A file that vanishes with the process. Only Linux has them, and not on NFS."""
    if hasattr(os, "O_TMPFILE") and os.path.isdir(_OWN_DESCRIPTORS):
        with contextlib.suppress(OSError):
            return os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666)
    return None


def _write_by_way_of_a_hidden_file(path: str | os.PathLike[str], chunks: Iterable[bytes]) -> None:
    """Only SIGKILL leaves the hidden file behind."""
    hidden = Path(path).with_name(f".markertrace-{os.urandom(8).hex()}.partial")
    with unwinding_on_sigterm():
        try:
            with hidden.open("xb") as file:
                file.writelines(chunks)
            require_new(path)
            hidden.rename(path)
        finally:
            hidden.unlink(missing_ok=True)


@contextlib.contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Gives a draft to fill, which becomes `path` if the block ends well.

    Only SIGKILL leaves the draft behind. It is hidden, and the next try for the same path removes it.
    """
    require_new(path)
    hidden = path.with_name(f".{path.name}.partial")
    with unwinding_on_sigterm():
        hidden.mkdir(mode=0o700, exist_ok=True)
        with locked(hidden, wait=False):
            try:
                draft = hidden / "draft"
                shutil.rmtree(draft, ignore_errors=True)
                draft.mkdir()
                yield draft
                require_new(path)
                draft.rename(path)
            finally:
                shutil.rmtree(hidden)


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
