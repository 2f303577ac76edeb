"""Ctrl-C, SIGQUIT, SIGTERM and a lost terminal end a plan's work, and never its restoration."""

from __future__ import annotations

import asyncio
import signal
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

#: Windows lacks the last two, and imports this module for `markertrace --help`.
_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT") if hasattr(signal, name)]
T = TypeVar("T")


class Interruption:
    """A context manager for the main thread. Inside it, only what is awaited through `allow` can be interrupted."""

    def __init__(self) -> None:
        #: Of the first signal that came. Later ones are ignored.
        self.signal_name: str | None = None
        self._cancel_work: Callable[[], object] | None = None
        self._previous_handlers: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Interruption:
        for number in _SIGNALS:
            # A signal that the caller ignores, as nohup does, stays ignored.
            if signal.getsignal(number) is not signal.SIG_IGN:
                self._previous_handlers[number] = signal.signal(number, self._on_signal)
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous_handlers.items():
            signal.signal(number, handler)

    async def allow(self, work: Awaitable[T]) -> T:
        """Await `work`. Raises CancelledError if a signal came before it was done."""
        task = asyncio.ensure_future(work)
        loop = asyncio.get_running_loop()
        self._cancel_work = lambda: loop.call_soon_threadsafe(task.cancel)
        if self.signal_name:
            task.cancel()
        try:
            return await task
        finally:
            self._cancel_work = None

    def raise_if_signalled(self) -> None:
        """For work that blocks the event loop, and so cannot be cancelled from outside."""
        if self.signal_name:
            raise asyncio.CancelledError

    def _on_signal(self, number: int, frame: object) -> None:
        if self.signal_name is None:
            self.signal_name = signal.Signals(number).name
            if self._cancel_work:
                self._cancel_work()
