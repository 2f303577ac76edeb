"""Applies a model's unified diff to one file in memory, as strictly as `git apply`."""

from __future__ import annotations

import re
from collections import deque
from dataclasses import dataclass

from markertrace.plans.qualification.failures import Failed, quoted

_HUNK = re.compile(r"@@ -(\d{1,9})(?:,(\d{1,9}))? \+\d{1,9}(?:,(\d{1,9}))? @@")
_PREAMBLE = ("diff --git ", "index ")


@dataclass(frozen=True)
class _Hunk:
    line: int
    old: list[str]
    new: list[str]
    ends_in_context: bool


def apply_diff(diff: str, path: str, before: str) -> str:
    lines = deque(diff.strip("\n").split("\n"))
    while lines and lines[0].startswith(_PREAMBLE):
        lines.popleft()
    for mark, prefix in (("--- ", "a/"), ("+++ ", "b/")):
        header = lines.popleft() if lines else ""
        if header.split("\t")[0] not in (f"{mark}{prefix}{path}", f"{mark}{path}"):
            raise _no(f"it has {quoted(header)} where {quoted(mark + prefix + path)} belongs")
    if not lines:
        raise _no("it has no hunk")
    file = re.findall(r"[^\n]*\n|[^\n]+", before)
    result: list[str] = []
    done = 0
    while lines:
        hunk = _read_hunk(lines)
        at = _locate(hunk, file, done)
        result += file[done:at] + hunk.new
        done = at + len(hunk.old)
    return "".join(result + file[done:])


def _read_hunk(lines: deque[str]) -> _Hunk:
    header = lines.popleft()
    if not (numbers := _HUNK.match(header)):
        raise _no(f"{quoted(header)} is outside every hunk, by the lengths in the hunk headers")
    first, old_size, new_size = (int(number or 1) for number in numbers.groups())
    old: list[str] = []
    new: list[str] = []
    sides = {" ": (old, new), "": (old, new), "-": (old,), "+": (new,)}
    line = ""
    while lines and lines[0][:1] in sides and (len(old) < old_size or len(new) < new_size):
        line = lines.popleft()
        ending = "" if lines and lines[0].startswith("\\ ") and lines.popleft() else "\n"
        for side in sides[line[:1]]:
            side.append(line[1:] + ending)
    if (len(old), len(new)) != (old_size, new_size):
        raise _no(f"the hunk {quoted(header)} has {len(old)} old lines and {len(new)} new ones")
    return _Hunk(first, old, new, line[:1] in (" ", ""))


def _locate(hunk: _Hunk, file: list[str], first: int) -> int:
    """A hunk may have moved, unless it claims the file's start, or its lack of context claims the end."""
    size = len(hunk.old)
    matches = [at for at in range(first, len(file) - size + 1) if file[at : at + size] == hunk.old]
    allowed = [at for at in matches if (hunk.line > 1 or at == 0) and (hunk.ends_in_context or at + size == len(file))]
    if allowed:
        return min(allowed, key=lambda at: abs(at + 1 - hunk.line))
    if matches:
        raise _no(f"the hunk for line {hunk.line} lacks the context that would place it")
    if stray := [line for line in hunk.old if line not in file]:
        raise _no(f"the file has no line {quoted(stray[0])}")
    raise _no(f"the file does not have the lines of the hunk for line {hunk.line} in that order")


def _no(problem: str) -> Failed:
    return Failed("diff_does_not_apply", f"The diff does not apply: {problem}.")
