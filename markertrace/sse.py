"""Splits server-sent events as OpenAI-compatible servers write them: one `data:` line for each event."""

from __future__ import annotations

#: The data of a stream's last event.
DONE = b"[DONE]"
_DATA_FIELD = b"data:"


def line_data(line: bytes) -> bytes | None:
    """The data on one line. None for a blank line, a comment or any other field."""
    if not line.startswith(_DATA_FIELD):
        return None
    return line.removeprefix(_DATA_FIELD).strip()


def stream_data(stream: bytes) -> list[bytes]:
    """The data of each event in order, DONE included."""
    return [data for data in map(line_data, stream.splitlines()) if data is not None]
