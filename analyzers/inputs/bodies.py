"""Splits a file into API bodies: one JSON value, JSON Lines, a saved SSE stream, or `curl -i` output."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from markertrace.analyzers.inputs import sniff, sources
from markertrace.analyzers.inputs.sources import OnChunk, Source
from markertrace.analyzers.model import Reason, Unreadable

_SSE_NOISE = (b":", b"event:", b"id:", b"retry:")
_TITLE_LINES = 5
_CHUNK = b'"chat.completion.chunk"'


class Body(NamedTuple):
    """Not yet parsed, so that it is cheap to hand to another process."""

    where: str
    text: bytes = b""
    events: list[bytes] | None = None
    problem: Reason | None = None


def read_bodies(source: Source, on_chunk: OnChunk = len) -> Iterator[Body]:
    """Yields at least one, if only to say what the file holds instead."""
    damage: list[str] = []
    try:
        blocks = sources.blocks(source, on_chunk, damage.append)
        head = next(blocks, b"")
        lines = chain.from_iterable(map(_split, chain([head], blocks)))
        found = False
        for body in _Splitter(source.name, enumerate(lines, start=1)).bodies():
            found = True
            yield body
        for _ in blocks:  # the hash covers the whole file
            pass
        if damage:
            yield Body(source.name, problem=Reason("malformed_response", damage[0]))
        elif not found and b'"choices"' in head:
            message = f"{source.name} has other text before its response, or has lost its start. Keep the JSON alone."
            yield Body(source.name, problem=Reason("malformed_response", message))
        elif not found:
            message = f"{source.name} holds no API response, but {sniff.describe(head)}."
            yield Body(source.name, problem=Reason("no_response", message))
    except Unreadable as error:
        yield Body(source.name, problem=error.reason)


def _split(block: bytes) -> list[bytes]:
    if b"}HTTP/" in block:  # `curl -i >> file` puts no newline after a body
        block = re.sub(rb'\}(?=HTTP/[0-9.]+ [0-9]{3}[^"\n]{0,60}\n)', b"}\n", block)
    return block.splitlines() if b"\r" in block else block.split(b"\n")[:-1]


class _Splitter:
    def __init__(self, name: str, lines: Iterator[tuple[int, bytes]]) -> None:
        self._name, self._lines = name, lines
        self._events: list[bytes] = []
        self._ahead: tuple[int, bytes] | None = None
        self._stream_at = 0
        self._count = 0

    def bodies(self) -> Iterator[Body]:
        titles = 0
        while numbered := self._ahead or next(self._lines, None):
            self._ahead = None
            number, line = numbered[0], numbered[1].strip().removeprefix(b"\xef\xbb\xbf")
            if not line or line.startswith((*_SSE_NOISE, b"```")):
                continue
            if line.startswith((b"data:", b"[DONE]")) or (line[-1:] == b"}" and _CHUNK in line[:200]):
                yield from self._event(number, line.removeprefix(b"data:").strip())
                continue
            yield from self._end_stream()
            if line.startswith(b"HTTP/"):
                yield from self._http_head(number, line)
            elif line.startswith((b"{", b"[")) and not re.match(rb"\[ *[^ {\]\[]", line):
                yield self._json(number, line)
            elif self._count:
                message = f"{self._name} line {number} is not a response, but {sniff.describe(line)}."
                yield self._body(number, problem=Reason("malformed_response", message))
            elif (titles := titles + 1) > _TITLE_LINES or b'":' in line:
                return
        yield from self._end_stream()

    def _event(self, number: int, data: bytes) -> Iterator[Body]:
        if data == b"[DONE]":
            yield from self._end_stream()
        elif data:
            self._stream_at = self._stream_at if self._events else number
            self._events.append(data)

    def _end_stream(self) -> Iterator[Body]:
        if self._events:
            events, self._events = self._events, []
            yield self._body(self._stream_at, events=events)

    def _http_head(self, number: int, status: bytes) -> Iterator[Body]:
        for _, header in self._lines:
            if not header.strip():
                break
        if re.match(rb"\S+ [45]", status):
            said = b" ".join([status, *self._rest(b"")[:400].split()]).decode(errors="replace")
            message = f"{self._name} is an API error, so the request was refused: {said}"
            yield self._body(number, problem=Reason("request_refused", message))

    def _json(self, number: int, line: bytes) -> Body:
        """A line of JSON Lines, even one that is cut short, or else the start of a value on many lines."""
        self._ahead = next(((n, text) for n, text in self._lines if text.strip()), None)
        alone = self._ahead is None or self._ahead[1].startswith((b'{"', b"data:", b"HTTP/", b"```"))
        if line.startswith(b'{"') and (alone or line.endswith(b"}") or self._count):
            return self._body(number, text=line)
        ahead, self._ahead = self._ahead, None
        return self._body(number, text=self._rest(line + b"\n" + ahead[1] if ahead else line))

    def _rest(self, first: bytes) -> bytes:
        parts, size = [first], 0
        for number, line in self._lines:
            if line.startswith(b"HTTP/"):
                self._ahead = number, line
                break
            if line.startswith(b"```"):  # pasted from Markdown
                break
            parts.append(line)
            if (size := size + len(line) + 1) > sources.MAX_LINE:
                raise sources.past_limit(
                    f"{self._name} has a JSON value above the limit of {sources.MAX_LINE >> 20} MiB"
                )
        return b"\n".join(parts)

    def _body(
        self, number: int, text: bytes = b"", events: list[bytes] | None = None, problem: Reason | None = None
    ) -> Body:
        self._count += 1
        return Body(self._name if self._count == 1 else f"{self._name} line {number}", text, events, problem)
