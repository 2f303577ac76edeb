"""The part of a receipt's head that a page shows. A receipt may come from a stranger, so every field is checked."""

from __future__ import annotations

from typing import Annotated

from msgspec import Meta, Raw, Struct

from markertrace.analyzers.verdicts.codes import Reason, Status
from markertrace.report.checks import MAX_NUMBER

Count = Annotated[int, Meta(ge=0, le=MAX_NUMBER)]
Index = Annotated[int, Meta(ge=-MAX_NUMBER, le=MAX_NUMBER)]


class ServerSummary(Struct):
    engine: str
    format: str
    ranks: list[Index]
    selftest_device: str | None
    vllm: str | None = None
    gates: dict[str, object] | None = None
    patches: list[object] | None = None
    overlay: bool | None = None
    topology: dict[str, object] | None = None
    model: object = None
    tokens: object = None
    markers: dict[str, object] | None = None
    revision: object = None
    runner: object = None
    torch: object = None
    triton: object = None
    device: object = None
    sources: dict[str, str] | None = None


class Totals(Struct):
    requests: dict[str, Count]
    closes: dict[str, Count]


class ReceiptDocument(Struct):
    status: Status
    rules: str
    analyzer_sha256: str
    logs_sha256: str | None
    startup_logs_sha256: str | None
    response_sha256: list[str | None]
    request_sha256: list[str | None]
    reasons: list[Reason]
    notes: list[str]
    summary: Totals
    servers: list[ServerSummary]
    #: Still JSON, so that they can be decoded one at a time.
    requests: list[Raw]
