"""Where the records in one line of text begin and end."""

from __future__ import annotations

import json
import re

from markertrace.format import records
from markertrace.format.anvil import ANVIL_SENTINEL

IN_EVERY_SENTINEL = b"MARKER"

_RECORD_START = re.compile(rb"MARKERTRACE(?:-API)?/[0-9]+ [0-9a-f]{8}\.|ANVIL_MARKER_TRACE +[{\[]|^ANVIL_MARKER_TRACE ")
_MAX_START_LENGTH = 40
_CHECKSUM = re.compile(rb" [a-p]{8}")


def from_each_sentinel(line: bytes) -> list[bytes]:
    """Usually one part. There are more where a write was torn, or where lines end in CR alone."""
    last_sentinel = line.rfind(IN_EVERY_SENTINEL)  # which is much quicker than the pattern
    starts = [match.start() for match in _RECORD_START.finditer(line, 0, last_sentinel + _MAX_START_LENGTH)]
    return [line[begin:end].partition(b"\r")[0] for begin, end in zip(starts, [*starts[1:], None], strict=False)]


def less_trailing_text(record: bytes) -> bytes:
    """Another writer's text can follow a whole record, where its newline was lost."""
    if record.startswith(ANVIL_SENTINEL):
        return record if record.endswith(b"}") else _up_to_end_of_json(record)
    if records.is_sealed(record):
        return record
    for checksum in _CHECKSUM.finditer(record[: records.MAX_LINE]):
        if records.is_sealed(record[: checksum.end()]):
            return record[: checksum.end()]
    return record


def checksums_hold(line: bytes) -> bool:
    """Whether the line has records, and each is whole as it stands, with nothing to unquote."""
    parts = from_each_sentinel(line)
    return bool(parts) and all(records.is_sealed(less_trailing_text(part)) for part in parts)


def looks_whole(record: bytes) -> bool:
    return record.endswith(b"}") if record.startswith(ANVIL_SENTINEL) else records.is_sealed(record)


def _up_to_end_of_json(record: bytes) -> bytes:
    try:
        _, end = json.JSONDecoder().raw_decode(record.decode("latin-1"), len(ANVIL_SENTINEL))
    except (ValueError, RecursionError):
        return record
    return record[:end]
