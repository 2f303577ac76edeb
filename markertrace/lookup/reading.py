"""Reads plain files into one buffer, as new memory for each block would cost more than searching it does."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterator
from typing import NamedTuple

from markertrace.analyzers.inputs import sources
from markertrace.analyzers.inputs.sources import Source

#: Smaller blocks cost more in calls, and larger ones no longer fit a processor's cache.
BLOCK = 4 << 20
_SIGNATURE_BYTES = 16


class Block(NamedTuple):
    """Whole lines. The bytes from `end` on are left over from earlier use."""

    data: bytes | bytearray
    end: int

    def line_at(self, position: int) -> tuple[int, int]:
        """Where the line begins, and where the next does."""
        return self.data.rfind(b"\n", 0, position) + 1, self.data.index(b"\n", position) + 1


class BlockReader:
    def __init__(self) -> None:
        self._buffer = bytearray(BLOCK)

    def blocks(self, source: Source, damaged: Callable[[str], object]) -> Iterator[Block]:
        """The lines that `sources.blocks` gives. Each block is valid only until the next is asked for."""
        if source.size is None or source.content is not None or not _is_plain(source):
            for data in sources.blocks(source, sources.ignore, damaged):
                yield Block(data, len(data))
            return
        with sources.naming_errors(source), io.FileIO(source.path) as file:
            yield from self._blocks_of(file, source, source.size)

    def _blocks_of(self, file: io.FileIO, source: Source, size: int) -> Iterator[Block]:
        offset = 0
        while offset < size:
            file.seek(offset)
            count = file.readinto(memoryview(self._buffer)[: size - offset]) or 0
            end = self._buffer.rfind(b"\n", 0, count) + 1
            if end:
                yield Block(self._buffer, end)
                offset += end
            elif count > sources.MAX_LINE:
                raise sources.line_too_long(source.name)
            elif count < len(self._buffer):  # the last line has no newline
                yield Block(self._buffer[:count] + b"\n", count + 1)
                return
            else:
                self._buffer = bytearray(min(2 * count, sources.MAX_LINE + 1))


def _is_plain(source: Source) -> bool:
    signature = b"".join(sources.stored_bytes(source._replace(size=_SIGNATURE_BYTES), sources.ignore))
    return sources.is_read_as_stored(signature)
