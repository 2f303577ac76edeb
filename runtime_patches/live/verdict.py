"""What the front end concluded about one output."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Final, Literal

from markertrace.analyzers.verdicts.codes import UNKNOWN, Reason, Verdict

#: Weaker than "reconciled": it rests on the rank that sampled, with no check that ranks agree.
OBSERVED: Final = "observed"
LiveStatus = Literal["observed", "unknown"]


@dataclass(frozen=True)
class LiveClose:
    index: int
    verdict: Verdict
    probability: float | None = None  # that the model gave the stored token; only a forced close has one


@dataclass(frozen=True, kw_only=True)
class LiveVerdict:
    length: int = 0  # of the output, in tokens
    closes: Sequence[LiveClose] = ()
    forced_indices: Sequence[int] | None = None  # None unless observed
    reasoning_tokens: int | None = None  # None unless observed
    findings: Sequence[str] = ()  # their codes
    reasons: Sequence[Reason] = ()
    budget: int | None = None
    has_lost_store: bool = False  # the budget stored one token on some row, and another came out

    @property
    def status(self) -> LiveStatus:
        return UNKNOWN if self.reasons else OBSERVED

    def loss_mask(self) -> bytes | None:
        """A byte for each token: 1 if the model chose it, and 0 if it was forced. None if some token is neither."""
        if self.forced_indices is None or self.has_lost_store:
            return None
        mask = bytearray(b"\1" * self.length)
        for index in self.forced_indices:
            mask[index] = 0
        return bytes(mask)

    def to_json(self) -> dict[str, Any]:
        """The `markertrace` field of a response, and the attribute of an offline output."""
        return {
            "status": self.status,
            "closes": [dict(vars(close)) for close in self.closes],
            "forced_indices": None if self.forced_indices is None else list(self.forced_indices),
            "reasoning_tokens": self.reasoning_tokens,
            "findings": list(self.findings),
            "reasons": [str(reason.code) for reason in self.reasons],
        }

    def to_json_without_reasoning(self) -> dict[str, Any]:
        """For `include_reasoning: false`: verdicts and codes only."""
        return self.to_json() | {
            "closes": [{"verdict": close.verdict} for close in self.closes],
            "forced_indices": None,
            "reasoning_tokens": None,
        }
