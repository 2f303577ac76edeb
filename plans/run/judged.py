"""What run.json keeps of each request and its entries. This is run.json's own stored form, and a receipt has more."""

from __future__ import annotations

from collections.abc import Sequence

import msgspec

from markertrace.analyzers.receipts.entry import Entry
from markertrace.privacy import FileName, Prose, RequestMembers, ResponseId


class CodedMessage(msgspec.Struct, frozen=True):
    """A reason or a finding."""

    code: str
    message: Prose = ""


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
    name: Prose
    #: Why there is no usable reply.
    problem: Prose | None
    right_answer: bool | None
    #: One for each choice. Empty if the request was not analyzed.
    judged: list[RecordedChoice]
    #: Why the excerpt lacks all or part of its trace.
    trace_problem: Prose | None = None
    case: Prose | None = None
    #: What a sweep set in it, the seed included.
    settings: RequestMembers = {}
    #: Its body, as it was sent.
    file: FileName | None = None
    response_id: ResponseId | None = None
    #: `right_answer` for each choice. It is true only if all of these are.
    right_by_choice: list[bool] = []


def recorded_choices(entries: Sequence[Entry]) -> list[RecordedChoice]:
    return msgspec.convert(entries, list[RecordedChoice], from_attributes=True)
