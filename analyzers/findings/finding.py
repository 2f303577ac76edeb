"""A finding, and the list of their codes. docs/reference/findings.md has an example of each."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

#: The one finding that a healthy request can have.
POST_STOP_TAIL = "post_stop_tail"
CODES = (
    "reasoning_exhausted",
    "stopped_in_reasoning",
    "empty_answer",
    "answer_cut",
    "repeated_close",
    "missing_stop_token",
    "unexpected_turn",
    "span_never_opened",
    "budget_not_applied",
    "budget_spent_by_prompt",
    "force_lost",
    "force_not_due",
    "force_against_grammar",
    "forced_end_lacks_close",
    "forced_sequence_broken",
    "forced_in_tool_call",
    "budget_not_received",
    "thinking_switch_ignored",
    "format_not_enforced",
    "text_split_mismatch",
    POST_STOP_TAIL,
)
#: The findings that cannot be made without the request's body, without a response, or without a trace.
NEED_THE_REQUEST = ("budget_not_received", "thinking_switch_ignored", "format_not_enforced")
NEED_A_RESPONSE = (*NEED_THE_REQUEST, "text_split_mismatch")
NEED_A_TRACE = (
    "force_lost",
    "force_not_due",
    "force_against_grammar",
    "forced_end_lacks_close",
    "forced_sequence_broken",
    "forced_in_tool_call",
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


def in_tokens(count: int) -> str:
    return "1 token" if count == 1 else f"{count} tokens"
