"""Finds short texts in a block of bytes, faster than `bytes.find` does.

A text of seven bytes or more covers a whole aligned 32-bit word wherever it stands, and that word is one of four.
numpy compares every word of the block with those four, and only their matches are compared in full.
A shorter text is found by shorter words.
"""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Positions = NDArray[np.intp]

_WORD_SIZES = (4, 2, 1)
_EIGHT = np.dtype(np.uint64).itemsize
_NOWHERE: Positions = np.empty(0, np.intp)


class Needle:
    """A text to search for. With `then_a_digit`, it counts only where a digit follows."""

    def __init__(self, text: bytes, *, then_a_digit: bool = False) -> None:
        self._text = text
        self._then_a_digit = then_a_digit
        self._size = next(size for size in _WORD_SIZES if len(text) >= 2 * size - 1)
        # The words come from its end, as ids differ there and share their beginnings.
        last = len(text) - self._size
        self._words = [
            (offset, np.frombuffer(text, f"u{self._size}", count=1, offset=offset)[0])
            for offset in range(last - self._size + 1, last + 1)
        ]

    def positions(self, block: Bytes) -> Positions:
        """Where it begins, in no order."""
        words = block[: len(block) - len(block) % self._size].view(f"u{self._size}")
        starts = np.concatenate([_indices_of(word, words) * self._size - offset for offset, word in self._words])
        if len(starts):
            starts = starts[(starts >= 0) & (starts <= len(block) - len(self._text) - self._then_a_digit)]
        if self._then_a_digit:
            following = block.take(starts + len(self._text))
            starts = starts[(following >= ord("0")) & (following <= ord("9"))]
        for offset, byte in enumerate(self._text):
            if not len(starts):
                break
            starts = starts[block.take(starts + offset) == byte]
        return starts


class Needles:
    """Thousands of texts that begin alike. Each is known by its first eight bytes, so a match may be a false one."""

    def __init__(self, texts: Collection[bytes], common_start: bytes) -> None:
        self._start = Needle(common_start)
        self._keys = np.sort(np.frombuffer(b"".join(text[:_EIGHT] for text in texts), np.uint64))

    def positions(self, block: Bytes) -> Positions:
        starts = self._start.positions(block)
        keys = block.take(starts[:, None] + np.arange(_EIGHT), mode="clip").view(np.uint64).ravel()
        nearest = self._keys.take(np.searchsorted(self._keys, keys), mode="clip")
        matches: Positions = starts[nearest == keys]
        return matches


def _indices_of(word: np.unsignedinteger, words: NDArray[np.unsignedinteger]) -> Positions:
    """`np.flatnonzero` visits its flags one by one, so it is first given one for each eight."""
    flags = np.empty((len(words) // _EIGHT + 1, _EIGHT), np.bool_)
    flags[-1] = False
    np.equal(words, word, out=flags.ravel()[: len(words)])
    if not flags.any():
        return _NOWHERE
    groups = np.flatnonzero(flags.view(np.uint64) != 0)
    within = np.flatnonzero(flags.take(groups, axis=0))
    indices: Positions = groups.take(within // _EIGHT) * _EIGHT + within % _EIGHT
    return indices
