"""Our format's records about processes: headers, selftest receipts and counts of what was dropped."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from markertrace.analyzers.model import Markers, Reason, ServerStart, Unreadable
from markertrace.analyzers.traces.index import Logs, Piece
from markertrace.format.records import NATIVE, sources_digest
from markertrace.strict_json import Malformed, field, loads, optional, require, token_ids

MAX_RANKS = 4096
_PROCESS = re.compile(rb"([0-9a-f]{8})\.([0-9]{1,4})\.[0-9a-f]+")
_SAME_BUILD = ("sources", "patches", "unlisted")
_SAME_SERVER = ("markers", "ranks", "topology", "shaping")


def place_of(process: bytes) -> tuple[str, int]:
    """The engine and the rank. A name that is not ours is an engine of its own, which will lack a header."""
    match = _PROCESS.fullmatch(process)
    return (match[1].decode(), int(match[2])) if match else (process.decode(errors="replace")[:40], 0)


def whole_records(pieces: Iterable[Piece]) -> Iterator[Piece]:
    """Drop exact repeats and join continued lines. A last record that breaks off is as if it were never written."""
    expected, previous = 0, None
    parts: list[bytes] = []
    for piece in sorted(pieces):
        number, kind, body = piece
        if number != expected:
            if piece == previous:
                continue
            if number < expected:
                raise Unreadable("conflicting_records", f"has two different records numbered {number}")
            raise Unreadable("missing_record", f"has no record {expected}; the next is {number}")
        if parts and previous and previous[1].rstrip(b"+") != kind.rstrip(b"+"):
            raise Unreadable("malformed_record", f"has a record {number} that does not continue the one before")
        expected, previous = expected + 1, piece
        if kind[-1:] == b"+":
            parts.append(body)
        elif parts:
            yield number, kind, b"".join([*parts, body])
            parts = []
        else:
            yield piece


class Starts:
    def __init__(self, logs: Logs) -> None:
        engines: dict[str, list[tuple[int, bytes]]] = {}
        self.places = {process: place_of(process) for process in logs.processes}
        for process, (engine, rank) in self.places.items():
            engines.setdefault(engine, []).append((rank, process))
        self._logs = logs
        self._dropped: dict[str, str] = {}
        self.by_engine = {engine: self._start(engine, sorted(ranks)) for engine, ranks in engines.items()}
        self.losses = logs.why_lost() + "".join(list(self._dropped.values())[:2])

    def _start(self, engine: str, processes: list[tuple[int, bytes]]) -> ServerStart:
        headers: dict[int, dict[str, Any]] = {}
        reasons = []
        for rank, process in processes:
            try:
                if rank in headers:
                    raise Unreadable("conflicting_records", f"two processes claim to be rank {rank}")
                headers[rank] = self._header(engine, rank, self._logs.processes[process])
            except Unreadable as error:
                reasons.append(error.reason)
            except Malformed as error:
                reasons.append(Reason("malformed_record", f"rank {rank}'s header or receipt is malformed: {error}"))
        # A failed gate stops the other ranks before their headers, and it is the cause.
        reasons = [reason for reason in reasons if reason.code == "selftest_failed"] or reasons
        if not headers:
            return ServerStart(NATIVE, engine, (), None, None, headers, reasons[:1])
        first = next(iter(headers.values()))
        ranks = range(first["ranks"])
        if not reasons and (missing := [rank for rank in ranks if rank not in headers]):
            message = f"the logs hold nothing from rank {missing[0]} of {len(ranks)}. Pass every rank's log."
            reasons.append(Reason("missing_rank", message + self._logs.why_lost()))
        reasons += _disagreements(headers)
        markers = Markers(*(first["markers"][name] for name in Markers._fields))
        on_cuda = all(header["selftest"]["device"] == "cuda" for header in headers.values())
        losses = self._logs.why_lost() + self._dropped.get(engine, "")
        return ServerStart(NATIVE, engine, ranks, markers, "cuda" if on_cuda else "cpu", headers, reasons, losses)

    def _header(self, engine: str, rank: int, serials: Mapping[bytes, set[Piece]]) -> dict[str, Any]:
        found: dict[bytes, list[Any]] = {b"header": [], b"selftest": [], b"dropped": []}
        for pieces in serials.values():
            try:
                for _, kind, body in whole_records(pieces):
                    found.setdefault(kind, []).append(loads(body))
            except Unreadable as error:
                if error.reason.code != "missing_record":
                    raise Unreadable(
                        error.reason.code, f"rank {rank}'s header or receipt {error.reason.message}"
                    ) from None
            if any(kind.startswith(b"selftest") and body.startswith(b'{"status":"failed"') for _, kind, body in pieces):
                found[b"selftest"].append({"status": "failed"})  # even if the rest of it is lost
        for counts in found[b"dropped"]:
            self._dropped[engine] = (
                f" Rank {rank}'s tracer dropped {field(counts, 'requests', int)} requests and "
                f"{field(counts, 'lines', int)} lines, as its output was slow or full."
            )
        for receipt in found[b"selftest"]:
            if field(receipt, "status", str) != "passed":
                cause = optional(receipt, "failure", str) or "see its receipt"
                raise Unreadable("selftest_failed", f"rank {rank} failed its selftest: {cause[:400]}")
        if not found[b"header"]:
            advice = "Add the start of the log with --startup-logs, or keep the lines of kind header."
            raise Unreadable(
                "missing_header", f"the logs hold no whole header from rank {rank}. {advice}{self._logs.why_lost()}"
            )
        header: dict[str, Any] = found[b"header"][0]
        if any(other != header for other in found[b"header"]):
            raise Unreadable("conflicting_records", f"rank {rank} has two different headers")
        _check_shape(header)
        _check_gates(rank, header, found[b"selftest"])
        return header


def _check_shape(header: Any) -> None:
    require(0 < field(header, "ranks", int) <= MAX_RANKS, "ranks is out of range")
    for name in Markers._fields:
        require(token_ids(field(header, "markers", dict), name), f"the marker {name} is empty")
    field(field(header, "topology", dict), "sharded", bool)
    for name in ("patches", "releases", "shaping"):
        require(all(type(word) is str for word in field(header, name, list)), f"{name} is not a list of strings")
    require(all(type(digest) is str for digest in field(header, "sources", dict).values()), "sources holds no hashes")
    for role in field(header, "roles", dict):
        token_ids(header["roles"], role)
    field(header, "unlisted", bool)
    field(header, "vllm", str)
    field(field(header, "device", dict), "type", str)


def _check_gates(rank: int, header: dict[str, Any], receipts: list[Any]) -> None:
    """The header repeats the receipt's result and what it was bound to, so a rotated log still holds it."""
    summary = optional(header, "selftest", dict) or {}
    gates = optional(summary, "gates", dict) or {}
    if "failed" in (summary.get("status"), *gates.values()):
        raise Unreadable("selftest_failed", f"rank {rank}'s header says that its selftest failed")
    if (summary.get("status"), gates.get("marker")) != ("passed", "passed") or gates.get("sampling") not in (
        "passed",
        "waived",
    ):
        raise Unreadable("missing_selftest", f"rank {rank} has no receipt for passed gates")
    bound = (summary.get("device"), summary.get("sources_sha256"))
    if bound != (header["device"]["type"], sources_digest(header["sources"])) or any(
        (receipt.get("device"), receipt.get("sources_sha256")) != (header["device"], bound[1]) for receipt in receipts
    ):
        raise Unreadable("selftest_mismatch", f"rank {rank}'s receipt is for another device or other source files")


def _disagreements(headers: Mapping[int, dict[str, Any]]) -> list[Reason]:
    (first_rank, first), *others = headers.items()
    for rank, header in others:
        pair = f"ranks {first_rank} and {rank}"
        if differing := [key for key in _SAME_BUILD if header[key] != first[key]]:
            files = sorted({name for name, _ in header["sources"].items() ^ first["sources"].items()})
            message = f"{pair} ran different code: {', '.join(files or differing)}. Serve every rank from one image."
            return [Reason("builds_differ", message)]
        if differing := [key for key in _SAME_SERVER if header[key] != first[key]]:
            return [Reason("ranks_disagree", f"the headers of {pair} differ in {differing[0]}")]
    return []
