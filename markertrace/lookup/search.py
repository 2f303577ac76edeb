"""Finds texts in a block of bytes, about as fast as the block can be read."""

from __future__ import annotations

from collections.abc import Collection, Iterator

import numpy as np
from stringzilla import Str

from markertrace.lookup.reading import Block

#: So many bytes stay in the processor's cache while each text is looked for in turn.
WINDOW = 256 << 10
_KEY_BYTES = np.dtype(np.uint64).itemsize


def positions_of(texts: Collection[bytes], block: Block) -> Iterator[int]:
    """Where any of a few texts begins, in no order."""
    content = _searchable(block)
    for start in range(0, block.end, WINDOW):
        for text in texts:
            end = min(start + WINDOW + len(text) - 1, block.end)
            position = content.find(text, start, end)
            while position >= 0:
                yield position
                position = content.find(text, position + 1, end)


def first_and_last(text: bytes, block: Block) -> list[int]:
    """Where the text first begins and where it last does, or nothing."""
    content = _searchable(block)
    first = content.find(text)
    return [first, content.rfind(text)] if first >= 0 else []


def _searchable(block: Block) -> Str:
    return Str(memoryview(block.data)[: block.end])


class ManyTexts:
    """Thousands of texts with one first byte. Each is known by its first eight bytes, so a match may be a false one."""

    def __init__(self, texts: Collection[bytes]) -> None:
        (self._first_byte,) = {text[0] for text in texts}
        self._keys = np.sort(np.frombuffer(b"".join(text[:_KEY_BYTES] for text in texts), np.uint64))

    def positions(self, block: Block) -> list[int]:
        if block.data.find(self._first_byte, 0, block.end) < 0:
            return []
        content = np.frombuffer(block.data, np.uint8, block.end)
        starts = np.flatnonzero(content == self._first_byte)
        keys = content.take(starts[:, None] + np.arange(_KEY_BYTES), mode="clip").view(np.uint64).ravel()
        nearest = self._keys.take(np.searchsorted(self._keys, keys), mode="clip")
        return list(starts[nearest == keys].tolist())
