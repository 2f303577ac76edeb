"""Ctrl-C, SIGQUIT, SIGTERM and a lost terminal end a plan's work, and never its restoration."""

from __future__ import annotations

import asyncio
import signal
from collections.abc import Awaitable, Callable
from typing import Any

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


class Interruption:
    """A context manager for the main thread. Inside it, only what is awaited through `allow` can be interrupted."""

    def __init__(self) -> None:
        self.name: str | None = None
        self._cancel: Callable[[], object] | None = None
        self._handlers: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Interruption:
        # A signal that the caller ignores, as nohup does, stays ignored.
        wanted = [number for number in _SIGNALS if signal.getsignal(number) is not signal.SIG_IGN]
        self._handlers = {number: signal.signal(number, self._on_signal) for number in wanted}
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def _on_signal(self, number: int, frame: object) -> None:
        if self.name is None:
            self.name = signal.Signals(number).name
            if self._cancel:
                self._cancel()

    def check(self) -> None:
        """For work that blocks, and so cannot be cancelled from outside."""
        if self.name:
            raise asyncio.CancelledError

    async def allow(self, work: Awaitable[None]) -> None:
        """Raises CancelledError if a signal came before the work was done."""
        task, loop = asyncio.ensure_future(work), asyncio.get_running_loop()
        self._cancel = lambda: loop.call_soon_threadsafe(task.cancel)
        if self.name:
            task.cancel()
        try:
            await task
        finally:
            self._cancel = None
