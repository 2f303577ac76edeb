"""Why an attempt did not pass."""

from __future__ import annotations

import json

from markertrace.text import shorten

EXHAUSTED, UNFINISHED = "reasoning_exhausted", "unfinished"
#: No fault of the model's: the request, the server or the way between them failed. A rehearsal waives all others.
NO_REPLY = (
    *("connection", "timeout", "too_large", "http_error", "unauthorized", "server_error", "malformed_reply"),
    *("not_streamed", "stream_unfinished", "no_usage", "wrong_model", UNFINISHED),
)


class Failed(Exception):
    """A judge's no. The code is for scripts; the message gives what was expected and what was found."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code, self.message = code, message


def quoted(text: str, limit: int = 80) -> str:
    """A model's words inside a message: on one line, with white space visible. The bundle has them in full."""
    return json.dumps(shorten(text, limit))
