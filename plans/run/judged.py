"""What run.json keeps of each request and its entries. This is run.json's own stored form, and a receipt has more."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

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


class RequestOutcome(msgspec.Struct):
    name: str
    #: Why there is no usable reply.
    problem: str | None
    right_answer: bool | None
    #: One for each choice. Empty if the request was not analyzed.
    judged: list[RecordedChoice]
    #: Why the excerpt lacks all or part of its trace.
    trace_problem: str | None = None
    case: str | None = None
    #: What a sweep set in it, the seed included.
    settings: dict[str, Any] = {}
    #: Its body, as it was sent.
    file: str | None = None
    response_id: str | None = None
    #: `right_answer` for each choice. It is true only if all of these are.
    right_by_choice: list[bool] = []


def recorded_choices(entries: Sequence[Entry]) -> list[RecordedChoice]:
    return msgspec.convert(entries, list[RecordedChoice], from_attributes=True)
