"""Reads one side of a comparison. What the evidence does not show is None, and is never taken for a no."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path

from markertrace.analyzers.findings.finding import CODES, NEED_A_RESPONSE, NEED_THE_REQUEST
from markertrace.analyzers.verdicts.codes import NOT_RECONCILED, Code
from markertrace.asked import Asked, asked_in
from markertrace.format.header import MARKERS_ONLY
from markertrace.format.masking import HIDDEN
from markertrace.report.outcomes import RequestOutcome, is_unfinished, outcome_of
from markertrace.report.schema import ReceiptDocument
from markertrace.studies.sources import Exchange, Source, StudiedRequest, open_source

_NEEDS_LOGITS = "force_against_grammar"
_FIRST_RELEASE_ANALYZER = "a2c3fc768a0ea97f3b51e4dcb048714b1e4acb163402b3b095de9999a966bd44"
_FIRST_RELEASE_FINDINGS = {
    "reasoning_exhausted",
    "repeated_close",
    "missing_stop_token",
    "budget_not_applied",
    "budget_spent_by_prompt",
    "force_lost",
    "force_not_due",
    "forced_sequence_broken",
    "forced_in_tool_call",
    "budget_not_received",
    "text_split_mismatch",
}


@dataclass(frozen=True, slots=True)
class Observation:
    """One request, or one choice of a request that has several."""

    number: int  # its place in the receipt, from 0
    name: str
    choice: int
    engine: str | None
    exchange: Exchange | None
    asked: Asked | None
    #: Equal for observations of one side that are not independent.
    draw: Hashable
    outcome: RequestOutcome
    why_unknown: str | None
    is_workers_word: bool
    budget: int | None
    #: None unless a trace describes the output to its end.
    reasoning_tokens: int | None
    right_answer: bool | None
    findings: frozenset[str]
    #: The findings that its analysis could not have made.
    blind_to: frozenset[str]

    @property
    def is_forced(self) -> bool | None:
        return None if self.outcome == "unknown" else self.outcome == "forced"

    @property
    def is_described(self) -> bool:
        return self.reasoning_tokens is not None

    def has(self, code: str) -> bool | None:
        """None even for a finding that it has, if it could not have shown the lack of it: a share needs both."""
        return code in self.findings if self.is_described and code not in self.blind_to else None


@dataclass(frozen=True)
class Side:
    label: str
    source: Source
    observations: list[Observation]

    @property
    def has_bodies(self) -> bool:
        return any(each.asked for each in self.observations)

    def token_ids(self, observation: Observation) -> tuple[list[int] | None, list[int] | None]:
        """Those of the prompt, and those that the client received. They are read afresh, as a side may be large."""
        entry = self.source.receipt.request(observation.number)
        response = StudiedRequest(observation.number, entry, observation.exchange).response()
        if response and response.has_token_ids:
            return response.prompt or None, response.tokens
        output = self.source.receipt.output(entry, observation.number)
        if output is None or not observation.is_described or HIDDEN in output.token_ids:
            return None, None
        return None, output.token_ids[: entry.tokens]


def read_side(label: str, path: Path) -> Side:
    source = open_source(path)
    blind_to = _findings_not_looked_for(source.head)
    masked_engines = {server.engine for server in source.head.servers if server.tokens == MARKERS_ONLY}
    blind_if_masked = blind_to | {_NEEDS_LOGITS}
    observations = [
        _observe(request, blind_if_masked if request.entry.engine in masked_engines else blind_to)
        for request in source.requests()
    ]
    return Side(label, source, observations)


def _findings_not_looked_for(head: ReceiptDocument) -> frozenset[str]:
    codes: set[str] = set()
    if not head.response_sha256:
        codes.update(NEED_A_RESPONSE)
    if not head.request_sha256 or any(reason.code == Code.MALFORMED_REQUEST for reason in head.reasons):
        codes.update(NEED_THE_REQUEST)
    if head.analyzer_sha256 == _FIRST_RELEASE_ANALYZER:
        codes.update(set(CODES) - _FIRST_RELEASE_FINDINGS)
    return frozenset(codes)


def _observe(request: StudiedRequest, blind_to: frozenset[str]) -> Observation:
    entry, exchange = request.entry, request.exchange
    asked = asked_in(exchange.request_body()) if exchange else None
    outcome = outcome_of(entry)
    name = exchange.name if exchange else entry.id or f"request {request.number + 1}"
    is_described = entry.tail is not None and not is_unfinished(entry)
    return Observation(
        number=request.number,
        name=f"{name}[{entry.choice}]" if entry.choice else name,
        choice=entry.choice,
        engine=entry.engine,
        exchange=exchange,
        asked=asked,
        draw=(asked and asked.draw(entry.choice)) or request.number,
        outcome=outcome,
        why_unknown=entry.troubles[0].code if outcome == "unknown" and entry.troubles else None,
        is_workers_word=entry.status == NOT_RECONCILED and outcome != "unknown",
        budget=entry.budget,
        reasoning_tokens=entry.reasoning_tokens if is_described else None,
        right_answer=request.right_answer,
        findings=frozenset(finding.code for finding in entry.faults),
        blind_to=blind_to,
    )
