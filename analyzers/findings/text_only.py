"""Findings about a response that has no token ids to go by: what its finish reason, usage and fields show."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from markertrace.analyzers.facts.client import Choice
from markertrace.analyzers.facts.request import SentRequest
from markertrace.analyzers.findings.answers import (
    CHECK_THE_SAMPLING,
    STOP_STRINGS_APPLY,
    about_the_budget,
    how_to_leave_room,
    no_reply_at_all,
)
from markertrace.analyzers.findings.budget import MAX_FORCED_PHRASE, overrun
from markertrace.analyzers.findings.finding import Finding
from markertrace.analyzers.findings.output import MAX_EMPTY_SPAN_TOKENS
from markertrace.analyzers.findings.quotations import without_quotations
from markertrace.analyzers.findings.request_fields import budget_in_place, expects_no_reasoning
from markertrace.analyzers.findings.text_split import TELL_THE_PARSER, about_a_leak
from markertrace.analyzers.findings.turns import WIND_UP, add_to_the_stop_set
from markertrace.format.families import FAMILIES, MARKER_TEXTS
from markertrace.format.roles import SPELLINGS

_GET_IDS = 'Send "return_token_ids": true, and pass --tokenizer or --family, to see the tokens.'
_MARKER_TOKENS = 2  # the open marker and the close
#: A start of turn that is spelled as a plain XML tag may be the answer's own text.
_TURN_STARTS = [start for start in SPELLINGS["turn_start"] if not start.strip("<>").isalpha()]
_MESSAGE_STARTS = [start for family in FAMILIES.values() if family.has_several_messages for start in family.turn_start]
#: By its open marker, the label that a family writes before any reasoning.
_LABELS = {family.open: family.label for family in FAMILIES.values()}


def _is_echo(choice: Choice, request: SentRequest | None) -> bool:
    """With no request, a completion that begins with a turn is taken to repeat its prompt."""
    if request:
        return request.echo
    return not choice.has_text_fields and choice.content.lstrip().startswith(tuple(_TURN_STARTS))


class Reply:
    """A choice's text as reasoning and answer. Where no parser has split it, the markers in it do."""

    def __init__(self, choice: Choice, request: SentRequest | None) -> None:
        self.choice = choice
        self.request = request
        budget = budget_in_place(request, choice) if request else None
        self.budget = budget.value if budget else None
        #: The content in which a marker counts. What an echo repeats cannot be told from what the model wrote.
        self.own_content = "" if _is_echo(choice, request) else without_quotations(choice.content)
        shown = (markers for markers in MARKER_TEXTS if any(marker in self.own_content for marker in markers))
        self.open_text, self.close_text = next(shown, MARKER_TEXTS[0])

        self.reasoning, self.answer = choice.reasoning.strip(), choice.content.strip()
        #: Whether the reasoning was closed. A parser takes the close away, and then that is not known.
        self.was_closed: bool | None = None
        self.content_opens = self.own_content.lstrip().startswith(self.open_text)
        if not self.reasoning and (self.content_opens or self.close_text in self.own_content):
            reasoning, close, answer = self.own_content.partition(self.close_text)
            reasoning = reasoning.replace(self.open_text, "").removeprefix(_LABELS[self.open_text])
            self.reasoning, self.answer = reasoning.strip(), answer.strip()
            self.was_closed = bool(close)

    @property
    def has_reasoned(self) -> bool:
        return bool(self.reasoning) or (self.choice.stated.reasoning_tokens or 0) > MAX_EMPTY_SPAN_TOKENS

    @property
    def has_answered(self) -> bool:
        return bool(self.answer) or self.choice.has_tool_calls

    @property
    def least_reasoning_tokens(self) -> int:
        """No word is less than a token, so words bound the count where usage has none."""
        return self.choice.stated.reasoning_tokens or len(self.reasoning.split())

    @property
    def other_tokens(self) -> int | None:
        """Those that usage does not count as reasoning: the markers, the answer and the stop token."""
        output_tokens, reasoning_tokens = self.choice.stated.output_tokens, self.choice.stated.reasoning_tokens
        if not (output_tokens and reasoning_tokens) or reasoning_tokens > output_tokens:
            return None  # some servers count the reasoning apart from the output
        return output_tokens - reasoning_tokens

    @property
    def has_reached_its_budget(self) -> bool:
        return self.budget is not None and self.least_reasoning_tokens >= self.budget


def budget_not_applied(reply: Reply) -> Iterator[Finding]:
    if reply.budget is not None and reply.least_reasoning_tokens > reply.budget + MAX_FORCED_PHRASE:
        yield overrun(reply.budget, reply.least_reasoning_tokens, None)


def cut_by_the_cap(reply: Reply, found: Collection[str]) -> Iterator[Finding]:
    """reasoning_exhausted or answer_cut."""
    if reply.choice.finish_reason != "length" or not reply.has_reasoned or _is_misfiled(reply):
        return
    stated = reply.choice.stated
    is_overrun = reply.least_reasoning_tokens > (reply.budget or 0)
    advice = how_to_leave_room(
        reply.budget, found, knows_the_budget=reply.request is not None, is_unexplained_overrun=is_overrun
    )
    evidence = {"tokens": stated.output_tokens, "reasoning_tokens": stated.reasoning_tokens, "budget": reply.budget}
    if not reply.has_answered:
        yield Finding("reasoning_exhausted", None, "The length cap came before any answer.", advice, evidence)
        return
    if reply.other_tokens is None:
        reasoning, answer = len(reply.reasoning), len(reply.answer)
        whole = f"{reasoning + answer} characters"
    else:
        reasoning, answer = reply.least_reasoning_tokens, reply.other_tokens - _MARKER_TOKENS
        whole = f"{stated.output_tokens} tokens"
    if reasoning > answer:
        message = f"Reasoning took {reasoning} of the {whole}, and the length cap cut the answer short."
        yield Finding("answer_cut", None, message, advice, evidence)


