"""Findings about an answer that is missing or cut short. They need no trace."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from markertrace.analyzers.facts.client import Choice
from markertrace.analyzers.facts.request import SentRequest
from markertrace.analyzers.findings.finding import Finding, in_tokens
from markertrace.analyzers.findings.output import CAPS, MAX_EMPTY_SPAN_TOKENS, STOPS, Output
from markertrace.analyzers.findings.turns import WIND_UP
from markertrace.analyzers.findings.vocabulary import Vocabulary
from markertrace.format.masking import HIDDEN

#: Findings that say why a budget did not end the reasoning. With one of these, another budget cannot help.
_BUDGET_FAILURES = (
    "budget_not_received",
    "span_never_opened",
    "budget_not_applied",
    "force_lost",
    "forced_end_lacks_close",
)
#: Settings that can favour a stop, or hold a close back.
_FILTERS = {"bias": "logit_bias", "allowed_ids": "allowed_token_ids", "bad_words": "bad_words"}
STOP_STRINGS_APPLY = "Stop strings apply to the reasoning too. Take this one out, or cut the answer in the client."
CHECK_THE_SAMPLING = "Check the chat template, and use the sampling settings that the model's makers recommend."


def how_to_leave_room(
    budget: int | None, found: Collection[str], *, knows_the_budget: bool, is_unexplained_overrun: bool
) -> str:
    """The next step where reasoning took the room that the answer needed. `found` has the other findings' codes."""
    if failure := _budget_failure(found):
        return f"The budget should have ended the reasoning: see {failure}. A lower budget cannot help."
    if "thinking_switch_ignored" in found:
        return "The request meant to switch thinking off: see thinking_switch_ignored."
    if not knows_the_budget:
        return (
            "Raise the cap, or turn thinking off. If the request had no thinking_token_budget, set one. "
            "If it had one, pass --request to see whether it held."
        )
    if budget is None:
        return "Set a thinking_token_budget that leaves room for the answer, raise the cap, or turn thinking off."
    if is_unexplained_overrun:
        return (
            f"The reasoning went past its budget of {budget}, so a lower one may not help. Raise the cap. "
            "Unless the server forces a phrase before the close, get a trace to see why the budget did not act."
        )
    return "Lower thinking_token_budget or raise the cap, to leave room for the answer. Or turn thinking off."


def _budget_failure(found: Collection[str]) -> str | None:
    return next((code for code in _BUDGET_FAILURES if code in found), None)


def about_the_budget(found: Collection[str]) -> str:
    """A sentence on the budget's part in a stop that came during the reasoning."""
    failure = _budget_failure(found)
    return f"The budget should have closed it: see {failure}." if failure else "The budget is not the cause."


def _without_filters(output: Output) -> str | None:
    filters = [setting for name, setting in _FILTERS.items() if name in output.shaping]
    return f"Send it again without {' and '.join(filters)}, which can favour a marker or a stop." if filters else None


def _how_to_leave_room(output: Output, found: Collection[str]) -> str:
    again = len(output.spans) - 1
    if _budget_failure(found) or not any(map(output.due, output.spans[:-1])):
        past_the_budget = (len(output.due(span)) > len(output.markers.forced_end) for span in output.spans)
        return how_to_leave_room(
            output.budget, found, knows_the_budget=output.knows_the_budget, is_unexplained_overrun=any(past_the_budget)
        )
    reopened = f"The model reopened its reasoning {'once' if again == 1 else f'{again} times'}"
    cure = _without_filters(output) or "Put a phrase that winds up the reasoning before the close in reasoning_end_str."
    return f"{reopened}, and the budget starts afresh for each, so a lower one cannot help. {cure}"


def reasoning_exhausted(output: Output, found: Collection[str]) -> Iterator[Finding]:
    if output.ending not in CAPS or not _has_only_reasoned(output, found):
        return
    count = len(output.tokens)
    yield Finding(
        "reasoning_exhausted",
        count - 1,
        f"All {count} tokens that {output.ending} allowed were spent before any answer.",
        _how_to_leave_room(output, found),
        {"cap": output.ending, "tokens": count, "budget": output.budget},
    )


def _has_only_reasoned(output: Output, found: Collection[str]) -> bool:
    choice = output.choice
    if output.spans:
        return output.ends_in_reasoning and not output.answer_tokens and not choice.has_tool_calls
    # With no marker to go by, the parser's word stands, unless another finding says more.
    is_all_reasoning = bool(choice.reasoning.strip()) and not (choice.content.strip() or choice.has_tool_calls)
    return is_all_reasoning and "span_never_opened" not in found and "text_split_mismatch" not in found


def answer_cut(output: Output, found: Collection[str]) -> Iterator[Finding]:
    if output.ending not in CAPS or output.places("turn_end"):  # after an end of turn, the answer is whole
        return
    reasoning, answer = output.reasoning_tokens, output.answer_tokens
    if 0 < answer < reasoning:
        count = len(output.tokens)
        yield Finding(
            "answer_cut",
            count - 1,
            f"Reasoning took {reasoning} of the {count} tokens that {output.ending} allowed, and left {answer} "
            "for the answer, which was cut short.",
            _how_to_leave_room(output, found),
            {"cap": output.ending, "tokens": count, "reasoning_tokens": reasoning, "answer_tokens": answer},
        )


