"""A finding, and the list of their codes. docs/rules.md has an example of each."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

#: The one finding that a healthy request can have.
POST_STOP_TAIL = "post_stop_tail"
CODES = (
    "budget_not_applied",
    "budget_not_received",
    "force_lost",
    "force_not_due",
    "forced_sequence_broken",
    "repeated_close",
    "forced_in_tool_call",
    "budget_spent_by_prompt",
    "reasoning_exhausted",
    "missing_stop_token",
    "text_split_mismatch",
    POST_STOP_TAIL,
)
REPORT_IT = "Run `markertrace selftest` on this build, and report it with a bundle of this request."


@dataclass(frozen=True)
class Finding:
    code: str
    index: int | None
    message: str
    next_step: str
    evidence: dict[str, Any] = field(default_factory=dict)

    @property
    def is_fault(self) -> bool:
        return self.code != POST_STOP_TAIL
