"""Finds known values in a text, in time that does not grow with their number as one big pattern's would."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator

#: With a prefix, because real machines are named host-1 and gpu-2 too.
LABEL = re.compile(r"anon-[a-z-]{1,20}-\d+")
_SHORT, _HEAD = 16, 64
_ALPHANUMERIC = re.compile(r"[A-Za-z0-9]")
_MORE_PATH = re.compile(r"[\w/-]|\.\w")


class Finder:
    def __init__(self) -> None:
        #: By their first two characters, how long the values' heads are; and by head, the values.
        self._lengths: dict[str, set[int]] = {"an": set()}
        self._values: dict[str, set[str]] = {}

    def add(self, value: str) -> None:
        self._lengths.setdefault(value[:2], set()).add(min(len(value), _HEAD))
        self._values.setdefault(value[:_HEAD], set()).add(value)

    def find(self, text: str) -> Iterator[tuple[int, str]]:
        """The longest value at each place, and none inside a label."""
        end, lengths = 0, self._lengths
        for at in range(len(text) if self._values else 0):
            if at < end or (text[at : at + 2] not in lengths and text[at] not in lengths):
                continue
            if label := LABEL.match(text, at):
                end = label.end()
            elif value := max(self._at(text, at), key=len, default=""):
                end = at + len(value)
                yield at, value

    def replace(self, text: str, label_of: Callable[[str], str]) -> str:
        parts, end = list[str](), 0
        for at, value in self.find(text):
            parts += text[end:at], label_of(value)
            end = at + len(value)
        return "".join([*parts, text[end:]])

    def _at(self, text: str, at: int) -> Iterator[str]:
        for length in (*self._lengths.get(text[at : at + 2], ()), 1):
            for value in self._values.get(text[at : at + length], ()):
                if text.startswith(value, at) and _is_whole(value, text, at):
                    yield value


def _is_whole(value: str, text: str, at: int) -> bool:
    """So that `node1` leaves `node10` alone, and a folder takes the rest of a path to the path pattern."""
    short, end = len(value) < _SHORT, at + len(value)
    if short and at and _ALPHANUMERIC.match(text, at - 1):
        return False
    return not (_MORE_PATH.match(text, end) if value.startswith("/") else short and _ALPHANUMERIC.match(text, end))
