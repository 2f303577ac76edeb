"""Makes a bundle's logs public, so that each trace still belongs to its response."""

from __future__ import annotations

import contextlib
import functools
import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

from markertrace.format import records
from markertrace.format.anvil import ANVIL_SENTINEL
from markertrace.format.header import Header, Markers
from markertrace.format.names import MIN_CHOICES, all_worker_names, is_spelled_out, response_ids_behind
from markertrace.format.pieces import body_of, group_records, is_finished
from markertrace.format.records import CONTINUED, NO_REQUEST, PROCESS_KINDS, Record
from markertrace.publishing.shapes import ProcessRecord
from markertrace.publishing.values import PublicValues

#: Every other kind of record holds only numbers.
_KINDS_WITH_TEXT = (*PROCESS_KINDS, "lost")
_MAX_CHOICES = 1024


class PublicLogs:
    def __init__(self, values: PublicValues) -> None:
        self._values = values
        self._response_ids: set[str] = set()
        self._public_names: dict[str, str] = {}  # of requests, as workers spell them
        self._engine_numbers: dict[str, int] = {}
        self._process_numbers: dict[str, int] = {}

    def learn_response_id(self, response_id: str, choices: int) -> None:
        """From now on `1_cmpl-abc-0` becomes `1_anon-request-1-0`, if `cmpl-abc` becomes `anon-request-1`."""
        self._response_ids.add(response_id)
        if not is_spelled_out(f"{_MAX_CHOICES}_{response_id}-{_MAX_CHOICES}"):  # its names may be digests
            label = self._values.labels.learn("request", response_id)
            count = min(max(choices, MIN_CHOICES), _MAX_CHOICES)
            names = zip(all_worker_names(response_id, count), all_worker_names(label, count), strict=True)
            self._public_names.update(names)

    def log(self, content: bytes) -> bytes:
        """First the records of our format, then those of the older one."""
        lines = content.splitlines(keepends=True)
        older = [self._older_line(line) for line in lines if not line.startswith(records.PREFIX)]
        return b"".join([*self._our_lines(lines), *older])

    def _our_lines(self, lines: list[bytes]) -> Iterator[bytes]:
        """A label may change how many lines a record takes. Later numbers shift with it, so a gap stays a gap."""
        sequence_shifts: Counter[str] = Counter()
        piece_shifts: Counter[tuple[str, str, int]] = Counter()
        for group in group_records(filter(None, map(records.parse, lines))):
            first = group[0]
            owner = (first.process, first.request, first.serial)
            public = self._record_lines(
                group, first.sequence + sequence_shifts[first.process], first.piece + piece_shifts[owner]
            )
            added_lines = len(public) - len(group)
            sequence_shifts[first.process] += added_lines
            if first.request != NO_REQUEST:  # a record about the whole process counts its pieces from 0
                piece_shifts[owner] += added_lines
            yield from public

    def _record_lines(self, group: list[Record], sequence: int, piece: int) -> list[bytes]:
        first, body = group[0], body_of(group)
        kind = first.kind.removesuffix(CONTINUED)
        if kind in _KINDS_WITH_TEXT or (kind == "request" and self._values.filler):
            text = body.decode(errors="replace")
            self._values.suspects.trust_hashes(text)
            body = self._values.json(text, functools.partial(self._body, kind)).encode()
        process, request = self._public_process(first.process), self._public_request(first.request)
        lines = records.lines(process, sequence, kind, request, first.serial, piece, body)
        # A record that lost its end must not come out looking whole.
        if not is_finished(group) and (last := records.parse(lines[-1])):
            lines[-1] = last._replace(kind=kind + CONTINUED).line()
        return lines

    def _body(self, kind: str, value: Any) -> Any:
        filler = self._values.filler
        if filler and kind == "request" and isinstance(value, dict) and value.get("digest"):
            self._values.labels.used["prompt"] += 1
            return value | {"digest": filler.digest_for(str(value["digest"]))}
        if filler and kind == "header":
            with contextlib.suppress(ValueError):
                header = Header.from_json(value)
                filler.keep(header.markers, set().union(*header.roles.values()))
        return self._values.own(value, ProcessRecord)

    def _older_line(self, line: bytes) -> bytes:
        head, sentinel, body = line.decode(errors="replace").rstrip().rpartition(ANVIL_SENTINEL.decode())
        if self._values.filler and self._values.labels.is_learning:
            with contextlib.suppress(ValueError, LookupError, TypeError):
                start, end = ((int(token),) for token in json.loads(body)["before_budget"]["markers"])
                self._values.filler.keep(Markers(start, end, end), set())
        return f"{self._values.text(head)}{sentinel}{self._values.json(body, self._values.foreign)}\n".encode()

    def _public_process(self, process: str) -> str:
        """`<engine>.<rank>.<nonce>` must stay hex digits, so its labels are bare numbers."""
        engine, _, rest = process.partition(".")
        rank, _, _ = rest.partition(".")
        self._values.labels.used["process"] += 1
        engine_number = self._engine_numbers.setdefault(engine, len(self._engine_numbers) + 1)
        process_number = self._process_numbers.setdefault(process, len(self._process_numbers) + 1)
        return f"{engine_number:08d}.{rank}.{process_number:06d}"

    def _public_request(self, name: str) -> str:
        if name == NO_REQUEST:
            return name
        if name not in self._public_names:
            response_id = next((each for each in response_ids_behind(name) if each in self._response_ids), name)
            sample, _, prompt = name.rpartition(response_id)
            self._public_names[name] = sample + self._values.labels.learn("request", response_id) + prompt
        self._values.labels.used["request"] += 1
        return self._public_names[name]
