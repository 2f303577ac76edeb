"""Reads one hunk of a unified diff. Where a hunk may be placed is for each caller to say."""

from __future__ import annotations

import re
from collections import deque
from dataclasses import dataclass

HUNK_HEADER = re.compile(r"@@ -(\d{1,9})(?:,(\d{1,9}))? \+\d{1,9}(?:,(\d{1,9}))? @@")
#: What a hunk's line may begin with. An empty line is context whose one space an editor has trimmed.
_CONTEXT = (" ", "")
_REMOVED = "-"
_ADDED = "+"
_NO_NEWLINE_NOTE = "\\ "


@dataclass(frozen=True)
class Hunk:
    header: str
    #: The line that its header names, from 1.
    line: int
    #: The file's lines before and after it, each with its newline.
    old: list[str]
    new: list[str]
    #: Whether it has as many lines as its header says.
    is_whole: bool
    ends_in_context: bool


def take_hunk(lines: deque[str]) -> Hunk | None:
    """Take the hunk that `lines` begin with, or return None if they begin with none."""
    numbers = HUNK_HEADER.match(lines[0]) if lines else None
    if numbers is None:
        return None
    header = lines.popleft()
    line, old_size, new_size = map(int, numbers.groups(default="1"))
    old: list[str] = []
    new: list[str] = []
    sign = ""
    while len(old) < old_size or len(new) < new_size:
        if not lines or lines[0][:1] not in (*_CONTEXT, _REMOVED, _ADDED):
            break
        sign, text = _take_line(lines)
        if sign != _ADDED:
            old.append(text)
        if sign != _REMOVED:
            new.append(text)
    is_whole = (len(old), len(new)) == (old_size, new_size)
    return Hunk(header, line, old, new, is_whole, ends_in_context=sign in _CONTEXT)


def _take_line(lines: deque[str]) -> tuple[str, str]:
    """Its sign, and its text as the file has it."""
    line = lines.popleft()
    sign, text = line[:1], line[1:]
    if lines and lines[0].startswith(_NO_NEWLINE_NOTE):
        lines.popleft()
        return sign, text
    return sign, text + "\n"