def no_answer(reply: Reply, found: Collection[str]) -> Iterator[Finding]:
    """stopped_in_reasoning where it shows that no close came, and otherwise empty_answer."""
    choice = reply.choice
    if choice.finish_reason != "stop" or reply.has_answered or _is_misfiled(reply):
        return
    if not reply.has_reasoned:
        yield from no_reply_at_all(choice, reply.request, None)
        return
    stop, is_string = choice.stop_reason, isinstance(choice.stop_reason, str)
    evidence = {"stop": stop, "reasoning_tokens": choice.stated.reasoning_tokens, "budget": reply.budget}
    if _stopped_before_a_close(reply, found):
        the_stop = f"The stop string {stop!r:.60}" if is_string else "A stop"
        message = f"{the_stop} came within the reasoning, so there is no answer. {about_the_budget(found)}"
        advice = STOP_STRINGS_APPLY if is_string else CHECK_THE_SAMPLING
        yield Finding("stopped_in_reasoning", None, message, advice, evidence)
        return
    message = "The turn ended with reasoning and no answer."
    if "budget_not_applied" in found:
        advice = "The budget should have ended the reasoning: see budget_not_applied. Another budget cannot help."
    elif reply.has_reached_its_budget:
        message, advice = f"{message} The reasoning had reached its budget of {reply.budget}.", WIND_UP
    elif is_string:
        advice = f"Take the stop string {stop!r:.60} out: it matches before the answer has begun."
    else:
        advice = f"{CHECK_THE_SAMPLING} {_GET_IDS}"
    yield Finding("empty_answer", None, message, advice, evidence)


def _stopped_before_a_close(reply: Reply, found: Collection[str]) -> bool:
    is_string = isinstance(reply.choice.stop_reason, str)
    if reply.other_tokens is None:
        return reply.was_closed is False or (is_string and not reply.was_closed)
    if reply.has_reached_its_budget and not is_string and "budget_not_applied" not in found:
        return False  # a close was due, and some servers count it as reasoning
    # A stop token leaves no room for a close in one token. A stop string is text, so it is counted as reasoning.
    return reply.other_tokens <= 1


def _is_misfiled(reply: Reply) -> bool:
    """Whether what the response calls reasoning is the answer that the request asked for."""
    is_all_reasoning = bool(reply.choice.reasoning.strip()) and not reply.has_answered
    return is_all_reasoning and expects_no_reasoning(reply.request, reply.choice)


def text_split_mismatch(reply: Reply) -> Iterator[Finding]:
    choice = reply.choice
    if _is_misfiled(reply):
        problem, advice = "The request expects no reasoning, and all the text was filed as such.", TELL_THE_PARSER
    elif choice.has_text_fields and (reply.content_opens or reply.was_closed or _close_may_have_leaked(reply)):
        marker = reply.open_text if reply.content_opens else reply.close_text
        problem = f"The response has reasoning, or its marker {marker}, in content."
        advice = about_a_leak(choice, reply.request)
    else:
        return
    evidence = {"reasoning_characters": len(choice.reasoning), "content_characters": len(choice.content)}
    yield Finding("text_split_mismatch", None, problem, advice, evidence)


def _close_may_have_leaked(reply: Reply) -> bool:
    may_have_stop_strings = reply.request is None or reply.request.has_stop_strings
    return reply.close_text in reply.own_content and reply.choice.was_streamed and may_have_stop_strings


def another_turn(reply: Reply) -> Iterator[Finding]:
    """missing_stop_token or unexpected_turn. Most servers leave these tokens out of the text, so few show."""
    if reply.request and reply.request.ignore_eos:
        return
    content = reply.own_content
    starts = [(at, spelling) for spelling in _TURN_STARTS if (at := content.find(spelling, 1)) > 0]
    if not starts:
        return
    at, start = min(starts)
    ends = [spelling for spelling in SPELLINGS["turn_end"] if content[:at].rstrip().endswith(spelling)]
    if ends:
        message = f"The answer goes on past {ends[0]}, which ends a turn but is not a stop token."
        yield Finding(
            "missing_stop_token", None, message, add_to_the_stop_set(f"the id of {ends[0]}"), {"token": ends[0]}
        )
    elif start not in _MESSAGE_STARTS:
        message = f"The answer has {start}, which begins a new turn, with no end of turn before it."
        yield Finding("unexpected_turn", None, message, add_to_the_stop_set(f"the id of {start}"), {"token": start})


def repeated_close(reply: Reply, found: Collection[str]) -> Iterator[Finding]:
    closes_in_order = 1 if reply.was_closed else 0
    if reply.own_content.count(reply.close_text) <= closes_in_order:
        return
    if reply.was_closed is None and _close_may_have_leaked(reply):
        return
    cause = next((code for code in ("unexpected_turn", "missing_stop_token") if code in found), None)
    if cause:
        advice = f"Stop the model at its first turn, as {cause} says."
    elif reply.request and "min_tokens" in reply.request.shaping:
        cause, advice = "min_tokens", "Lower min_tokens, which holds back the stop, or leave it out."
    elif reply.has_reached_its_budget and "budget_not_applied" not in found:
        cause, advice = "cut_off", WIND_UP
    else:
        advice = f"A token that starts a new turn may stand before it, and not show in the text. {_GET_IDS}"
    message = f"The answer has {reply.close_text} in it, after the reasoning was over."
    yield Finding("repeated_close", None, message, advice, {"cause": cause})
