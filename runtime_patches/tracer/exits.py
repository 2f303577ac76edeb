"""Lets a daemon thread write what it holds before its process ends."""

from __future__ import annotations

from collections.abc import Callable
from multiprocessing.util import Finalize


def once_or_at_exit(stop: Callable[[], None]) -> Callable[[], object]:
    """A function that calls `stop` the first time. If nobody has called it, this process does so as it exits.

    `atexit` would not do: a process that multiprocessing forked skips it, and any other fork would inherit it.
    """
    return Finalize(None, stop, exitpriority=0)
