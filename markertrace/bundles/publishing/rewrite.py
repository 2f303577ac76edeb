"""Applies labels to each kind of file, leaving it in a form that its readers still accept."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterator

from markertrace.bundles.publishing.redact import AnonLabels
from markertrace.format import records
from markertrace.format.anvil import ANVIL_SENTINEL
from markertrace.format.names import all_worker_names, request_name
from markertrace.format.pieces import body_of, group_records, is_finished
from markertrace.format.records import CONTINUED, NO_REQUEST, Record

#: A line that carries JSON: an event of a stream, a marker-trace/v1 record, or a line of the journal.
_JSON_LINE = re.compile(rf"(?m)(?:^|(?<=^data: )|(?<=^data:)|(?<=^{ANVIL_SENTINEL.decode()}))(\{{.*\}})(?=\r?$)")
#: A shorter response id may also be a word or a number of the evidence.
_MIN_ID_REPLACED_EVERYWHERE = 8


def whole_records(log: bytes) -> Iterator[list[Record]]:
    """The lines of each record in a bundle's log, less those that are damaged."""
    return group_records(filter(None, map(records.parse, log.splitlines())))


def literal_json(text: str) -> str:
    """The same JSON, fit to stand between TOML's triple quotes."""
    return text.replace("''", "'\\u0027")


class Rewriter:
    """Rewrites the files of one bundle, so that a response and its trace still belong together."""

    def __init__(self, labels: AnonLabels) -> None:
        self.labels = labels
        self._public_names: dict[str, str] = {}  # of requests, as workers spell them
        self._engine_numbers: dict[str, int] = {}
        self._process_numbers: dict[str, int] = {}

    def learn_response_id(self, response_id: str, choices: int) -> None:
        """From now on `1_cmpl-abc-0` becomes `1_anon-request-1-0`, if `cmpl-abc` becomes `anon-request-1`."""
        label = self.labels.label("request", response_id, everywhere=len(response_id) >= _MIN_ID_REPLACED_EVERYWHERE)
        private_names = all_worker_names(response_id, choices)
        public_names = all_worker_names(label, choices)
        self._public_names.update(zip(private_names, public_names, strict=True))

    def log(self, content: bytes) -> str:
        """A workers' log: first the records of our format, then all other lines."""
        trace = b"".join(self._trace_lines(content))
        others = b"".join(line for line in content.splitlines(keepends=True) if not line.startswith(records.PREFIX))
        return trace.decode() + self.file(others.decode(errors="replace"))

    def file(self, text: str) -> str:
        """A JSON document, or prose that may have lines of JSON in it."""
        document = self._json(text, indent=2)
        if document is not None:
            return text if document is text else document + "\n"
        parts = []
        for index, part in enumerate(_JSON_LINE.split(text)):
            may_be_json = index % 2 == 1  # the split gives prose and matches by turns
            parts.append(self._json_or_text(part) if may_be_json else self.labels.text(part))
        return "".join(parts)

    def reproduction(self, text: str) -> str:
        """reproduce.toml, which has its request as one line of JSON."""
        return _JSON_LINE.sub(lambda line: literal_json(line[0]), self.file(text))

    def _json_or_text(self, text: str) -> str:
        return self._json(text) or self.labels.text(text)

    def _json(self, text: str, indent: int | None = None) -> str | None:
        """The public JSON. It is the very same text if nothing in it is private, and None if it is not JSON."""
        try:
            value = json.loads(text)
            public = self.labels.json(value)
        except (ValueError, RecursionError):
            return None
        if isinstance(value, dict) and isinstance(value.get("id"), str):
            public["id"] = self._public_names.get(request_name(value["id"]), public["id"])
        if public == value:
            return text
        return json.dumps(public, indent=indent, separators=None if indent else (",", ":"))

    def _trace_lines(self, log: bytes) -> Iterator[bytes]:
        """A label may change how many lines a record takes. Later numbers shift with it, so a gap stays a gap."""
        sequence_shifts: Counter[str] = Counter()
        piece_shifts: Counter[tuple[str, str, int]] = Counter()
        for group in whole_records(log):
            first = group[0]
            owner = (first.process, first.request, first.serial)
            lines = self._record_lines(
                group, first.sequence + sequence_shifts[first.process], first.piece + piece_shifts[owner]
            )
            added_lines = len(lines) - len(group)
            sequence_shifts[first.process] += added_lines
            if first.request != NO_REQUEST:  # a record about the whole process counts its pieces from 0
                piece_shifts[owner] += added_lines
            yield from lines

    def _record_lines(self, group: list[Record], sequence: int, piece: int) -> list[bytes]:
        first = group[0]
        process = self._public_process(first.process)
        request = self._public_request(first.request)
        body = self._json_or_text(body_of(group).decode(errors="replace")).encode()
        kind = first.kind.removesuffix(CONTINUED)
        lines = records.lines(process, sequence, kind, request, first.serial, piece, body)
        # A record that lost its end must not come out looking whole.
        if not is_finished(group) and (last := records.parse(lines[-1])):
            lines[-1] = last._replace(kind=kind + CONTINUED).line()
        return lines

    def _public_process(self, process: str) -> str:
        """`<engine>.<rank>.<nonce>` must stay hex digits, so its labels are bare numbers."""
        engine, _, rest = process.partition(".")
        rank, _, _ = rest.partition(".")
        self.labels.used["process"] += 1
        engine_number = self._engine_numbers.setdefault(engine, len(self._engine_numbers) + 1)
        process_number = self._process_numbers.setdefault(process, len(self._process_numbers) + 1)
        return f"{engine_number:08d}.{rank}.{process_number:06d}"

    def _public_request(self, name: str) -> str:
        if name == NO_REQUEST:
            return name
        if name not in self._public_names:
            return self.labels.learn("request", name)
        self.labels.used["request"] += 1
        return self._public_names[name]
