"""Tells whoever is watching how far a run has come."""

from __future__ import annotations

import contextlib
import os
import time
from dataclasses import dataclass, field

from markertrace.plans.recording.events import (
    CommandResult,
    Event,
    Phase,
    Replied,
    RunStopped,
    Sending,
    SweepHit,
    SweepStarted,
)
from markertrace.text import printable, shorten

#: The silence after which a wait says what it is waiting for.
REMINDER_S = 10
MAX_OUTPUT_LINES = 10
_STDERR = 2
_PHASE_TEXT = {
    "before": "Recording the incumbent",
    "stop-incumbent": "Stopping the incumbent",
    "start-candidate": "Starting the server",
    "inspect": "Checking the receipts and the server",
    "inspect-again": "Inspecting the server again",
    "restore": "Stopping what the run started, and restoring what it stopped. Ctrl-C does not interrupt this",
    "seal": "Analyzing and sealing",
}


@dataclass
class _SweepPace:
    requests: int
    ended: int = 0
    began: float = field(default_factory=time.monotonic)

    def __str__(self) -> str:
        left_s = (time.monotonic() - self.began) / self.ended * (self.requests - self.ended)
        left = f"{left_s / 60:.0f} min" if left_s > 120 else f"{left_s:.0f} s"
        return f"{self.ended:,} of {self.requests:,} requests done; the rest would take about {left}"


class Progress:
    def __init__(self) -> None:
        self._began = time.monotonic()
        self._last_said = self._began
        self._sweep: _SweepPace | None = None

    def show_event(self, event: Event) -> None:
        if isinstance(event, Phase) and event.name in _PHASE_TEXT:
            self.say(_PHASE_TEXT[event.name])
        elif isinstance(event, Sending) and not self._sweep:
            self.say(f"Request {event.number}: {event.name}")
        elif isinstance(event, CommandResult) and event.problem:
            self.say(f"{event.what} {event.problem}")
            for line in event.command_output.splitlines()[-MAX_OUTPUT_LINES:]:
                self.say(f"  {shorten(line, 300)}")
        elif isinstance(event, RunStopped):
            self.say(f"Stopping: {event.code}")
        else:
            self._show_sweep(event)

    def _show_sweep(self, event: Event) -> None:
        if isinstance(event, SweepStarted):
            self._sweep = _SweepPace(event.requests)
            self.say(f"Sweeping; requests planned: {event.requests:,}")
        elif isinstance(event, Replied) and self._sweep:
            self._sweep.ended += 1
            self.remind(str(self._sweep))
        elif isinstance(event, SweepHit):
            self.say(f"{event.name} has {event.code}, so no more requests are sent")

    def remind(self, text: str) -> None:
        """Say this only if nothing has been said for a while, so a wait may call it as often as it likes."""
        if time.monotonic() - self._last_said >= REMINDER_S:
            self.say(text)

    def say(self, text: str) -> None:
        self._last_said = time.monotonic()
        line = f"[{self._last_said - self._began:4.0f} s] {printable(text)}\n"
        with contextlib.suppress(OSError):  # a terminal that is gone must not stop a restoration
            os.write(_STDERR, line.encode(errors="replace"))
