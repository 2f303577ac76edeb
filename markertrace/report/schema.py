"""The part of a receipt that a page shows. A receipt may come from a stranger, so every field is checked."""

from __future__ import annotations

import sys
from typing import Annotated, Literal

from msgspec import Meta, Raw, Struct

from markertrace.analyzers.findings.finding import POST_STOP_TAIL

Count = Annotated[int, Meta(ge=0, le=sys.maxsize)]
Index = Annotated[int, Meta(ge=-sys.maxsize, le=sys.maxsize)]
Verdict = Literal["forced", "sampled", "unknown"]
Status = Literal["reconciled", "not_reconciled", "unknown"]
Outcome = Literal["forced", "sampled", "unknown", "unclosed"]
#: Non-finite numbers are strings.
Number = float | str | None


class Reason(Struct, frozen=True, gc=False):
    code: str
    message: str


class Finding(Struct, gc=False):
    code: str
    index: Index | None
    message: str
    next_step: str
    evidence: Raw = Raw(b"{}")


class Sight(Struct, gc=False):
    rank: Count
    saw: str


class Close(Struct, gc=False):
    index: Count
    verdict: Verdict
    origins: list[Verdict]
    first_forced_index: Count | None = None
    probability: Number = None
    was_argmax: bool | None = None
    top_token: Index | None = None
    accepted_draft: bool = False
    shaping: list[str] = []
    ranks: list[Sight] = []


class Ending(Struct, gc=False):
    by: str
    proof: str


class Store(Struct, frozen=True, gc=False):
    index: Index
    step: Index
    row: Index
    kept: bool
    token: Index
    logit: Number
    probability: Number
    top_token: Index | None


class Step(Struct, frozen=True, gc=False):
    step: Index
    index: Index
    kept: Index
    rows: Annotated[str, Meta(pattern=r"\A[FLSBN]*\Z")]


class Rank(Struct):
    rank: Count
    stores: list[Store]
    steps: list[Step]


class Output(Struct):
    token_ids: list[Index]
    spans: list[tuple[Index, Index]]
    budget_lines: list[Count]
    ranks: list[Rank]


class Request(Struct, gc=False):
    id: str | None
    choice: Index
    status: Status
    closes: list[Close]
    reasons: list[Reason]
    findings: list[Finding]
    tokens: Count
    budget: Index | None
    reasoning_tokens: Count | None
    forced_indices: list[Count] | None
    ended: Ending | None
    tail: Count | None
    #: Most of a receipt's bytes, so it is decoded only for the requests that are shown.
    output: Raw = Raw()

    @property
    def faults(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.code != POST_STOP_TAIL]

    @property
    def outcome(self) -> Outcome:
        if self.reasons:
            return "unknown"
        if not self.closes:
            return "unclosed"
        return "forced" if any(close.verdict == "forced" for close in self.closes) else "sampled"


class Server(Struct):
    engine: str
    format: str
    ranks: list[Index]
    selftest_device: str | None
    vllm: str | None = None
    gates: dict[str, object] | None = None
    patches: list[object] | None = None
    overlay: bool | None = None
    topology: dict[str, object] | None = None


class Totals(Struct):
    requests: dict[str, Count]
    closes: dict[str, Count]


class Document(Struct):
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
    servers: list[Server]
    requests: list[Raw]
