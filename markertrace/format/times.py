"""Records hold times as seconds since 1970. Receipts and messages spell them in one way."""

from __future__ import annotations

from datetime import UTC, datetime, timedelta

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def iso_time(seconds: int) -> str:
    """Such as 2026-03-01T14:00:05Z."""
    return (_EPOCH + timedelta(seconds=seconds)).isoformat().replace("+00:00", "Z")
