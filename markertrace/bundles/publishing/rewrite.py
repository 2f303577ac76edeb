"""Applies labels to each kind of file, leaving it in a form that its readers still accept."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterator

from markertrace.bundles.publishing.redact import Labels
from markertrace.format import records
from markertrace.format.names import all_worker_names, request_name
from markertrace.format.records import CONTINUED, NO_REQUEST, Record

#: A line that carries JSON: an event of a stream, a marker-trace/v1 record, or a line of the journal.
_JSON_LINE = re.compile(r"(?m)(?:^|(?<=^data: )|(?<=^data:)|(?<=^ANVIL_MARKER_TRACE ))(\{.*\})(?=\r?$)")
_MOST_CHOICES = 128


class Relabeller:
    def __init__(self, labels: Labels) -> None:
        self.labels = labels
        self._requests: dict[str, str] = {}
        self._engines: dict[str, int] = {}
        self._processes: dict[str, int] = {}

    def learn_request(self, response_id: str) -> None:
        label = self.labels.label("request", response_id, everywhere=len(response_id) >= 8)
        self._requests |= zip(
            all_worker_names(response_id, _MOST_CHOICES), all_worker_names(label, _MOST_CHOICES), strict=True
        )

    def log(self, content: bytes) -> str:
        others = b"".join(line for line in content.splitlines(keepends=True) if not line.startswith(records.PREFIX))
        return b"".join(self._trace(content)).decode() + self.file(others.decode(errors="replace"))

    def file(self, text: str) -> str:
        if (document := self._json(text, indent=2)) is not None:
            return document if document is text else document + "\n"
        parts = _JSON_LINE.split(text)  # prose and JSON by turns
        return "".join((index % 2 and self._json(part)) or self.labels.text(part) for index, part in enumerate(parts))

    def _json(self, text: str, indent: int | None = None) -> str | None:
        """The very same text if nothing in it is private, and None if it is not JSON."""
        try:
            value = json.loads(text)
            public = self.labels.json(value)
        except (ValueError, RecursionError):
            return None
        if isinstance(value, dict) and isinstance(name := value.get("id"), str):
            public["id"] = self._requests.get(request_name(name), public["id"])
        if public == value:
            return text
        return json.dumps(public, indent=indent, separators=None if indent else (",", ":"))

    def _trace(self, log: bytes) -> Iterator[bytes]:
        """A label may change how many lines a record takes. Later numbers shift with it, so a gap stays a gap."""
        shifts: Counter[object] = Counter()
        for pieces in _whole_records(log):
            first = pieces[0]
            stream = (first.process, first.request, first.serial)
            process, request = self._process(first.process), self._request(first.request)
            text = b"".join(piece.body for piece in pieces).decode(errors="replace")
            body = (self._json(text) or self.labels.text(text)).encode()
            sequence, piece = first.sequence + shifts[first.process], first.piece + shifts[stream]
            kind = pieces[-1].kind
            lines = records.lines(process, sequence, kind.removesuffix(CONTINUED), request, first.serial, piece, body)
            if kind.endswith(CONTINUED) and (last := records.parse(lines[-1])):
                lines[-1] = last._replace(kind=kind).line()
            shifts[first.process] += len(lines) - len(pieces)
            shifts[stream] += 0 if request == NO_REQUEST else len(lines) - len(pieces)
            yield from lines

    def _process(self, process: str) -> str:
        """The format wants hex digits here, so these labels are bare numbers."""
        engine, _, rest = process.partition(".")
        self.labels.used["process"] += 1
        engine_number = self._engines.setdefault(engine, len(self._engines) + 1)
        number = self._processes.setdefault(process, len(self._processes) + 1)
        return f"{engine_number:08d}.{rest.partition('.')[0]}.{number:06d}"

    def _request(self, name: str) -> str:
        if name == NO_REQUEST:
            return name
        self.labels.used["request"] += name in self._requests
        return self._requests.get(name) or self.labels.learn("request", name)


def _whole_records(log: bytes) -> Iterator[list[Record]]:
    """The lines of each record. Where one is lost, the part before it comes out alone, still marked as continued."""
    unfinished: dict[tuple[str, str, int], list[Record]] = {}
    for record in filter(None, map(records.parse, log.splitlines())):
        stream = (record.process, record.request, record.serial)
        pieces = unfinished.pop(stream, [])
        if pieces and record.piece != pieces[-1].piece + 1:
            yield pieces
            pieces = []
        pieces.append(record)
        if record.kind.endswith(CONTINUED):
            unfinished[stream] = pieces
        else:
            yield pieces
    yield from unfinished.values()
