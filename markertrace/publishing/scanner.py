"""Runs the Kingfisher secret scanner, offline."""

from __future__ import annotations

import ctypes
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

from kingfisher import get_binary_path

from markertrace.errors import MarkertraceError
from markertrace.text import shorten

#: Left to itself, it looks for updates, and tries each key that it finds on that key's service.
_OFFLINE = ("--no-update-check", "--no-validate")
_EVERYTHING = ("--confidence=low", "--max-file-size=0", "--no-ignore")
_EXIT_CODES = (0, 200)  # without findings, and with some
_PR_SET_PDEATHSIG = 1


def secrets_in(text: str, scratch: Path) -> list[tuple[int, str, str]]:
    """Of each find: its line, the secret, and the name of the rule. `scratch` is a folder that the caller removes."""
    (scratch / "texts.txt").write_bytes(text.encode(errors="replace"))
    done = subprocess.run(
        [get_binary_path(), "scan", "texts.txt", *_OFFLINE, *_EVERYTHING, "--jobs=1", "--quiet", "--format=jsonl"],
        cwd=scratch,
        env=os.environ | {"TMPDIR": str(scratch.absolute())},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        preexec_fn=_end_with_the_parent if sys.platform == "linux" else None,
    )
    if done.returncode not in _EXIT_CODES:
        said = shorten(done.stderr.decode(errors="replace").strip(), 300)
        raise MarkertraceError(f"The secret scanner exited with {done.returncode}: {said}. Reinstall kingfisher-bin.")
    finds = [each for each in map(json.loads, done.stdout.splitlines()) if "finding" in each]
    return [(each["finding"]["line"], each["finding"]["snippet"], each["rule"]["name"]) for each in finds]


def _end_with_the_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
