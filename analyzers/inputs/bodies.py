"""Splits a file into API bodies: one JSON value, JSON Lines, a saved or dumped stream, or `curl -i` output."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple

from markertrace import sse
from markertrace.analyzers.facts.flaws import Flaw, FlawKind
from markertrace.analyzers.inputs import sniff, sources
from markertrace.analyzers.inputs.events import begins_a_stream
from markertrace.analyzers.inputs.sources import OnChunk, PastLimit, Source
from markertrace.strict_json import Malformed, is_one_list, load_each, load_members, loads

MAX_TITLE_LINES = 5
#: A longer list is parsed a member at a time, as parsed token ids take ten times the room of their text.
LONG_LIST_BYTES = 4 << 20
_FENCE = b"```"  # around something pasted from Markdown
_IGNORED_LINES = (b":", b"event:", b"id:", b"retry:", _FENCE)
#: The whole body, with no newline, when an exception reaches the web framework.
_PLAIN_500 = b"Internal Server Error"
_ERROR_FIELD = b"error:"  # in place of `data:`, in llama.cpp's streams
#: `curl -i >> file` puts no newline between a body and the next status line.
_BODY_BEFORE_STATUS = re.compile(rb'(\}|Server Error)(?=HTTP/[0-9.]+ [0-9]{3}[^"\n]{0,60}\n)')
_ERROR_STATUS = re.compile(rb"\S+ ([45])")
_REQUEST_ID_HEADER = b"x-request-id:"
#: Such as `[INFO] ...`, which is no list of responses.
_BRACKETED_TEXT = re.compile(rb"\[ *[^ {\]\[]")


class Body(NamedTuple):
    """JSON text, the events of a stream, or a flaw. It is not yet parsed, so it is cheap to hand to another process."""

    where: str
    text: bytes = b""
    events: list[bytes] | None = None
    flaw: Flaw | None = None
    server_failed: bool = False  # with a flaw: it is a 5xx

    def values(self) -> Iterator[Any]:
        """The JSON values of its text. A list of them, or several in a row, are taken one by one."""
        if len(self.text) > LONG_LIST_BYTES and self.text.startswith(b"[") and is_one_list(self.text):
            yield from load_members(self.text)
            return
        try:
            found = iter([loads(self.text)])
        except Malformed:
            found = load_each(self.text)
        for value in found:
            if type(value) is list and value:
                yield from value
            else:
                yield value


def api_error(where: str, message: str, server_failed: bool) -> Flaw:
    outcome = "the server failed" if server_failed else "the request was refused"
    return Flaw(FlawKind.API_ERROR, f"{where} is an API error, so {outcome}: {message:.500}")


def read_bodies(source: Source, on_chunk: OnChunk) -> Iterator[Body]:
    """Yields at least one, if only to say what the file holds instead."""
    damage: list[str] = []
    found = False
    try:
        blocks = sources.blocks(source, on_chunk, damage.append)
        head = next(blocks, b"")
        lines = chain.from_iterable(map(_lines_of, chain([head], blocks)))
        for body in _Splitter(source.name, enumerate(lines, start=1)).bodies():
            found = True
            yield body
        for _ in blocks:  # the hash covers the whole file
            pass
    except PastLimit as error:
        yield Body(source.name, flaw=Flaw(FlawKind.PAST_LIMIT, str(error)))
        return
    if damage:
        yield Body(source.name, flaw=Flaw(FlawKind.MALFORMED, damage[0]))
    elif not found:
        yield Body(source.name, flaw=_why_no_body(source.name, head))


def _why_no_body(name: str, head: bytes) -> Flaw:
    if b'"choices"' in head:
        message = f"{name} has other text before its response, or has lost its start. Keep the JSON alone."
        return Flaw(FlawKind.MALFORMED, message)
    return Flaw(FlawKind.OTHER_CONTENT, f"{name} holds no API response, but {sniff.describe(head)}.")


def _lines_of(block: bytes) -> list[bytes]:
    if b"}HTTP/" in block or b"ErrorHTTP/" in block:
        block = _BODY_BEFORE_STATUS.sub(rb"\1\n", block)
    return block.splitlines() if b"\r" in block else block.split(b"\n")[:-1]  # the second is much quicker


def _event_data(line: bytes) -> bytes | None:
    """None if the line is no part of a stream. Some clients save its last word without the prefix."""
    data = sse.line_data(line)
    if data is not None:
        return data
    if line.startswith(_ERROR_FIELD + b" {"):
        return b'{"error":%s}' % line.removeprefix(_ERROR_FIELD)
    return sse.DONE if line.startswith(sse.DONE) else None


class _Splitter:
    def __init__(self, name: str, lines: Iterator[tuple[int, bytes]]) -> None:
        self._name = name
        self._lines = lines
        self._unread: tuple[int, bytes] | None = None  # a line that was looked at and put back
        self._events: list[bytes] = []
        self._first_event_line = 0
        self._bodies_found = 0

    def bodies(self) -> Iterator[Body]:
        title_lines = 0
        for number, line in self._meaningful_lines():
            data = _event_data(line)
            if data is not None:
                yield from self._add_event(number, data)
                continue
            yield from self._end_stream()
            if line.startswith(b"HTTP/"):
                yield from self._http_head(number, line)
            elif line.startswith(_PLAIN_500):
                yield self._plain_500(number, line)
            elif line.startswith(b'{"') and begins_a_stream(line):
                yield self._dumped_events(number, line)
            elif line.startswith((b"{", b"[")) and not _BRACKETED_TEXT.match(line):
                yield self._json(number, line)
            elif self._bodies_found:
                message = f"{self._name} line {number} is not a response, but {sniff.describe(line)}."
                yield Body(self._name_next_body(number), flaw=Flaw(FlawKind.MALFORMED, message))
            else:
                title_lines += 1
                if title_lines > MAX_TITLE_LINES or b'":' in line:  # the latter is JSON that has lost its start
                    return
        yield from self._end_stream()

    def _meaningful_lines(self) -> Iterator[tuple[int, bytes]]:
        while numbered := self._unread or next(self._lines, None):
            self._unread = None
            number, line = numbered
            line = line.strip().removeprefix(codecs.BOM_UTF8)  # each of several joined files may have one
            if line and not line.startswith(_IGNORED_LINES):
                yield number, line

    def _add_event(self, number: int, data: bytes) -> Iterator[Body]:
        if data == sse.DONE:
            yield from self._end_stream()
        elif data:
            if not self._events:
                self._first_event_line = number
            self._events.append(data)

    def _end_stream(self) -> Iterator[Body]:
        if self._events:
            events, self._events = self._events, []
            yield Body(self._name_next_body(self._first_event_line), events=events)

    def _http_head(self, number: int, status: bytes) -> Iterator[Body]:
        """Skips the headers. After an error status, the body is the error, whatever its form."""
        words = [status]
        for _, header in self._lines:
            if not header.strip():
                break
            if header.lower().startswith(_REQUEST_ID_HEADER):  # no response's id, but `show` finds a request by it
                words.append(b"(%s)" % header.strip()[:120])
        if error := _ERROR_STATUS.match(status):
            words += self._rest_of_body(b"")[:400].split()
            yield self._error(number, b" ".join(words), server_failed=error[1] == b"5")

    def _plain_500(self, number: int, line: bytes) -> Body:
        rest = line.removeprefix(_PLAIN_500)
        if rest.startswith((b"{", b"data:", _PLAIN_500)):  # the next response, appended to the same file
            self._unread = number, rest
        return self._error(number, _PLAIN_500, server_failed=True)

    def _error(self, number: int, message: bytes, server_failed: bool) -> Body:
        where = self._name_next_body(number)
        flaw = api_error(where, message.decode(errors="replace"), server_failed)
        return Body(where, flaw=flaw, server_failed=server_failed)

    def _dumped_events(self, number: int, first: bytes) -> Body:
        """The lines of JSON from an event on. Nothing marks the end of a stream there, so they stay together."""
        lines = [first]
        for later, line in self._meaningful_lines():
            if not line.startswith(b'{"'):
                self._unread = later, line
                break
            lines.append(line)
        return Body(self._name_next_body(number), b"\n".join(lines))

    def _json(self, number: int, line: bytes) -> Body:
        """A line of JSON Lines, even one that is cut short, or else a value on many lines."""
        following = next(((later, text) for later, text in self._lines if text.strip()), None)
        stands_alone = following is None or following[1].startswith((b'{"', b"data:", b"HTTP/", _FENCE))
        if line.startswith(b'{"') and (stands_alone or line.endswith(b"}") or self._bodies_found):
            self._unread = following
            text = line
        else:
            text = self._rest_of_body(line + b"\n" + following[1] if following else line)
        return Body(self._name_next_body(number), text)

    def _rest_of_body(self, start: bytes) -> bytes:
        parts, size = [start], 0
        for number, line in self._lines:
            if line.startswith(b"HTTP/"):
                self._unread = number, line
                break
            if line.startswith(_FENCE):
                break
            parts.append(line)
            size += len(line) + 1
            if size > sources.MAX_LINE:
                raise PastLimit(f"{self._name} has a JSON value above the limit of {sources.MAX_LINE >> 20} MiB")
        return b"\n".join(parts)

    def _name_next_body(self, line_number: int) -> str:
        self._bodies_found += 1
        return self._name if self._bodies_found == 1 else f"{self._name} line {line_number}"
