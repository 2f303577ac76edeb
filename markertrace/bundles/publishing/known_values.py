"""Finds known private values in a text.

One pattern of all the values would slow down with each one added, so they are indexed by how they begin.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator

#: What stands for a private value. It has a prefix because real machines are named host-1 and gpu-2 too.
ANON_LABEL = re.compile(r"anon-[a-z-]{1,20}-\d+")
#: A value is indexed by its head, which is at most this many of its first characters.
_MAX_HEAD = 64
#: A value this long is no accident, so it is found even inside a word.
_MIN_LENGTH_INSIDE_A_WORD = 16
_ALPHANUMERIC = re.compile(r"[A-Za-z0-9]")
_MORE_PATH = re.compile(r"[\w/-]|\.\w")


class KnownValues:
    def __init__(self) -> None:
        #: The lengths of the heads that begin with two given characters. "an" makes a search stop at each label.
        self._head_lengths: dict[str, set[int]] = {"an": set()}
        self._values_by_head: dict[str, set[str]] = {}

    def __contains__(self, value: str) -> bool:
        return value in self._values_by_head.get(value[:_MAX_HEAD], ())

    def add(self, value: str) -> None:
        head = value[:_MAX_HEAD]
        self._head_lengths.setdefault(head[:2], set()).add(len(head))
        self._values_by_head.setdefault(head, set()).add(value)

    def find(self, text: str) -> Iterator[tuple[int, str]]:
        """Each value in the text, with its index. The longest wins, and none is found inside a label."""
        if not self._values_by_head:
            return
        beginnings = self._head_lengths
        end = 0
        for at in range(len(text)):
            if at < end or (text[at : at + 2] not in beginnings and text[at] not in beginnings):
                continue
            if label := ANON_LABEL.match(text, at):
                end = label.end()
            elif value := max(self._values_at(text, at), key=len, default=""):
                end = at + len(value)
                yield at, value

    def replace(self, text: str, label_of: Callable[[str], str]) -> str:
        parts = []
        end = 0
        for at, value in self.find(text):
            parts += [text[end:at], label_of(value)]
            end = at + len(value)
        return "".join([*parts, text[end:]])

    def _values_at(self, text: str, at: int) -> Iterator[str]:
        head_lengths = self._head_lengths.get(text[at : at + 2], ())
        for length in (*head_lengths, 1):  # a value of one character has no first two
            for value in self._values_by_head.get(text[at : at + length], ()):
                if text.startswith(value, at) and _stands_alone(value, text, at):
                    yield value


def _stands_alone(value: str, text: str, at: int) -> bool:
    """`node1` does not in `node10`. Nor does a folder in a longer path, which the pattern for paths takes whole."""
    is_short = len(value) < _MIN_LENGTH_INSIDE_A_WORD
    end = at + len(value)
    if is_short and at > 0 and _ALPHANUMERIC.match(text, at - 1):
        return False
    if value.startswith("/"):
        return not _MORE_PATH.match(text, end)
    return not (is_short and _ALPHANUMERIC.match(text, end))
