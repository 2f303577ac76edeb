"""Holds the records of many requests on disk, so that memory does not grow with the tokens."""

from __future__ import annotations

import marshal
import os
from typing import IO, Any

from markertrace.errors import MarkertraceError

#: A value's file descriptor, offset and size, in one integer. Forked workers share descriptors, and so can read it.
Place = int
_BITS = 48
_MASK = (1 << _BITS) - 1


class Spool:
    def __init__(self) -> None:
        import tempfile

        self._file: IO[bytes] = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self.descriptor = self._file.fileno()

    def __del__(self) -> None:
        self._file.close()


def append(descriptor: int, values: list[Any]) -> list[Place]:
    """Only one process may append to a descriptor."""
    places, blobs = [], [marshal.dumps(value, 2) for value in values]
    offset = os.lseek(descriptor, 0, os.SEEK_END)
    for blob in blobs:
        places.append((descriptor << _BITS | offset) << _BITS | len(blob))
        offset += len(blob)
    try:
        with open(descriptor, "wb", buffering=1 << 20, closefd=False) as file:
            file.writelines(blobs)
    except OSError as error:
        raise MarkertraceError(
            f"Cannot write a temporary file: {error.strerror}. Set TMPDIR to a folder with room for the logs."
        ) from None
    return places


def read(place: Place) -> Any:
    return marshal.loads(os.pread(place >> 2 * _BITS, place & _MASK, place >> _BITS & _MASK))
