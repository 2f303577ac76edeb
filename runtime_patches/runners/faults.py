"""Reports a fault of markertrace's own that was kept from vLLM."""

from __future__ import annotations

import contextlib
import traceback

from markertrace.runtime_patches.runners.refusals import say

_reported: set[tuple[str, type]] = set()


def report_fault(where: str, error: Exception) -> None:
    """Say it once for each place and kind of error. The error's message is left out, as it could quote a user."""
    if (where, type(error)) in _reported:
        return
    _reported.add((where, type(error)))
    frames = traceback.extract_tb(error.__traceback__)
    place = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
    with contextlib.suppress(OSError):  # standard error may be closed
        say(f"{where} failed ({type(error).__name__}{place}). Requests are served as usual. Report this with the log.")
