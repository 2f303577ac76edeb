"""Output files that never replace anything and never stay half written."""

from __future__ import annotations

import os
from collections.abc import Iterable

from markertrace.errors import MarkertraceError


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
