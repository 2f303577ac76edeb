"""Opens a receipt, and refuses one that is damaged or contradicts itself."""

from __future__ import annotations

import hashlib
import json
import mmap
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import msgspec

from markertrace.analyzers.receipts.receipt import SCHEMA
from markertrace.errors import MarkertraceError
from markertrace.report.schema import Document, Output, Request

T = TypeVar("T")
_UNREADABLE = (msgspec.MsgspecError, ValueError, RecursionError)
_WAY_OUT = "Give a bundle's folder, or the JSON that `markertrace analyze --output` writes without --format jsonl."
_OPENING_BYTES = 4096


class _Tag(msgspec.Struct):
    schema: object = None


@dataclass(frozen=True)
class Opened:
    path: Path
    sha256: str
    document: Document

    def requests(self) -> Iterator[Request]:
        """One at a time. The receipt's head is held against them once the last has been read."""
        statuses: Counter[str] = Counter()
        verdicts: Counter[str] = Counter()
        for number in range(len(self.document.requests)):
            request = self.request(number)
            statuses[request.status] += 1
            for close in request.closes:
                verdicts[close.verdict] += 1
            yield request
        totals, status = self.document.summary, self.document.status
        if statuses != Counter(totals.requests) or verdicts != Counter(totals.closes):
            raise _damaged(self.path, "its summary does not count its requests and closes")
        if status == "reconciled" and (self.document.reasons or statuses.keys() - {status}):
            raise _damaged(self.path, "it says reconciled, but not all that it holds is")

    def request(self, number: int) -> Request:
        request = self._part(self.document.requests[number], Request, number)
        doubted = request.status == "unknown"
        if doubted != bool(request.reasons) or (not doubted and any(c.verdict == "unknown" for c in request.closes)):
            raise _damaged(self.path, f"the status of request {number + 1} does not fit its reasons and closes")
        return request

    def output(self, request: Request, number: int) -> Output | None:
        if not request.output:
            return None
        output = self._part(request.output, Output, number)
        ends = (close.index + len(close.origins) for close in request.closes)
        if not max(ends, default=0) <= request.tokens <= len(output.token_ids):
            raise _damaged(self.path, f"request {number + 1} has fewer tokens than it counts")
        return output

    def _part(self, text: msgspec.Raw, kind: type[T], number: int) -> T:
        try:
            return msgspec.json.decode(text, type=kind)
        except _UNREADABLE as error:
            raise _damaged(self.path, f"in request {number + 1}, {error!s:.200}") from None


def open_receipt(path: Path) -> Opened:
    content = _content(path)
    _require_an_object(path, content[:_OPENING_BYTES])
    try:
        try:
            document = _decode(path, content)
        except (msgspec.DecodeError, UnicodeError):
            # msgspec takes no byte-order mark, no UTF-16 and no half of a surrogate pair, which an id may hold.
            document = _decode(path, json.dumps(json.loads(content[:]), ensure_ascii=False).encode(errors="replace"))
    except _UNREADABLE as error:
        if SCHEMA.encode() not in content[:_OPENING_BYTES].replace(b"\0", b""):
            raise _not_a_receipt(path, "it is not one JSON document") from None
        raise _damaged(path, f"its JSON is cut short or not valid ({error!s:.200})") from None
    return Opened(path, hashlib.sha256(content).hexdigest(), document)


def _content(path: Path) -> bytes | mmap.mmap:
    """Mapped where it can be, as a fleet's receipt may be larger than memory."""
    try:
        with path.open("rb") as file:
            if path.is_file() and path.stat().st_size:
                return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            opening = file.read(_OPENING_BYTES)
            _require_an_object(path, opening)
            return opening + file.read()
    except OSError as error:
        raise MarkertraceError(f"Cannot read {path}: {error.strerror}. {_WAY_OUT}") from None


def _require_an_object(path: Path, opening: bytes) -> None:
    if opening.startswith(b"\x1f\x8b"):
        raise MarkertraceError(f"{path} is compressed. Unpack it first.")
    text = opening.decode(json.detect_encoding(opening), errors="replace").strip()
    if not text.startswith("{"):
        raise _not_a_receipt(path, "it does not start as a JSON object" if text else "it is empty")


def _decode(path: Path, content: bytes | mmap.mmap) -> Document:
    try:
        schema = msgspec.json.decode(content, type=_Tag).schema
        if schema == SCHEMA:
            return msgspec.json.decode(content, type=Document)
    except msgspec.ValidationError as error:
        raise _damaged(path, f"{error!s:.200}") from None
    if str(schema).startswith(SCHEMA.partition("/")[0]):
        raise MarkertraceError(f"{path} is a {schema!s:.60}, and this version reads {SCHEMA}. Upgrade markertrace.")
    raise _not_a_receipt(path, "it names no schema" if schema is None else f"its schema is {schema!s:.60}")


def _not_a_receipt(path: Path, why: str) -> MarkertraceError:
    return MarkertraceError(f"{path} is not a receipt: {why}. {_WAY_OUT}")


def _damaged(path: Path, why: str) -> MarkertraceError:
    return MarkertraceError(f"{path} is damaged: {why}. Get a fresh copy, or run `markertrace analyze` again.")
