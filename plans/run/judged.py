"""What run.json keeps of each entry of the receipt. This is run.json's own stored form, and a receipt has more."""

from __future__ import annotations

from collections.abc import Sequence

import msgspec

from markertrace.analyzers.receipts.entry import Entry


class CodedMessage(msgspec.Struct, frozen=True):
    """A reason or a finding."""

    code: str
    message: str = ""


class RecordedClose(msgspec.Struct, frozen=True):
    index: int
    verdict: str
    ordinal: int = 1
    probability: float | str | None = None
    was_argmax: bool | None = None


class RecordedChoice(msgspec.Struct, frozen=True):
    status: str
    closes: list[RecordedClose] = []
    reasons: list[CodedMessage] = []
    findings: list[CodedMessage] = []


def recorded_choices(entries: Sequence[Entry]) -> list[RecordedChoice]:
    return msgspec.convert(entries, list[RecordedChoice], from_attributes=True)
