"""Findings about the shape of an output: its closes, its turns and its end."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise

from markertrace.analyzers.findings.finding import POST_STOP_TAIL, REPORT_IT, Finding
from markertrace.analyzers.findings.output import TracedOutput
from markertrace.analyzers.verdicts.codes import FORCED
from markertrace.analyzers.verdicts.judgement import origin_on_stored_row


def repeated_close(output: TracedOutput) -> Iterator[Finding]:
    for index in output.stray_closes:
        by_budget = any(map(output.is_forced, range(index, index + len(output.markers.natural_end))))
        earlier = max((close for close in output.closes if close < index), default=None)
        message = (
            f"{'The budget forced' if by_budget else 'The model wrote'} a close at index {index} with no span open"
        )
        message += "." if earlier is None else f"; the one before was at index {earlier}."
        if by_budget:
            advice = REPORT_IT
        elif output.forced:
            advice = (
                "Raise the budget, or put a phrase that winds up the reasoning before the close in reasoning_end_str."
            )
        else:
            advice = "Check that the chat template opens the reasoning as the model expects."
        yield Finding("repeated_close", index, message, advice, {"earlier_close": earlier, "forced": by_budget})


def reasoning_exhausted(output: TracedOutput) -> Iterator[Finding]:
    if output.ending not in ("max_tokens", "max_model_len") or not output.ends_in_reasoning or _has_answered(output):
        return
    count = len(output.tokens)
    if output.due(output.spans[-1]) and not output.forced:
        advice = "The budget should have ended it; see the finding before this one. Or turn thinking off."
    elif output.settings.budget is not None:
        advice = "Lower thinking_token_budget or raise the cap, to leave room for one. Or turn thinking off."
    else:
        advice = "Set thinking_token_budget to leave room for one, or turn thinking off."
    yield Finding(
        "reasoning_exhausted",
        count - 1,
        f"All {count} tokens that {output.ending} allowed were spent before any answer.",
        advice,
        {"cap": output.ending, "tokens": count, "budget": output.settings.budget},
    )


def _has_answered(output: TracedOutput) -> bool:
    """Tokens between a close and the next open marker are an answer, and so is a tool call in the last span."""
    gaps = (later.first - span.until for span, later in pairwise(output.spans))
    if any(gap > len(output.markers.start) for gap in gaps):
        return True
    return any(index >= output.spans[-1].first for index in output.places("tool_start"))


def missing_stop_token(output: TracedOutput) -> Iterator[Finding]:
    turns = output.places("turn_start")
    if not turns or output.settings.ignore_eos:
        return
    last = len(output.tokens) - 1
    if output.ending == "stop_token":
        turns = [turn for turn in turns if turn != last]  # some families stop on the next speaker's token
    # An end of turn is the better token to stop on, so a tool call's end is named only where there is none.
    # A phrase cannot be a stop token.
    tool_ends = [index for index in output.places("tool_end") if output.tokens[index] in output.roles["tool_end"]]
    for index in (*output.places("turn_end"), *reversed(tool_ends)):
        token = output.tokens[index]
        next_turn = next((turn for turn in turns if turn >= index), None)
        if next_turn is not None and token not in output.settings.stop_ids and index < last:
            yield Finding(
                "missing_stop_token",
                index,
                f"Token {token} at index {index} ends a turn but is not a stop token, so another turn followed.",
                f"Add {token} to eos_token_id in generation_config.json, to the request's stop_token_ids, or to "
                "--override-generation-config with the eos-override patch.",
                {"token": token, "stop_ids": list(output.settings.stop_ids), "next_turn": next_turn},
            )
            return


def post_stop_tail(output: TracedOutput) -> Iterator[Finding]:
    received, committed = len(output.tokens), output.trace.longest.tokens
    tail = len(committed) - received
    if not tail or not output.is_finished:
        return
    forced = [
        index
        for index, store in sorted(output.trace.kept_stores().items())
        if index >= received and origin_on_stored_row(committed[index], store.token) == FORCED
    ]
    message = f"The workers committed {tail} token{'s' if tail > 1 else ''} that the client never got"
    message += f", with a forced one at index {forced[0]}." if forced else "."
    advice = "None: workers run ahead of the engine's stop."
    yield Finding(POST_STOP_TAIL, received, message, advice, {"tokens": tail, "forced_indices": forced})
