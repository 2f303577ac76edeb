"""Findings about an output that goes on after its answer: another turn, or another close. They need no trace."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Collection, Iterator

from markertrace.analyzers.findings.finding import REPORT_IT, Finding
from markertrace.analyzers.findings.output import Output, TracedOutput

WIND_UP = "Raise the budget, or put a phrase that winds up the reasoning before the close in reasoning_end_str."
#: A prompt that stops after an end of turn leaves the model to start its own, perhaps after a line break.
_OWN_TURN_STARTS_WITHIN = 2
#: What can make a model say again what it has said, and the next step for each.
_SHAPING_CAUSES = {
    "min_tokens": ("min_tokens held back the stop, so the model went on.", "Lower min_tokens, or leave it out."),
    "bias": ("The request has a logit_bias.", "Send it again without logit_bias, which may favour the close."),
}


def add_to_the_stop_set(token: int | str) -> str:
    return (
        f"Add {token} to eos_token_id in generation_config.json, to the request's stop_token_ids, or to "
        "--override-generation-config with the eos-override patch."
    )


def another_turn(output: Output) -> Iterator[Finding]:
    """missing_stop_token where a token ended the turn before, and unexpected_turn where none did."""
    if output.ignore_eos or not output.places("turn_start"):
        return
    turns = [turn for turn in output.places("turn_start") if turn < output.spoken_until]  # some families stop on one
    if not turns:
        return
    missed = _missed_stop(output, turns[-1])
    if missed is not None:
        token = output.tokens[missed]
        yield Finding(
            "missing_stop_token",
            missed,
            f"Token {token} at index {missed} ends a turn but is not a stop token, so another turn followed.",
            add_to_the_stop_set(token),
            {"token": token, "stop_ids": list(output.stop_ids), "next_turn": turns[bisect_left(turns, missed)]},
        )
    turn = _first_new_turn(output, turns)
    if turn is not None and (missed is None or turn < missed):
        token = output.tokens[turn]
        yield Finding(
            "unexpected_turn",
            turn,
            f"The model began a new turn at index {turn} with token {token}, and no end of turn came before it.",
            add_to_the_stop_set(token),
            {"token": token, "stop_ids": list(output.stop_ids)},
        )


def _missed_stop(output: Output, last_turn: int) -> int | None:
    """An end of turn is the better token to stop on, so a tool call's end is named only where there is none."""
    # A phrase cannot be a stop token.
    tool_ends = [index for index in output.places("tool_end") if output.tokens[index] in output.roles["tool_end"]]
    for index in (*output.places("turn_end"), *reversed(tool_ends)):
        if index <= last_turn and index < len(output.tokens) - 1 and output.tokens[index] not in output.stop_ids:
            return index
    return None


def _first_new_turn(output: Output, turns: list[int]) -> int | None:
    if output.has_several_messages:
        return None
    has_begun = output.prompt.since_open is not None or output.prompt.since_close is not None
    own_start = 0 if has_begun else min([_OWN_TURN_STARTS_WITHIN, *(span.first for span in output.spans[:1])])
    turn = next((turn for turn in turns if turn >= own_start), None)
    return None if turn is None or output.first_place("turn_end", 0, turn + 1) is not None else turn


def repeated_close(output: Output, found: Collection[str]) -> Iterator[Finding]:
    """`found` has the codes of the request's other findings."""
    for index in output.stray_closes:
        place = bisect_left(output.closes, index)
        earlier = output.closes[place - 1] if place else None
        if _is_explained(output, index, earlier, found):
            continue
        by_budget = output.close_is_forced(index) if isinstance(output, TracedOutput) else None
        who = {True: "The budget forced", False: "The model wrote", None: "There is"}[by_budget]
        before = "" if earlier is None else f"; the one before was at index {earlier}"
        about_the_store = "See force_not_due." if "force_not_due" in found else REPORT_IT
        cause, why, advice = ("budget", "", about_the_store) if by_budget else _cause(output, index, earlier, found)
        yield Finding(
            "repeated_close",
            index,
            f"{who} a close at index {index} with no span open{before}. {why}".rstrip(),
            advice,
            {"earlier_close": earlier, "forced": by_budget, "cause": cause},
        )


def _is_explained(output: Output, index: int, earlier: int | None, found: Collection[str]) -> bool:
    if index == output.skipping_close or (index == output.unopened_close and "span_never_opened" in found):
        return True
    if not output.has_several_messages:
        return False
    # Harmony's close starts the final message, which needs no reasoning before it. A shorter close ends any message.
    starts_a_message = not set(output.markers.natural_end).isdisjoint(output.roles["turn_start"])
    return earlier is None or not starts_a_message


def _cause(output: Output, index: int, earlier: int | None, found: Collection[str]) -> tuple[str | None, str, str]:
    """A word for the evidence, a sentence for the message, and the next step."""
    since = 0 if earlier is None else earlier + len(output.markers.natural_end)
    follows_a_turn = output.first_place("turn_start", since, index) is not None
    for code in ("unexpected_turn", "missing_stop_token"):
        if follows_a_turn and code in found:
            return code, f"It belongs to a new turn: see {code}.", f"Stop the model at its first turn, as {code} says."
    if output.ignore_eos:
        return "ignore_eos", "ignore_eos kept the model from stopping.", "Leave ignore_eos out."
    for name, (why, advice) in _SHAPING_CAUSES.items():
        if name in output.shaping:
            return name, why, advice
    for code in ("budget_spent_by_prompt", "force_not_due"):
        if code in found:
            return code, "The reasoning was closed too early.", f"See {code}. A larger budget is not the cure."
    cut_off = (span for span in output.spans if span.until <= index and output.due(span))
    if any(output.was_forced(span) is not False for span in cut_off):
        return "cut_off", "The reasoning had reached its budget, and the model may have gone on with it.", WIND_UP
    return None, "", "Check that the chat template opens the reasoning as the model expects."
