"""Holds values in a temporary file, so that memory does not grow with the tokens."""

from __future__ import annotations

import marshal
import os
import tempfile
from collections.abc import Sequence
from typing import Any, NewType

from markertrace.errors import MarkertraceError

#: Where a value lies: its file's descriptor, its offset and its size. Forked workers share descriptors, so any of them
#: can read it. It is packed into one integer, as an index of 100,000 requests holds several for each.
Place = NewType("Place", int)
_FIELD_RANGE = 1 << 48


def _pack(descriptor: int, offset: int, size: int) -> Place:
    return Place((descriptor * _FIELD_RANGE + offset) * _FIELD_RANGE + size)


def read(place: int) -> Any:
    rest, size = divmod(place, _FIELD_RANGE)
    descriptor, offset = divmod(rest, _FIELD_RANGE)
    if hasattr(os, "pread"):
        return marshal.loads(os.pread(descriptor, size, offset))
    os.lseek(descriptor, offset, os.SEEK_SET)  # on Windows, where no worker shares the file's position
    return marshal.loads(os.read(descriptor, size))


class Spool:
    """Its places are valid for as long as it is referred to. Only one process may append to it."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115

    def __del__(self) -> None:
        self._file.close()

    def append(self, values: Sequence[Any]) -> list[Place]:
        """`values` are made of built-in types only."""
        descriptor = self._file.fileno()
        blobs = [marshal.dumps(value, 2) for value in values]
        places = []
        offset = os.lseek(descriptor, 0, os.SEEK_END)
        for blob in blobs:
            places.append(_pack(descriptor, offset, len(blob)))
            offset += len(blob)
        try:
            with open(descriptor, "wb", buffering=1 << 20, closefd=False) as file:
                file.writelines(blobs)
        except OSError as error:
            raise MarkertraceError(
                f"Cannot write a temporary file: {error.strerror}. Set TMPDIR to a folder with room for the logs."
            ) from None
        return places