def stopped_in_reasoning(output: Output, found: Collection[str]) -> Iterator[Finding]:
    choice = output.choice
    if output.ending not in STOPS or not output.ends_in_reasoning or output.spans[-1].close is not None:
        return
    if output.answer_tokens or choice.has_tool_calls or _may_hide_an_answer(output):
        return
    yield Finding(
        "stopped_in_reasoning",
        len(output.tokens) - 1,
        f"{_the_stop(output)} came after {in_tokens(output.reasoning_tokens)} of reasoning, with the span still open, "
        f"so there is no answer. {about_the_budget(found)}",
        _about_the_stop(output) or CHECK_THE_SAMPLING,
        {"ended_by": output.ending, "stop": _stop(output), "budget": output.budget},
    )


def _may_hide_an_answer(output: Output) -> bool:
    """Whether an open span may hold an answer or a call that its tokens do not show."""
    if output.choice.reasoning.strip():
        return False  # the parser has read it, and found neither
    if output.prompt.opened_in_earlier_turn and output.spans[-1].first < 0:
        return True  # the marker is a message's own text
    calls_start_with_a_phrase = any(isinstance(start, tuple) for start in output.roles.get("tool_start", ()))
    return calls_start_with_a_phrase and HIDDEN in output.tokens


def _stop(output: Output) -> int | str | None:
    return output.tokens[-1] if output.ending == "stop_token" else output.choice.stop_reason


def _the_stop(output: Output) -> str:
    stop = _stop(output)
    if output.ending == "stop_token":
        return f"Stop token {stop}"
    if output.ending == "stop_string":
        return f"The stop string {stop!r:.60}" if stop else "A stop string"
    return "A stop"


def _about_the_stop(output: Output) -> str | None:
    """The next step, where the request's own settings may have ended the turn."""
    if output.ending == "stop_string":
        return STOP_STRINGS_APPLY
    stop = output.choice.stop_reason  # vLLM names every stop token but the tokenizer's own
    if isinstance(stop, int) and stop not in output.roles.get("turn_end", ()):
        return f"Unless {stop} is meant to end a turn, take it out of stop_token_ids, which apply to the reasoning too."
    return _without_filters(output)


def empty_answer(
    output: Output, request: SentRequest | None, vocabulary: Vocabulary, found: Collection[str]
) -> Iterator[Finding]:
    if output.ending not in STOPS or output.choice.has_tool_calls:
        return
    close = _last_close(output)
    if close is None and request and not (output.spans or output.answer_tokens):
        yield from no_reply_at_all(output.choice, request, len(output.tokens) - 1)
    if close is None or not _is_blank(output, vocabulary):
        return
    forced = output.was_forced(output.spans[-1]) if output.spans else False
    how = {True: ", which the budget forced", False: ", which the budget did not force", None: ""}[forced]
    where = f"the close at index {close}{how}" if close >= 0 else "the prompt's own close"
    what_happened = f"{_the_stop(output)} ended the turn right after {where}"
    advice = _how_to_get_an_answer(output, found)
    if output.answer_tokens:
        what_happened = f"After {where}, the turn had {in_tokens(output.answer_tokens)}, which left content blank"
    if _may_be_the_parsers_fault(output, vocabulary):
        advice = "The parser may have dropped those tokens, or filed them as reasoning. Pass --tokenizer to see."
    yield Finding(
        "empty_answer",
        len(output.tokens) - 1,
        f"{what_happened}. So there is no answer.",
        advice,
        {"close": close if close >= 0 else None, "forced": forced, "stop": _stop(output)},
    )


def _may_be_the_parsers_fault(output: Output, vocabulary: Vocabulary) -> bool:
    """Whether more tokens followed the close than a line break takes, and nothing shows that they are blank."""
    return output.answer_tokens > MAX_EMPTY_SPAN_TOKENS and output.ending != "stop_string" and not vocabulary.has_text


def no_reply_at_all(choice: Choice, request: SentRequest | None, index: int | None) -> Iterator[Finding]:
    """empty_answer with no reasoning either. A prefilled answer may be whole already, and a completion may be empty."""
    if choice.has_text_fields and not (request and request.is_prefilled):
        message = "The turn ended with no answer, and no reasoning shows either."
        advice = STOP_STRINGS_APPLY if isinstance(choice.stop_reason, str) else CHECK_THE_SAMPLING
        yield Finding("empty_answer", index, message, advice, {"stop": choice.stop_reason})


def _last_close(output: Output) -> int | None:
    """The close after which the answer was due. It is negative if it is the prompt's."""
    if output.spans:
        return output.spans[-1].close
    return -1 if output.prompt.since_close == 0 else output.unopened_close


def _is_blank(output: Output, vocabulary: Vocabulary) -> bool:
    """Whether the answer has no tokens, or only such as leave no text."""
    if not output.answer_tokens:
        return True
    choice = output.choice
    if len(output.spans) != 1 or output.places("tool_start") or output.places("turn_start"):
        return False
    answer = output.tokens[output.spans[0].until : output.spoken_until]
    if vocabulary.knows(answer):
        text = vocabulary.text(answer)
        if isinstance(choice.stop_reason, str) and choice.stop_reason:
            text, _, _ = text.partition(choice.stop_reason)
        return not text.strip() and not choice.content.strip()
    return bool(choice.reasoning.strip()) and not choice.content.strip()


def _how_to_get_an_answer(output: Output, found: Collection[str]) -> str:
    if output.ending == "stop_string":
        return "Take that stop string out: it matches before the answer has begun."
    if advice := _about_the_stop(output):
        return advice
    for code in ("budget_spent_by_prompt", "force_not_due"):
        if code in found:
            return f"The reasoning was closed too early: see {code}."
    if output.spans and output.due(output.spans[-1]) and output.was_forced(output.spans[-1]) is not False:
        return WIND_UP
    return f"The model may have answered inside its reasoning. {CHECK_THE_SAMPLING}"
