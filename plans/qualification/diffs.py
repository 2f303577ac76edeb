"""Applies a model's unified diff to one file in memory, as strictly as `git apply`."""

from __future__ import annotations

import re
from collections import deque

from markertrace.plans.qualification.failures import AttemptFailed, quoted
from markertrace.runtime_patches.patches.hunks import Hunk, take_hunk

_PREAMBLE = ("diff --git ", "index ")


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


def _read_hunk(lines: deque[str]) -> Hunk:
    hunk = take_hunk(lines)
    if hunk is None:
        raise _does_not_apply(f"{quoted(lines[0])} is outside every hunk, by the lengths in the hunk headers")
    if not hunk.is_whole:
        sizes = f"{len(hunk.old)} old lines and {len(hunk.new)} new ones"
        raise _does_not_apply(f"the hunk {quoted(hunk.header)} has {sizes}")
    return hunk


def _locate(hunk: Hunk, file: list[str], not_before: int) -> int:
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
