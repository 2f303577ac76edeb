"""Shows that a long scan or push is going on. Short ones print nothing."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator

FIRST_LINE_S, LATER_LINES_S = 3.0, 15.0


@contextlib.contextmanager
def showing_progress(describe: Callable[[], str]) -> Iterator[None]:
    """Whole lines on standard error, as these commands mostly run in CI."""
    began, done = time.monotonic(), threading.Event()

    def report() -> None:
        wait_s = FIRST_LINE_S
        while not done.wait(wait_s):
            print(f"{describe()} ({time.monotonic() - began:.0f} s)", file=sys.stderr, flush=True)
            wait_s = LATER_LINES_S

    reporter = threading.Thread(target=report, daemon=True)
    reporter.start()
    try:
        yield
    finally:
        done.set()
        reporter.join()
