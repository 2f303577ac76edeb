"""Edits a response on its way out, however the application cut it into ASGI messages."""

from __future__ import annotations

import json
from typing import Any

from markertrace import sse
from markertrace.runtime_patches.live.http_field import ENDING_EVENT, OptIn
from markertrace.runtime_patches.runners.faults import report_fault

Message = dict[str, Any]
START, BODY = "http.response.start", "http.response.body"


class WholeBody:
    """A JSON response. Its start is held back too, as the length in it changes."""

    def __init__(self, opt_in: OptIn) -> None:
        self._opt_in = opt_in
        self._start: Message = {}
        self._parts: list[bytes] = []

    def edit(self, message: Message) -> list[Message]:
        """The messages to send now, in place of this one."""
        if message["type"] == START:
            self._start = message
            return []
        self._parts.append(message.get("body", b""))
        if message.get("more_body"):
            return []
        body = _with_field(b"".join(self._parts), self._opt_in)
        headers = [(name, value) for name, value in self._start["headers"] if name != b"content-length"]
        headers.append((b"content-length", b"%d" % len(body)))
        return [self._start | {"headers": headers}, message | {"body": body}]


class EventStream:
    """Server-sent events. Only a line that lacks its end is held back, which no client could act on yet."""

    def __init__(self, opt_in: OptIn) -> None:
        self._opt_in = opt_in
        self._unsent = bytearray()

    def edit(self, message: Message) -> list[Message]:
        """The messages to send now, in place of this one."""
        if message["type"] == START:
            return [message]
        part = message.get("body", b"")
        cut = part.rfind(b"\n") + 1 if message.get("more_body") else len(part)
        if cut == 0 and message.get("more_body"):
            self._unsent += part
            return []
        lines = bytes(self._unsent) + part[:cut]
        self._unsent = bytearray(part[cut:])
        if ENDING_EVENT.search(lines):
            lines = b"".join(map(self._edit_line, lines.splitlines(keepends=True)))
        return [message | {"body": lines}]

    def _edit_line(self, line: bytes) -> bytes:
        data = sse.line_data(line)
        if data is None or not ENDING_EVENT.search(data):
            return line
        return line.replace(data, _with_field(data, self._opt_in))


def editor_for(start: Message, opt_in: OptIn) -> WholeBody | EventStream | None:
    """None for a response that gets no field, such as an error."""
    if start["status"] != 200:
        return None
    media_types = [value for name, value in start.get("headers", ()) if name == b"content-type"]
    if any(media_type.startswith(b"application/json") for media_type in media_types):
        return WholeBody(opt_in)
    if any(media_type.startswith(b"text/event-stream") for media_type in media_types):
        return EventStream(opt_in)
    return None


def _with_field(text: bytes, opt_in: OptIn) -> bytes:
    """A JSON reply with the field added. Whatever fails, the client still gets what vLLM wrote."""
    try:
        reply = json.loads(text)
        opt_in.add_field(reply)
        # Only a lone surrogate cannot be encoded, and Python escapes that as JSON does.
        return json.dumps(reply, ensure_ascii=False, separators=(",", ":")).encode(errors="backslashreplace")
    except Exception as error:
        report_fault("Adding the markertrace field to a response", error)
        return text
