"""Splits a file into API bodies: one JSON value, JSON Lines, a saved SSE stream, or `curl -i` output."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple

from markertrace import sse
from markertrace.analyzers.facts.flaws import Flaw, FlawKind
from markertrace.analyzers.inputs import sniff, sources
from markertrace.analyzers.inputs.sources import OnChunk, PastLimit, Source
from markertrace.strict_json import Malformed, load_each, loads

MAX_TITLE_LINES = 5
_FENCE = b"```"  # around something pasted from Markdown
_IGNORED_LINES = (b":", b"event:", b"id:", b"retry:", _FENCE)
_CHAT_CHUNK = b'"chat.completion.chunk"'
#: `curl -i >> file` puts no newline between a body and the next status line.
_BODY_BEFORE_STATUS = re.compile(rb'\}(?=HTTP/[0-9.]+ [0-9]{3}[^"\n]{0,60}\n)')
_ERROR_STATUS = re.compile(rb"\S+ [45]")
#: Such as `[INFO] ...`, which is no list of responses.
_BRACKETED_TEXT = re.compile(rb"\[ *[^ {\]\[]")


class Body(NamedTuple):
    """JSON text, the events of a stream, or a flaw. It is not yet parsed, so it is cheap to hand to another process."""

    where: str
    text: bytes = b""
    events: list[bytes] | None = None
    flaw: Flaw | None = None

    def values(self) -> Iterator[Any]:
        """The JSON values of its text. A list of them, or several in a row, are taken one by one."""
        try:
            found = iter([loads(self.text)])
        except Malformed:
            found = load_each(self.text)
        for value in found:
            if type(value) is list and value:
                yield from value
            else:
                yield value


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
    if b"}HTTP/" in block:
        block = _BODY_BEFORE_STATUS.sub(b"}\n", block)
    return block.splitlines() if b"\r" in block else block.split(b"\n")[:-1]  # the second is much quicker


def _event_data(line: bytes) -> bytes | None:
    """None if the line is no part of a stream. Some clients save a stream's data without its prefix."""
    data = sse.line_data(line)
    if data is not None:
        return data
    is_bare_chunk = line.endswith(b"}") and _CHAT_CHUNK in line[:200]
    return line if is_bare_chunk or line.startswith(sse.DONE) else None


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
        for _, header in self._lines:
            if not header.strip():
                break
        if _ERROR_STATUS.match(status):
            said = b" ".join([status, *self._rest_of_body(b"")[:400].split()]).decode(errors="replace")
            message = f"{self._name} is an API error, so the request was refused: {said}"
            yield Body(self._name_next_body(number), flaw=Flaw(FlawKind.API_ERROR, message))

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
