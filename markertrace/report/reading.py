"""Opens a receipt, and refuses one that is damaged or contradicts itself."""

from __future__ import annotations

import errno
import hashlib
import json
import mmap
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec

from markertrace.analyzers.receipts.entry import Output
from markertrace.analyzers.receipts.receipt import SCHEMA
from markertrace.analyzers.verdicts.codes import RECONCILED
from markertrace.bundles.stored_entry import DECODE_ERRORS, StoredEntry, decode_receipt
from markertrace.errors import MarkertraceError
from markertrace.report import checks
from markertrace.report.schema import ReceiptDocument

_WAY_OUT = "Give a bundle's folder, or the JSON that `markertrace analyze --output` writes without --format jsonl."
#: A file is mapped, and a pipe has to be held in memory.
MAX_RECEIPT_BYTES, MAX_PIPED_BYTES = 16 << 30, 256 << 20
_OPENING_BYTES = 4096
_GZIP_MAGIC = b"\x1f\x8b"


class _SchemaOnly(msgspec.Struct):
    schema: object = None


@dataclass(frozen=True)
class OpenedReceipt:
    path: Path
    sha256: str
    document: ReceiptDocument

    def requests(self) -> Iterator[StoredEntry]:
        """Each request in turn. The receipt's head is held against them once the last has been read."""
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
        if status == RECONCILED and (self.document.reasons or statuses.keys() - {RECONCILED}):
            raise _damaged(self.path, "it says reconciled, but not all that it holds is")

    def request(self, number: int) -> StoredEntry:
        try:
            request = msgspec.json.decode(self.document.requests[number], type=StoredEntry)
            checks.check_keys(request)
            checks.check_ranges(request)
        except DECODE_ERRORS as error:
            raise self._damaged_request(number, error) from None
        if not checks.status_fits(request):
            raise _damaged(self.path, f"the status of request {number + 1} does not fit its reasons and closes")
        return request

    def output(self, request: StoredEntry, number: int) -> Output | None:
        if not request.output:
            return None
        try:
            output = msgspec.json.decode(request.output, type=Output)
            checks.check_output_ranges(output)
        except DECODE_ERRORS as error:
            raise self._damaged_request(number, error) from None
        if not checks.has_its_tokens(request, output):
            raise _damaged(self.path, f"request {number + 1} has fewer tokens than it counts")
        return output

    def _damaged_request(self, number: int, error: Exception) -> MarkertraceError:
        return _damaged(self.path, f"in request {number + 1}, {error!s:.200}")


def open_receipt(path: Path) -> OpenedReceipt:
    content = _content(path)
    opening = content[:_OPENING_BYTES]
    _require_an_object(path, opening)
    try:
        _require_our_schema(path, decode_receipt(content, _SchemaOnly).schema)
        document = decode_receipt(content, ReceiptDocument)
    except msgspec.ValidationError as error:
        raise _damaged(path, f"{error!s:.200}") from None
    except DECODE_ERRORS as error:
        if SCHEMA not in _as_text(opening):
            raise _not_a_receipt(path, "it is not one JSON document") from None
        raise _damaged(path, f"its JSON is cut short or not valid ({error!s:.200})") from None
    return OpenedReceipt(path, hashlib.sha256(content).hexdigest(), document)


def _content(path: Path) -> bytes | mmap.mmap:
    """The file's bytes. They are mapped where they can be, as a fleet's receipt may be larger than memory."""
    try:
        with path.open("rb") as file:
            if path.is_file() and path.stat().st_size:
                _require_within_the_limit(path, path.stat().st_size, MAX_RECEIPT_BYTES)
                return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            content = file.read(_OPENING_BYTES)
            _require_an_object(path, content)
            content += file.read(MAX_PIPED_BYTES)
            _require_within_the_limit(path, len(content), MAX_PIPED_BYTES)
            return content
    except OSError as error:
        if error.errno == errno.ENOMEM:
            raise MemoryError from None
        raise MarkertraceError(f"Cannot read {path}: {error.strerror}. {_WAY_OUT}") from None


def _require_within_the_limit(path: Path, size: int, limit: int) -> None:
    if size > limit:
        raise MarkertraceError(
            f"{path} is over the limit of {limit >> 20:,} MiB. Give a file, from `analyze` with --since or --id."
        )


def _require_an_object(path: Path, opening: bytes) -> None:
    if opening.startswith(_GZIP_MAGIC):
        raise MarkertraceError(f"{path} is compressed. Unpack it first.")
    text = _as_text(opening).strip()
    if not text.startswith("{"):
        raise _not_a_receipt(path, "it does not start as a JSON object" if text else "it is empty")


def _as_text(opening: bytes) -> str:
    return opening.decode(json.detect_encoding(opening), errors="replace")


def _require_our_schema(path: Path, schema: object) -> None:
    if schema == SCHEMA:
        return
    if str(schema).startswith(SCHEMA.partition("/")[0]):
        raise MarkertraceError(f"{path} is a {schema!s:.60}, and this version reads {SCHEMA}. Upgrade markertrace.")
    raise _not_a_receipt(path, "it names no schema" if schema is None else f"its schema is {schema!s:.60}")


def _not_a_receipt(path: Path, why: str) -> MarkertraceError:
    return MarkertraceError(f"{path} is not a receipt: {why}. {_WAY_OUT}")


def _damaged(path: Path, why: str) -> MarkertraceError:
    return MarkertraceError(f"{path} is damaged: {why}. Get a fresh copy, or run `markertrace analyze` again.")
