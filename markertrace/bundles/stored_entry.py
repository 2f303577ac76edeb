"""Reads a receipt's JSON back into the analyzer's own types."""

from __future__ import annotations

import json
import mmap
from dataclasses import dataclass
from typing import TypeVar

import msgspec

from markertrace.analyzers.receipts.entry import Entry

T = TypeVar("T")
#: All that decoding raises for bad input.
DECODE_ERRORS = (msgspec.MsgspecError, ValueError, RecursionError)


@dataclass
class StoredEntry(Entry):
    """A request's entry, as it is read from a receipt."""

    #: Most of a receipt's bytes, so it stays JSON until someone needs it. It is empty where the entry has none.
    output: msgspec.Raw = b""  # type: ignore[assignment]


def decode_receipt(content: bytes | mmap.mmap, kind: type[T]) -> T:
    """A receipt as `kind`, in whichever encoding it was saved."""
    try:
        return msgspec.json.decode(content, type=kind)
    except msgspec.ValidationError:
        raise
    except (msgspec.DecodeError, UnicodeError):
        # Unlike json, msgspec takes no byte-order mark, no UTF-16, and no half of a surrogate pair in an id.
        as_utf8 = json.dumps(json.loads(content[:]), ensure_ascii=False).encode(errors="replace")
        return msgspec.json.decode(as_utf8, type=kind)
