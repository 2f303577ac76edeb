"""The receipt: a short head, then one line for each request. The same inputs give the same bytes."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypedDict

from markertrace.analyzers import spool
from markertrace.analyzers.findings.finding import POST_STOP_TAIL
from markertrace.analyzers.receipts.entry import Entry
from markertrace.analyzers.verdicts.codes import FORCED, RECONCILED, SAMPLED, UNKNOWN, Code, Status

SCHEMA = "markertrace-receipt/1"
MAX_HELD_BYTES = 16 << 20


class Head(TypedDict):
    """All of a receipt but its requests. docs/reference/analyze.md describes each key."""

    schema: str
    status: Status
    rules: str
    reanalysis: bool
    analyzer_sha256: str
    logs_sha256: str | None
    startup_logs_sha256: str | None
    response_sha256: list[str | None]
    request_sha256: list[str]
    reasons: list[dict[str, str]]
    notes: list[str]
    summary: dict[str, dict[str, int]]
    servers: list[dict[str, Any]]


class Tally(NamedTuple):
    """What the summary counts of one entry. Each code is there once."""

    status: str
    verdicts: tuple[str, ...]
    reasons: tuple[str, ...]
    findings: tuple[str, ...]
    response_from: str | None
    engine: str | None
    shows_tokens: bool

    @classmethod
    def of(cls, entry: Entry) -> Tally:
        return cls(
            entry.status,
            verdicts=tuple(close.verdict for close in entry.closes),
            reasons=tuple({str(reason.code) for reason in entry.reasons}),
            findings=tuple({finding.code for finding in entry.findings}),
            response_from=entry.response_from,
            engine=entry.engine,
            shows_tokens=entry.output is not None,
        )

    @property
    def is_healthy(self) -> bool:
        return {*self.reasons, *self.findings} <= {Code.NO_SERVER_RECORD, POST_STOP_TAIL}


class EncodedEntry(NamedTuple):
    """Small to hold, and cheap to hand from one process to another."""

    text: bytes
    tally: Tally

    @classmethod
    def of(cls, entry: Entry) -> EncodedEntry:
        return cls(entry.encode(), Tally.of(entry))


class Receipt:
    """`status`, `document()` and `entries()` are public."""

    #: It sums the entries up, so it is set once they are all there.
    head: Head

    def __init__(self) -> None:
        self.tallies: list[Tally] = []
        self._distinct_tallies: dict[Tally, Tally] = {}  # most are equal, and share one object
        self._texts: list[bytes | spool.Place] = []
        self._spool: spool.Spool | None = None
        self._first_held = self._held_bytes = 0

    @property
    def status(self) -> str:
        return self.head["status"]

    def document(self) -> dict[str, Any]:
        """The whole receipt, as its JSON would load."""
        return {**self.head, "requests": list(self.entries())}

    def entries(self) -> Iterator[dict[str, Any]]:
        """Each request, as its JSON would load."""
        return (json.loads(self._text(number)) for number in range(len(self)))

    def __len__(self) -> int:
        return len(self._texts)

    def entry(self, number: int) -> Entry:
        return Entry.from_json(json.loads(self._text(number)))

    def add(self, entry: EncodedEntry) -> None:
        self._texts.append(entry.text)
        self.tallies.append(self._distinct_tallies.setdefault(entry.tally, entry.tally))
        self._held_bytes += len(entry.text)
        if self._held_bytes > MAX_HELD_BYTES:
            self._spool = self._spool or spool.Spool()
            self._texts[self._first_held :] = self._spool.append(self._texts[self._first_held :])
            self._first_held, self._held_bytes = len(self._texts), 0

    def replace(self, number: int, entry: Entry) -> None:
        self._texts[number], self.tallies[number] = EncodedEntry.of(entry)

    def summary(self) -> dict[str, dict[str, int]]:
        """Reasons and findings count the requests that have them."""
        tallies = self.tallies
        return {
            "requests": {RECONCILED: 0, UNKNOWN: 0} | _counts([tally.status for tally in tallies]),
            "closes": {FORCED: 0, SAMPLED: 0, UNKNOWN: 0}
            | _counts([verdict for tally in tallies for verdict in tally.verdicts]),
            "reasons": _counts([code for tally in tallies for code in tally.reasons]),
            "findings": _counts([code for tally in tallies for code in tally.findings]),
        }

    def chunks(self) -> Iterator[bytes]:
        """The receipt's file."""
        open_head = json.dumps(self.head, indent=2).removesuffix("\n}")
        yield open_head.encode() + b',\n  "requests": ['
        for number in range(len(self)):
            yield (b",\n    " if number else b"\n    ") + self._text(number)
        yield b"\n  ]\n}\n"

    def rows(self) -> Iterator[bytes]:
        """JSON Lines with the same flat columns in every row, for DuckDB or pandas."""
        models = {server["engine"]: server["model"] for server in self.head["servers"]}
        for number in range(len(self)):
            entry = self.entry(number)
            row = row_of(entry, self.head["rules"], models.get(entry.engine))
            yield json.dumps(row, separators=(",", ":")).encode() + b"\n"

    def _text(self, number: int) -> bytes:
        text = self._texts[number]
        return text if isinstance(text, bytes) else bytes(spool.read(text))


def _counts(words: Sequence[str]) -> dict[str, int]:
    return dict(sorted(Counter(words).items()))


def row_of(entry: Entry, rules: str, model: str | None) -> dict[str, Any]:
    return {
        "id": entry.id,
        "choice": entry.choice,
        "status": entry.status,
        "tokens": entry.tokens,
        "budget": entry.budget,
        "reasoning_tokens": entry.reasoning_tokens,
        "tail": entry.tail,
        "ended_by": entry.ended.by if entry.ended else None,
        "close_indices": [close.index for close in entry.closes],
        "verdicts": [close.verdict for close in entry.closes],
        "forced_indices": entry.forced_indices,
        "reasons": [reason.code for reason in entry.reasons],
        "findings": [finding.code for finding in entry.findings],
        "rules": rules,
        "response_from": entry.response_from,
        "time": entry.time,
        "engine": entry.engine,
        "model": model,
        "probability": entry.probability,
        "spans": entry.spans,
    }
