"""Why an attempt did not pass."""

from __future__ import annotations

import json

from markertrace.text import shorten

EXHAUSTED = "reasoning_exhausted"
UNFINISHED = "unfinished"
#: No fault of the model's: the request, the server or the way between them failed. A rehearsal waives all others.
NO_REPLY = (
    "connection",
    "timeout",
    "too_large",
    "http_error",
    "unauthorized",
    "server_error",
    "malformed_reply",
    "not_streamed",
    "stream_unfinished",
    "no_usage",
    "wrong_model",
    UNFINISHED,
)


class AttemptFailed(Exception):
    """The code is for scripts. The message gives what was expected and what was found."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code
        self.message = message


def quoted(text: str, limit: int = 80) -> str:
    """A model's words inside a message: on one line, with white space visible. The bundle has them in full."""
    return json.dumps(shorten(text, limit))
