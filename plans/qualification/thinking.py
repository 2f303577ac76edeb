"""Thinking controls and allowances, and what a turn must show for them to have worked."""

from __future__ import annotations

from typing import Annotated, Any, Literal

import msgspec

from markertrace.analyzers.findings.budget import MAX_FORCED_PHRASE
from markertrace.analyzers.findings.output import MAX_EMPTY_SPAN_TOKENS
from markertrace.format.families import MARKER_TEXTS
from markertrace.format.roles import SPELLINGS
from markertrace.plans.qualification.failures import EXHAUSTED, AttemptFailed, quoted
from markertrace.plans.qualification.judges import RUN_ON_HINT
from markertrace.plans.qualification.turns import ModelTurn

OPEN, CLOSE = "<think>", "</think>"
_TURN_MARKERS = (*SPELLINGS["turn_start"], *SPELLINGS["turn_end"])


class ThinkingControl(msgspec.Struct, frozen=True):
    """How a request asks for reasoning, and whether its reply must show any. Unset, it is the server's default."""

    enable_thinking: bool | None = None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    budget: Annotated[int, msgspec.Meta(ge=0)] | None = None
    reasoning: Literal["required", "forbidden", "any"] = "any"

    @property
    def label(self) -> str:
        values = {
            "enable_thinking": self.enable_thinking,
            "reasoning_effort": self.reasoning_effort,
            "budget": self.budget,
        }
        given = [f"{key}={value}".lower() for key, value in values.items() if value is not None]
        return " ".join(given) or "default"

    def applied_to(self, body: dict[str, Any]) -> dict[str, Any]:
        body = dict(body)
        if self.reasoning_effort is not None:
            body["reasoning_effort"] = self.reasoning_effort
        if self.budget is not None:
            body["thinking_token_budget"] = self.budget
        if self.enable_thinking is not None:
            template_kwargs = body.get("chat_template_kwargs", {})
            body["chat_template_kwargs"] = template_kwargs | {"enable_thinking": self.enable_thinking}
        return body


class ThinkingSettings(ThinkingControl, frozen=True):
    """The control of every request, with an allowance for the answer and headroom for reasoning.

    A server has only one cap. So it is given the sum of the two, and the answer is measured afterwards.
    """

    answer_tokens: Annotated[int, msgspec.Meta(ge=1)] = 512
    headroom_tokens: Annotated[int, msgspec.Meta(ge=0)] = 4096

    def __post_init__(self) -> None:
        self.require_room_for(self)

    @property
    def cap(self) -> int:
        return self.answer_tokens + self.headroom_tokens

    def require_room_for(self, control: ThinkingControl) -> None:
        if (control.budget or 0) > self.headroom_tokens:
            raise ValueError(
                f"a budget of {control.budget} would eat into the answer's allowance; "
                f"raise headroom_tokens from {self.headroom_tokens}, or lower the budget"
            )


def judge_turn(turn: ModelTurn, control: ThinkingControl, allowance: ThinkingSettings) -> None:
    """What every turn must satisfy, whatever was asked."""
    _ended_by_itself(turn, allowance)
    _stayed_in_its_turn(turn)
    _shows_the_reasoning_expected(turn, control)
    _kept_to_its_budget(turn, control)
    _has_a_clean_answer(turn)
    _kept_to_its_allowance(turn, allowance)


def _markers_in(turn: ModelTurn) -> tuple[str, str]:
    """The open marker and the close of the family whose markers show in the content; else the usual ones."""
    shown = (markers for markers in MARKER_TEXTS if any(marker in turn.content for marker in markers))
    return next(shown, (OPEN, CLOSE))


def _has_a_clean_answer(turn: ModelTurn) -> None:
    if any(marker in turn.content for marker in _markers_in(turn)):
        raise AttemptFailed(
            "reasoning_in_answer",
            f"The answer has a reasoning marker in it: {quoted(turn.content)}. Check the server's --reasoning-parser.",
        )
    if not (turn.content.strip() or turn.calls):
        message = f"The model stopped with no answer, after {len(turn.reasoning)} characters of reasoning."
        raise AttemptFailed("no_answer", message)


def _was_capped(turn: ModelTurn, cap: int) -> bool:
    if turn.finish_reason == "length":
        return True
    # A server may say "tool_calls" or "completed" even where the cap is what ended the turn.
    reached_cap = (turn.output_tokens or 0) >= cap
    return reached_cap and (bool(turn.calls) or not _visible_answer(turn))


