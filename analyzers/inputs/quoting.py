"""Takes trace lines out of the quotes that a log put around them: those of JSON strings, and of CSV cells."""

from __future__ import annotations

import csv
import json
import re
from typing import Any

from markertrace.analyzers.inputs.record_bounds import IN_EVERY_SENTINEL, checksums_hold

_OPENS_A_JSON_STRING = re.compile(rb'(?:^|[:,=\[])\s*+"')
_ENDS_AS_A_BARE_RECORD = re.compile(rb' [a-p]{8}\s*$|ANVIL_MARKER_TRACE \{"')
_JSON_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"', re.DOTALL)
_CSV_DELIMITER = re.compile(r'[,;\t](?=")')


def unquoted(line: bytes) -> list[bytes] | None:
    """The quoted texts that hold a sentinel, or None if the line's records stand as they were written."""
    sentinel = line.find(IN_EVERY_SENTINEL)
    if sentinel < 0:
        return None
    quote = line.find(b'"', sentinel)
    if line.startswith(b'""', quote):
        return None if checksums_hold(line) else _csv_cells(line, sentinel)
    if not _OPENS_A_JSON_STRING.search(line[:sentinel]) or _ENDS_AS_A_BARE_RECORD.search(line):
        return None
    # Fluent Bit's standard output puts quotes around a line, and escapes none within it.
    if line[quote - 1 : quote] != b"\\" and checksums_hold(line):
        return None
    return _json_strings(line)


def _csv_cells(line: bytes, sentinel: int) -> list[bytes] | None:
    if b"\r" in line.rstrip():
        return line.split(b"\r")  # rows that end in CR alone, each to be unquoted in its turn
    row = line.decode("latin-1")  # which keeps every byte
    if line.count(b'"', 0, sentinel) % 2 == 0:
        row = '"' + row  # the cell began on an earlier line
    delimiter = _CSV_DELIMITER.search(row)
    try:
        cells = next(csv.reader([row], delimiter=delimiter[0] if delimiter else ","))
    except csv.Error:
        return None
    return [cell.encode("latin-1") for cell in cells]


def _json_strings(line: bytes) -> list[bytes]:
    found, at = [], 0
    while (at := line.find(b'"', at)) >= 0:
        match = _JSON_STRING.match(line, at)
        # A string that is cut short still holds whole lines.
        literal = match[0] if match else line[at : max(line.rfind(b"\\n"), at + 1)] + b'"'
        if IN_EVERY_SENTINEL in literal and (text := json_or_none(literal)):
            found.append(str(text).encode(errors="replace"))
        at = match.end() if match else len(line)
    return found


def json_or_none(text: bytes) -> Any:
    try:
        return json.loads(text.decode(errors="replace"), strict=False)
    except (ValueError, RecursionError):
        return None
