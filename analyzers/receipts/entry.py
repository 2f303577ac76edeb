"""One request's entry in a receipt: one type for the analyzer, which writes it, and for all that read it.

Field names are the JSON keys. Indices count output tokens from 0.
"""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import Any, Literal

from markertrace.analyzers.findings.finding import Finding
from markertrace.analyzers.verdicts.codes import FORCED, UNKNOWN, Code, Reason, ResponseFrom, Status, Verdict
from markertrace.analyzers.verdicts.judgement import origin_on_stored_row
from markertrace.format.bodies import Number


@dataclass
class RankEvidence:
    """What one rank saw of the row that decided a close."""

    rank: int
    saw: str
    stores: int
    stores_kept: int
    # Only where this rank stored to that row.
    step: int | None = None
    row: int | None = None


@dataclass
class Close:
    index: int
    verdict: Verdict
    ordinal: int
    origins: list[Verdict]  # one for each token of the marker
    # Only for a forced close. They describe its first forced token, as the later ones follow from that.
    first_forced_index: int | None = None
    logit: Number | None = None
    probability: Number | None = None
    was_argmax: bool | None = None
    top_token: int | None = None
    accepted_draft: bool = False
    # Not for an unknown close.
    shaping: list[str] = field(default_factory=list)
    ranks: list[RankEvidence] = field(default_factory=list)
    # Only for a HintedClose.
    consistent_with: Verdict | None = None


class HintedClose(Close):
    """A close with no trace. Its verdict is unknown, and `consistent_with` is a hint, or null if there is none."""


@dataclass
class Ending:
    by: str
    proof: Literal["trace", "response"]


@dataclass(frozen=True)
class OutputStore:
    index: int
    step: int | None
    row: int
    kept: bool
    token: int
    logit: Number | None
    probability: Number | None
    top_token: int | None


@dataclass(frozen=True)
class OutputStep:
    step: int
    index: int
    kept: int
    rows: str  # a letter for each


@dataclass
class OutputRank:
    rank: int
    stores: list[OutputStore]
    steps: list[OutputStep]


@dataclass
class Output:
    """Every committed token, store and step, for a report."""

    token_ids: list[int]
    seen: str  # a letter for each token
    spans: list[tuple[int, int]]
    budget_lines: list[int]
    ranks: list[OutputRank]

    def stored_origins(self) -> dict[int, Verdict]:
        """For each committed row that was stored to, by index: forced, or unknown if another token came out."""
        kept = (store for rank in self.ranks for store in rank.stores if store.kept)
        return {store.index: origin_on_stored_row(self.token_ids[store.index], store.token) for store in kept}


@dataclass
class Entry:
    id: str | None
    choice: int
    status: Status
    closes: list[Close]
    reasons: list[Reason]
    findings: list[Finding]
    tokens: int
    budget: int | None = None
    reasoning_tokens: int | None = None
    forced_indices: list[int] | None = None  # None unless it is reconciled
    ended: Ending | None = None
    tail: int | None = None  # None unless the trace describes the output to its end
    engine: str | None = None
    response_from: ResponseFrom | None = None  # None unless it is reconciled
    time: str | None = None  # when it reached the workers, in ISO 8601
    #: Where reasoning was open, as in `output`. None unless a trace describes the output.
    spans: list[tuple[int, int]] | None = None
    output: Output | None = None

    @property
    def troubles(self) -> list[Reason]:
        """Its own reasons. Every request of an older log lacks the server's record."""
        return [reason for reason in self.reasons if reason.code != Code.NO_SERVER_RECORD]

    @property
    def has_no_trace(self) -> bool:
        """Whether all that it says comes from the response and its request."""
        return any(reason.code == Code.NO_TRACE for reason in self.reasons)

    @property
    def probability(self) -> float | None:
        """The model's own, for the token that the budget's first store of a close forced."""
        forced = next((close for close in self.closes if close.verdict == FORCED), None)
        return forced.probability if forced and not isinstance(forced.probability, str) else None

    @property
    def faults(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.is_fault]

    def encode(self) -> bytes:
        return _encoder.encode(self).encode()

    @classmethod
    def from_json(cls, value: dict[str, Any]) -> Entry:
        """Only for what `encode` wrote, as nothing is checked. Decode a stranger's receipt with msgspec."""
        entry = cls(**value)
        entry.closes = [_close_from_json(close) for close in value["closes"]]
        entry.reasons = [Reason(**reason) for reason in value["reasons"]]
        entry.findings = [Finding(**finding) for finding in value["findings"]]
        entry.ended = Ending(**value["ended"]) if value["ended"] else None
        entry.output = _output_from_json(value["output"]) if "output" in value else None
        return entry


def _close_from_json(value: dict[str, Any]) -> Close:
    close = HintedClose(**value) if "consistent_with" in value else Close(**value)
    close.ranks = [RankEvidence(**rank) for rank in value.get("ranks", ())]
    return close


def _output_from_json(value: dict[str, Any]) -> Output:
    output = Output(**value)
    output.ranks = [
        OutputRank(
            rank["rank"],
            stores=[OutputStore(**store) for store in rank["stores"]],
            steps=[OutputStep(**step) for step in rank["steps"]],
        )
        for rank in value["ranks"]
    ]
    return output


_ONLY_IF_FORCED = ("first_forced_index", "logit", "probability", "was_argmax", "top_token", "accepted_draft")


def _keys_left_out(part: object) -> tuple[str, ...]:
    """A key that does not apply is absent, and not null."""
    match part:
        case HintedClose():
            return (*_ONLY_IF_FORCED, "shaping", "ranks")
        case Close() if part.verdict == UNKNOWN:
            return (*_ONLY_IF_FORCED, "shaping", "ranks", "consistent_with")
        case Close() if part.verdict != FORCED:
            return (*_ONLY_IF_FORCED, "consistent_with")
        case Close():
            return ("consistent_with",)
        case RankEvidence(row=None):
            return ("step", "row")
        case Entry(output=None):
            return ("output",)
    return ()


def _as_object(part: object) -> dict[str, Any]:
    members = vars(part).copy()
    for key in _keys_left_out(part):
        del members[key]
    return members


_encoder = json.JSONEncoder(separators=(",", ":"), check_circular=False, default=_as_object)
