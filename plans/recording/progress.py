"""Tells whoever is watching how far a run has come."""

from __future__ import annotations

import contextlib
import os
import time

from markertrace.plans.recording.events import Event, Phase, Ran, Sending, Stopped
from markertrace.text import printable, shorten

EVERY_S = 10
_LAST_LINES = 10
_PHASES = {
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
        self._began = self._last = time.monotonic()

    def __call__(self, event: Event) -> None:
        if isinstance(event, Phase) and event.name in _PHASES:
            self.say(_PHASES[event.name])
        elif isinstance(event, Sending):
            self.say(f"Request {event.number}: {event.name}")
        elif isinstance(event, Ran) and event.problem:
            self.say(f"{event.what} {event.problem}")
            for line in event.command_output.splitlines()[-_LAST_LINES:]:
                self.say(f"  {shorten(line, 300)}")
        elif isinstance(event, Stopped):
            self.say(f"Stopping: {event.code}")

    def still(self, text: str) -> None:
        if time.monotonic() - self._last >= EVERY_S:
            self.say(text)

    def say(self, text: str) -> None:
        self._last = time.monotonic()
        with contextlib.suppress(OSError):  # a terminal that is gone must not stop a restoration
            os.write(2, f"[{self._last - self._began:4.0f} s] {printable(text)}\n".encode(errors="replace"))
