"""Tells whoever is watching how far a run has come."""

from __future__ import annotations

import contextlib
import os
import time

from markertrace.plans.recording.events import CommandResult, Event, Phase, RunStopped, Sending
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
    "restore": "Putting things back. Ctrl-C does not interrupt this",
    "seal": "Analyzing and sealing",
}


class Progress:
    def __init__(self) -> None:
        self._began = time.monotonic()
        self._last_said = self._began

    def show_event(self, event: Event) -> None:
        if isinstance(event, Phase) and event.name in _PHASE_TEXT:
            self.say(_PHASE_TEXT[event.name])
        elif isinstance(event, Sending):
            self.say(f"Request {event.number}: {event.name}")
        elif isinstance(event, CommandResult) and event.problem:
            self.say(f"{event.what} {event.problem}")
            for line in event.command_output.splitlines()[-MAX_OUTPUT_LINES:]:
                self.say(f"  {shorten(line, 300)}")
        elif isinstance(event, RunStopped):
            self.say(f"Stopping: {event.code}")

    def remind(self, text: str) -> None:
        """Say this only if nothing has been said for a while, so a wait may call it as often as it likes."""
        if time.monotonic() - self._last_said >= REMINDER_S:
            self.say(text)

    def say(self, text: str) -> None:
        self._last_said = time.monotonic()
        line = f"[{self._last_said - self._began:4.0f} s] {printable(text)}\n"
        with contextlib.suppress(OSError):  # a terminal that is gone must not stop a restoration
            os.write(_STDERR, line.encode(errors="replace"))
