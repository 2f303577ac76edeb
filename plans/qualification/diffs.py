"""Applies a model's unified diff to one file in memory, as strictly as `git apply`."""

from __future__ import annotations

import re
from collections import deque
from dataclasses import dataclass

from markertrace.plans.qualification.failures import AttemptFailed, quoted

_HUNK_HEADER = re.compile(r"@@ -(\d{1,9})(?:,(\d{1,9}))? \+\d{1,9}(?:,(\d{1,9}))? @@")
_PREAMBLE = ("diff --git ", "index ")
#: What a hunk's line may begin with. An empty line is context whose one space has been trimmed.
_CONTEXT = (" ", "")
_REMOVED, _ADDED = "-", "+"
_NO_NEWLINE_NOTE = "\\ "


@dataclass(frozen=True)
class _ModelHunk:
    #: Where its header says that it begins, from 1.
    line: int
    old: list[str]
    new: list[str]
    ends_in_context: bool


def apply_diff(diff: str, path: str, before: str) -> str:
    lines = deque(diff.strip("\n").split("\n"))
    _read_file_headers(lines, path)
    if not lines:
        raise _does_not_apply("it has no hunk")
    file = re.findall(r"[^\n]*\n|[^\n]+", before)  # str.splitlines would also split at form feeds and the like
    result: list[str] = []
    lines_used = 0
    while lines:
        hunk = _read_hunk(lines)
        start = _locate(hunk, file, not_before=lines_used)
        result += file[lines_used:start] + hunk.new
        lines_used = start + len(hunk.old)
    return "".join(result + file[lines_used:])


def _read_file_headers(lines: deque[str], path: str) -> None:
    while lines and lines[0].startswith(_PREAMBLE):
        lines.popleft()
    for mark, prefix in (("--- ", "a/"), ("+++ ", "b/")):
        header = lines.popleft() if lines else ""
        without_date, _, _ = header.partition("\t")
        if without_date not in (mark + prefix + path, mark + path):
            raise _does_not_apply(f"it has {quoted(header)} where {quoted(mark + prefix + path)} belongs")


def _read_hunk(lines: deque[str]) -> _ModelHunk:
    header = lines.popleft()
    numbers = _HUNK_HEADER.match(header)
    if not numbers:
        raise _does_not_apply(f"{quoted(header)} is outside every hunk, by the lengths in the hunk headers")
    first_line, old_size, new_size = map(int, numbers.groups(default="1"))
    old: list[str] = []
    new: list[str] = []
    sign = ""
    while len(old) < old_size or len(new) < new_size:
        if not lines or lines[0][:1] not in (*_CONTEXT, _REMOVED, _ADDED):
            break
        sign, text = _read_hunk_line(lines)
        if sign != _ADDED:
            old.append(text)
        if sign != _REMOVED:
            new.append(text)
    if (len(old), len(new)) != (old_size, new_size):
        raise _does_not_apply(f"the hunk {quoted(header)} has {len(old)} old lines and {len(new)} new ones")
    return _ModelHunk(first_line, old, new, ends_in_context=sign in _CONTEXT)


def _read_hunk_line(lines: deque[str]) -> tuple[str, str]:
    """Its sign, and its text as the file has it."""
    line = lines.popleft()
    sign, text = line[:1], line[1:]
    if lines and lines[0].startswith(_NO_NEWLINE_NOTE):
        lines.popleft()
        return sign, text
    return sign, text + "\n"


def _locate(hunk: _ModelHunk, file: list[str], not_before: int) -> int:
    """The index at which the hunk applies. Of several, it is the one nearest to where the header says."""
    size = len(hunk.old)
    matches = [start for start in range(not_before, len(file) - size + 1) if file[start : start + size] == hunk.old]
    if not matches:
        if stray := [line for line in hunk.old if line not in file]:
            raise _does_not_apply(f"the file has no line {quoted(stray[0])}")
        raise _does_not_apply(f"the file does not have the lines of the hunk for line {hunk.line} in that order")
    # As in git, a hunk for line 1 must be at the file's start, and one with no context after it must be at the end.
    if hunk.line <= 1:
        matches = [start for start in matches if start == 0]
    if not hunk.ends_in_context:
        matches = [start for start in matches if start + size == len(file)]
    if not matches:
        raise _does_not_apply(f"the hunk for line {hunk.line} lacks the context that would place it")
    return min(matches, key=lambda start: abs(start + 1 - hunk.line))


def _does_not_apply(problem: str) -> AttemptFailed:
    return AttemptFailed("diff_does_not_apply", f"The diff does not apply: {problem}.")