def _ended_by_itself(turn: ModelTurn, allowance: ThinkingSettings) -> None:
    capped = _was_capped(turn, allowance.cap)
    if capped and turn.calls:
        message = f"The model made a tool call, and went on to the cap of {allowance.cap}. {RUN_ON_HINT}"
        raise AttemptFailed("ran_on", message)
    if capped and not _visible_answer(turn):
        raise AttemptFailed(
            EXHAUSTED,
            f"The reply reached the length cap with no answer ({allowance.answer_tokens} answer tokens and "
            f"{allowance.headroom_tokens} of headroom). Set a budget, turn thinking off, or raise headroom_tokens.",
        )
    if capped:
        raise AttemptFailed(
            "answer_cut_short",
            f"The reply reached the length cap of {allowance.cap} within its answer: {quoted(turn.content)}.",
        )
    if turn.finish_reason not in ("stop", "tool_calls"):
        raise AttemptFailed("bad_finish", f"The reply's finish_reason is {quoted(str(turn.finish_reason))}.")


def _visible_answer(turn: ModelTurn) -> str:
    """The content less any reasoning, which a server without a reasoning parser leaves in it."""
    opening, close = _markers_in(turn)
    _, _, after_reasoning = turn.content.rpartition(close)
    answer, _, _ = after_reasoning.partition(opening)
    return answer.strip()


def _reasoning_in_content(turn: ModelTurn) -> str:
    opening, close = _markers_in(turn)
    reasoning, closed, _ = turn.content.partition(close)
    return reasoning.replace(opening, "") if closed else ""


def _stayed_in_its_turn(turn: ModelTurn) -> None:
    for marker in _TURN_MARKERS:
        if marker in turn.content:
            advice = "Check that the model's EOS list has that token."
            raise AttemptFailed("ran_on", f"The answer goes on past {marker}. {advice}")


def _shows_the_reasoning_expected(turn: ModelTurn, control: ThinkingControl) -> None:
    inline = _reasoning_in_content(turn)
    counted = turn.reasoning_tokens or 0
    has_text = bool(turn.reasoning.strip() or inline.strip())
    text_is_withheld = not turn.reasoning and counted > MAX_EMPTY_SPAN_TOKENS
    reasoned = has_text or text_is_withheld
    if control.reasoning == "required" and not reasoned:
        raise AttemptFailed(
            "reasoning_missing",
            f"Reasoning is required under {control.label}, and the reply has neither its text nor a count of it. "
            "Check the chat template and --reasoning-parser.",
        )
    if control.reasoning == "forbidden" and reasoned:
        text = turn.reasoning or inline
        evidence = quoted(text) if text else f"{counted} tokens of it"
        message = f"Reasoning is forbidden under {control.label}, and there is {evidence}."
        raise AttemptFailed("reasoning_forbidden", message)


def _kept_to_its_budget(turn: ModelTurn, control: ThinkingControl) -> None:
    # No word is less than a token, so words bound the count from below.
    spent = turn.reasoning_tokens or len(turn.reasoning.split())
    if control.budget is not None and spent > control.budget + MAX_FORCED_PHRASE:
        raise AttemptFailed(
            "budget_exceeded",
            f"The reply has at least {spent} tokens of reasoning under a budget of {control.budget}. "
            "Check --reasoning-config, and that the router passes thinking_token_budget on.",
        )


def _kept_to_its_allowance(turn: ModelTurn, allowance: ThinkingSettings) -> None:
    if turn.output_tokens is None or (turn.reasoning and not turn.reasoning_tokens):
        # The server does not say how its output divides, and no word is less than a token.
        answer_tokens = len(turn.content.split())
        at_least = "at least "
    else:
        answer_tokens = turn.output_tokens - (turn.reasoning_tokens or 0)
        at_least = ""
    if answer_tokens > allowance.answer_tokens:
        hint = RUN_ON_HINT if turn.calls else "Headroom is for reasoning alone; raise answer_tokens if this is wanted."
        raise AttemptFailed(
            "answer_too_long",
            f"The answer took {at_least}{answer_tokens} tokens, and is allowed {allowance.answer_tokens}. {hint}",
        )
