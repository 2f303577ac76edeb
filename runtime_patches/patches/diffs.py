"""Unified diffs, applied exactly: lines may have moved, but never differ."""

from __future__ import annotations

import re
from collections import deque
from dataclasses import dataclass

from markertrace.errors import MarkertraceError, Refused
from markertrace.runtime_patches.builds.files import is_inside
from markertrace.runtime_patches.patches.hunks import HUNK_HEADER, take_hunk
from markertrace.text import shorten

_UNSUPPORTED = re.compile(
    r"GIT binary patch|Binary files |(rename|copy) from |deleted file mode |Only in .*: "
    r"|new file mode 1[26]0000|index \w+\.\.\w+ 1[26]0000"  # Links and submodules.
)
# `diff -N` dates a missing file at the epoch, in local time.
_NO_FILE = re.compile(r"(---|\+\+\+) (/dev/null|.*\t(1970-01-01|1969-12-31) \d\d:\d\d:00)")
_GIT_HEADER = re.compile(r"(old|new|new file) mode \d+$|index \w+\.\.\w+")
# The id of git's empty blob, under SHA-1 and under SHA-256.
_NEW_AND_EMPTY = re.compile(r"index 0+\.\.(e69de29|473a0f4)")
_ONLY_TEXT = "A patch can only change or add text files"


@dataclass(frozen=True)
class EncodedHunk:
    """A hunk as bytes, with the index of its first line."""

    start: int
    old: tuple[bytes, ...]
    new: tuple[bytes, ...]


@dataclass(frozen=True)
class FileDiff:
    path: str
    creates: bool
    hunks: tuple[EncodedHunk, ...]

    def apply(self, content: bytes | None) -> bytes:
        if self.creates != (content is None):
            state = "exists already" if self.creates else "does not exist"
            raise Refused(f"{self.path} {state}. Make the diff against the build that you pin it to.")
        lines = tuple((content or b"").splitlines(keepends=True))
        result: list[bytes] = []
        done = 0
        for hunk in self.hunks:
            at = self._locate(hunk, lines, done)
            result += [*lines[done:at], *hunk.new]
            done = at + len(hunk.old)
        return b"".join([*result, *lines[done:]])

    def _locate(self, hunk: EncodedHunk, lines: tuple[bytes, ...], first: int) -> int:
        """Where the hunk goes: at its own line, or else at the only place from `first` on that it fits."""
        size = len(hunk.old)
        places = [at for at in range(first, len(lines) - size + 1) if lines[at : at + size] == hunk.old]
        if hunk.start in places:
            return hunk.start
        if len(places) == 1 and size:
            return places[0]
        problem = f"matches {len(places)} other places" if places and size else "matches nothing"
        raise Refused(
            f"The hunk for line {hunk.start + 1} of {self.path} {problem}. "
            "Make the diff against the build that you pin it to."
        )


def parse(text: str) -> tuple[FileDiff, ...]:
    """The change to each file. Text around the hunks, such as a commit message, is passed over."""
    lines = deque(text.removesuffix("\n").split("\n"))
    files: dict[str, FileDiff] = {}
    while lines:
        line = lines.popleft()
        _require_supported(line)
        if HUNK_HEADER.match(line):
            raise _bad(f"has a hunk that follows no file or hunk: `{shorten(line)}`")
        change = None
        if line.startswith("diff --git "):
            change = _empty_file(line, lines)
        elif line.startswith("--- ") and lines and lines[0].startswith("+++ "):
            change = _file(line, lines.popleft(), lines)
        if change is None:
            continue
        if change.path in files:
            raise _bad(f"changes {change.path} twice", "Squash it into one diff")
        files[change.path] = change
    if not files and "\x1b[" in text:
        raise _bad("holds colour codes", "Write it with `git diff --no-color`")
    if not files:
        raise _bad("changes no file")
    return tuple(files.values())


def _require_supported(line: str) -> None:
    if _UNSUPPORTED.match(line):
        raise _bad(f"says `{shorten(line)}`", _ONLY_TEXT)


def _file(old_header: str, new_header: str, lines: deque[str]) -> FileDiff:
    if new_header.startswith("+++ /dev/null"):
        raise _bad(f"deletes {shorten(old_header[4:])}", _ONLY_TEXT)
    path = _path(new_header[4:])
    hunks = _hunks(lines, path)
    # Some builds date every file at the epoch, so the date alone does not show that a file is missing.
    if _NO_FILE.match(new_header) and hunks[0].start == 0 and not any(hunk.new for hunk in hunks):
        raise _bad(f"deletes {path}", _ONLY_TEXT)
    creates = bool(_NO_FILE.match(old_header)) and not any(hunk.old or hunk.start for hunk in hunks)
    return FileDiff(path, creates, hunks)


def _empty_file(header: str, lines: deque[str]) -> FileDiff | None:
    """Take git's header lines. They are a whole change only for a new, empty file, which has no hunk."""
    index = ""
    while lines and _GIT_HEADER.match(lines[0]):
        line = lines.popleft()
        _require_supported(line)
        if line.startswith("index "):
            index = line
    if not index or (lines and lines[0].startswith("--- ")):
        return None
    names = header.removeprefix("diff --git ").strip()
    second = names[len(names) // 2 + 1 :]  # `a/NAME b/NAME` is halved, as a name may have spaces
    if _NEW_AND_EMPTY.match(index):
        return FileDiff(_path(second), creates=True, hunks=())
    _require_supported(lines[0] if lines else "")
    raise _bad(f"has no hunk for {shorten(second)}")


def _path(name: str) -> str:
    """A header's file name as a path that begins with vllm/."""
    given = name.split("\t")[0].strip()
    path = given.removeprefix("b/")
    if path == given and not path.startswith("vllm/") and "/vllm/" in path:
        # A checkout is called vllm too, and the package holds no folder of that name.
        path = path[path.rindex("/vllm/") + 1 :]
    if not (is_inside(path) and path.startswith("vllm/")):
        raise _bad(f"changes {shorten(given)}, which is outside vllm/")
    if path.startswith("vllm/markertrace-") or "/.wh." in path:
        raise _bad(f"changes {shorten(given)}, which is a reserved name", "Leave that file out")
    return path


def _hunks(lines: deque[str], path: str) -> tuple[EncodedHunk, ...]:
    hunks = []
    while hunk := take_hunk(lines):
        runs_on = bool(lines) and _is_a_changed_line(lines[0])
        if runs_on or not hunk.is_whole:
            raise _bad(f"has a hunk for line {hunk.line} of {path} whose length is not the one in its header")
        start = hunk.line - 1 if hunk.old else hunk.line  # one that only inserts names the line before its place
        hunks.append(EncodedHunk(start, tuple(map(str.encode, hunk.old)), tuple(map(str.encode, hunk.new))))
    if not hunks:
        raise _bad(f"has no hunk for {path}")
    return tuple(hunks)


def _is_a_changed_line(line: str) -> bool:
    """The next file's header and a mail's signature also begin with a dash."""
    return line.startswith(("+", "-")) and not line.startswith("--- ") and line.rstrip() != "--"


def _bad(problem: str, way_out: str = "Write it with `git diff -- vllm` in a vLLM checkout") -> MarkertraceError:
    return MarkertraceError(f"The diff {problem}. {way_out}.")
