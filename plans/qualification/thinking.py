"""Thinking controls and allowances, and what a turn must show for them to have worked."""

from __future__ import annotations

from typing import Annotated, Any, Literal

import msgspec

from markertrace.format.roles import SPELLINGS
from markertrace.plans.qualification.failures import EXHAUSTED, Failed, quoted
from markertrace.plans.qualification.judges import RUN_ON_HINT
from markertrace.plans.qualification.turns import Turn

OPEN, CLOSE = "<think>", "</think>"
#: A forced end may begin with a steering phrase, which counts as reasoning.
BUDGET_SLACK = 32
_TURN_MARKERS = (*SPELLINGS["turn_start"], *SPELLINGS["turn_end"])


class Control(msgspec.Struct, frozen=True):
    """With nothing set, the server's default."""

    enable_thinking: bool | None = None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    budget: Annotated[int, msgspec.Meta(ge=0)] | None = None
    reasoning: Literal["required", "forbidden", "any"] = "any"

    @property
    def label(self) -> str:
        settings = {"enable_thinking": self.enable_thinking, "reasoning_effort": self.reasoning_effort}
        given = [f"{key}={value}".lower() for key, value in settings.items() if value is not None]
        return " ".join(given + [f"budget={self.budget}"] * (self.budget is not None)) or "default"

    def applied_to(self, body: dict[str, Any]) -> dict[str, Any]:
        fields: dict[str, Any] = {"reasoning_effort": self.reasoning_effort, "thinking_token_budget": self.budget}
        if self.enable_thinking is not None:
            template = body.get("chat_template_kwargs", {})
            fields["chat_template_kwargs"] = template | {"enable_thinking": self.enable_thinking}
        return body | {key: value for key, value in fields.items() if value is not None}


class Thinking(Control, frozen=True):
    """The control of every request. A server has one cap, so it gets the sum, and the answer is measured after."""

    answer_tokens: Annotated[int, msgspec.Meta(ge=1)] = 512
    headroom_tokens: Annotated[int, msgspec.Meta(ge=0)] = 4096

    def __post_init__(self) -> None:
        self.must_hold(self)

    @property
    def cap(self) -> int:
        return self.answer_tokens + self.headroom_tokens

    def must_hold(self, control: Control) -> None:
        if (control.budget or 0) > self.headroom_tokens:
            raise ValueError(
                f"a budget of {control.budget} would eat into the answer's allowance; "
                f"raise headroom_tokens from {self.headroom_tokens}, or lower the budget"
            )


def judge_turn(turn: Turn, control: Control, allowance: Thinking) -> None:
    """What every turn must satisfy, whatever was asked."""
    _ended_by_itself(turn, allowance)
    _stayed_in_its_turn(turn)
    _shows_the_reasoning_expected(turn, control)
    if CLOSE in turn.content or OPEN in turn.content:
        raise Failed(
            "reasoning_in_answer",
            f"The answer has a reasoning marker in it: {quoted(turn.content)}. Check the server's --reasoning-parser.",
        )
    if not (turn.content.strip() or turn.calls):
        raise Failed(
            "no_answer", f"The model stopped with no answer, after {len(turn.reasoning)} characters of reasoning."
        )
    _kept_to_its_allowance(turn, allowance)


def _ended_by_itself(turn: Turn, allowance: Thinking) -> None:
    # A server may say "tool_calls" or "completed" even where the cap is what ended the turn.
    spent = (turn.output_tokens or 0) >= allowance.cap
    capped = turn.finish_reason == "length" or (spent and bool(turn.calls or not visible_answer(turn)))
    if capped and turn.calls:
        raise Failed("ran_on", f"The model made a tool call, and went on to the cap of {allowance.cap}. {RUN_ON_HINT}")
    if capped and not visible_answer(turn):
        raise Failed(
            EXHAUSTED,
            f"The reply reached the length cap with no answer ({allowance.answer_tokens} answer tokens and "
            f"{allowance.headroom_tokens} of headroom). Set a budget, turn thinking off, or raise headroom_tokens.",
        )
    if capped:
        raise Failed(
            "answer_cut_short",
            f"The reply reached the length cap of {allowance.cap} within its answer: {quoted(turn.content)}.",
        )
    if turn.finish_reason not in ("stop", "tool_calls"):
        raise Failed("bad_finish", f"The reply's finish_reason is {quoted(str(turn.finish_reason))}.")


def visible_answer(turn: Turn) -> str:
    """Without a reasoning parser, the reasoning is in the content."""
    return turn.content.rpartition(CLOSE)[2].partition(OPEN)[0].strip()


def _stayed_in_its_turn(turn: Turn) -> None:
    if marker := next((marker for marker in _TURN_MARKERS if marker in turn.content), None):
        raise Failed("ran_on", f"The answer goes on past {marker}. Check that the model's EOS list has that token.")


def _shows_the_reasoning_expected(turn: Turn, control: Control) -> None:
    # Text is evidence. A count is too, where the text is withheld, but an empty span may count its markers.
    counted = turn.reasoning_tokens or 0
    inline = turn.content.partition(CLOSE)[0].replace(OPEN, "") if CLOSE in turn.content else ""
    reasoned = bool(turn.reasoning.strip() or inline.strip() or (counted > 2 and not turn.reasoning))
    if control.reasoning == "required" and not reasoned:
        raise Failed(
            "reasoning_missing",
            f"Reasoning is required under {control.label}, and the reply has neither its text nor a count of it. "
            "Check the chat template and --reasoning-parser.",
        )
    if control.reasoning == "forbidden" and reasoned:
        evidence = quoted(turn.reasoning or inline) if turn.reasoning or inline else f"{counted} tokens of it"
        raise Failed("reasoning_forbidden", f"Reasoning is forbidden under {control.label}, and there is {evidence}.")
    # No word is less than a token, so words bound the count from below.
    spent = counted or len(turn.reasoning.split())
    if control.budget is not None and spent > control.budget + BUDGET_SLACK:
        raise Failed(
            "budget_exceeded",
            f"The reply has at least {spent} tokens of reasoning under a budget of {control.budget}. "
            "Check --reasoning-config, and that the router passes thinking_token_budget on.",
        )


def _kept_to_its_allowance(turn: Turn, allowance: Thinking) -> None:
    if turn.output_tokens is None or (turn.reasoning and not turn.reasoning_tokens):
        # The server does not say how its output divides, and no word is less than a token.
        visible, at_least = len(turn.content.split()), "at least "
    else:
        visible, at_least = turn.output_tokens - (turn.reasoning_tokens or 0), ""
    if visible > allowance.answer_tokens:
        hint = RUN_ON_HINT if turn.calls else "Headroom is for reasoning alone; raise answer_tokens if this is wanted."
        raise Failed(
            "answer_too_long",
            f"The answer took {at_least}{visible} tokens, and is allowed {allowance.answer_tokens}. {hint}",
        )
