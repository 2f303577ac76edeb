"""Checks that the server's parser put the text of the tokens into the right fields. It needs no trace."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from markertrace.analyzers.facts.client import Choice
from markertrace.analyzers.facts.request import SentRequest
from markertrace.analyzers.findings.conventions import Conventions
from markertrace.analyzers.findings.finding import Finding
from markertrace.analyzers.findings.output import CAPS, STOPS, Output
from markertrace.analyzers.findings.quotations import without_quotations
from markertrace.analyzers.findings.request_fields import expects_no_reasoning
from markertrace.analyzers.findings.vocabulary import Vocabulary
from markertrace.format.families import MARKER_TEXTS

_CHECK_THE_PARSER = "Check that --reasoning-parser is set, and fits this model and its chat template."
TELL_THE_PARSER = (
    "The parser takes a reply to begin in reasoning. Where it does not, as with a prefilled answer, send "
    '"chat_template_kwargs": {"enable_thinking": false}.'
)


class _Mismatch(NamedTuple):
    at: int
    problem: str  # reads on from "the response"
    advice: str | None = None  # None where the problem does not tell the cause


class _Spelled(NamedTuple):
    """What the tokens spell, part by part."""

    lead: str  # before the open marker; a parser may put it in either field
    reasoning: str
    answer: str


def has_split_text(choice: Choice) -> bool:
    """Whether there are `reasoning` and `content` to check."""
    return choice.has_text_fields and bool(choice.content or choice.reasoning)


def about_a_leak(choice: Choice, request: SentRequest | None) -> str:
    """The next step where reasoning or its marker is in `content`."""
    may_have_stop_strings = request is None or request.has_stop_strings
    if not (choice.was_streamed and may_have_stop_strings):
        return _CHECK_THE_PARSER
    advice = (
        "Streaming with stop strings holds text back behind its token ids, so the parser can split it at the wrong "
        "place. Send the request without stop strings, or unstreamed."
    )
    return advice if request else f"{advice} If it has none: {_CHECK_THE_PARSER}"


def text_split_mismatch(
    output: Output, request: SentRequest | None, vocabulary: Vocabulary, conventions: Conventions
) -> Iterator[Finding]:
    choice = output.choice
    if output.quotes_the_open_marker:
        return
    if not output.spans:
        mismatch = _answer_filed_as_reasoning(output, request)
    elif _can_be_spelled(output, vocabulary):
        mismatch = _Comparison(output, request, vocabulary, conventions).mismatch()
    else:
        mismatch = _marker_in_content(output, conventions)
    if mismatch:
        yield Finding(
            "text_split_mismatch",
            mismatch.at,
            f"The model's tokens are in order, but the response {mismatch.problem}. "
            "The fault is the parser's, not the budget's.",
            mismatch.advice or about_a_leak(choice, request),
            {"reasoning_characters": len(choice.reasoning), "content_characters": len(choice.content)},
        )


def _answer_filed_as_reasoning(output: Output, request: SentRequest | None) -> _Mismatch | None:
    choice = output.choice
    if output.stray_closes or not choice.reasoning.strip() or choice.content.strip() or choice.has_tool_calls:
        return None
    # What a cap cut off may be true reasoning that lacked its open marker.
    is_an_answer = output.prompt.since_close is not None or expects_no_reasoning(request, choice)
    if output.ending in STOPS or (output.ending in CAPS and is_an_answer):
        return _Mismatch(0, "puts all its text in reasoning, although no span was open", TELL_THE_PARSER)
    return None


def _marker_in_content(output: Output, conventions: Conventions) -> _Mismatch | None:
    """Later markers are the answer's own, so `content` may have as many as the tokens have after the first."""
    content, first = without_quotations(output.choice.content), output.spans[0]
    later_closes = sum(close >= first.until for close in output.closes)
    known = [(conventions.open_text, conventions.close_text)] if conventions.close_text else MARKER_TEXTS
    for open_text, close_text in known:
        if first.close is not None and content.count(close_text) > later_closes:
            return _Mismatch(first.until, f"has the reasoning's marker {close_text} in content")
        if first.first > 0 and content.count(open_text) >= len(output.spans):
            return _Mismatch(first.first, f"has the reasoning's marker {open_text} in content")
    return None


def _can_be_spelled(output: Output, vocabulary: Vocabulary) -> bool:
    """Parsers differ over a second span or turn, and a stop string cuts the text inside a token."""
    span, *others = output.spans
    is_simple = not others and all(close >= span.until for close in output.stray_closes)
    has_one_turn = output.first_place("turn_start", 0, output.spoken_until) is None
    return is_simple and has_one_turn and output.ending in ("stop_token", *CAPS) and vocabulary.knows(output.tokens)


class _Comparison:
    """The fields of a response with one span, against what its tokens spell."""

    def __init__(
        self, output: Output, request: SentRequest | None, vocabulary: Vocabulary, conventions: Conventions
    ) -> None:
        self._output = output
        self._request = request
        self._vocabulary = vocabulary
        self._close_text = _bare(conventions.close_text)
        self._reasoning = _bare(output.choice.reasoning)
        self._content = _bare(output.choice.content)
        self._has_calls = bool(output.places("tool_start")) or output.choice.has_tool_calls
        (self._span,) = output.spans
        reasoning = output.reasoning_in(self._span)
        lead_end = max(reasoning.start - len(output.markers.start), 0)
        self._spelled = _Spelled(
            lead=_bare(vocabulary.text(output.tokens[:lead_end])),
            reasoning=_bare(vocabulary.reasoning_text(output.tokens[reasoning.start : reasoning.stop], conventions)),
            answer=_bare(vocabulary.answer_text(output.tokens[self._span.until : output.spoken_until], conventions)),
        )

    def mismatch(self) -> _Mismatch | None:
        if self._output.prompt.opened_in_earlier_turn and self._span.close is None and not self._reasoning:
            return None  # the marker is a message's own text, and the model answered without reasoning
        if not self._reasoning_is_right():
            return self._wrong_reasoning()
        # A tool parser rewrites the answer, so it cannot be checked.
        return None if self._has_calls or self._content_is_right() else self._wrong_content()

    def _reasoning_is_right(self) -> bool:
        spelled, reasoning = self._spelled, self._reasoning
        if self._has_calls and reasoning.startswith(spelled.reasoning):
            return True
        if self._has_calls and not self._output.places("tool_start") and spelled.reasoning.startswith(reasoning):
            return True  # the call is spelled in plain text, so its start is not known
        # A response with no token ids may have been told to leave its reasoning out.
        may_be_hidden = self._request.hides_reasoning if self._request else not self._output.choice.has_prompt
        if may_be_hidden and not reasoning and self._content_is_right():
            return True
        return reasoning in (spelled.reasoning, spelled.lead + spelled.reasoning)

    def _content_is_right(self) -> bool:
        spelled, content = self._spelled, self._content
        if content in (spelled.answer, spelled.lead + spelled.answer):
            return True
        return content.endswith(spelled.answer) and self._is_echo(content.removesuffix(spelled.answer))

    def _is_echo(self, extra: str) -> bool:
        """Whether what `content` has before the answer is the request's last message."""
        if self._request:
            return self._request.echo
        if self._spelled.reasoning.endswith(extra) or (self._close_text and extra.endswith(self._close_text)):
            return False
        prompt = self._output.choice.prompt
        if not prompt or not self._vocabulary.knows(prompt):
            return True  # nothing shows otherwise
        return extra in _bare(self._vocabulary.text(prompt))

    def _wrong_reasoning(self) -> _Mismatch:
        spelled, first = self._spelled, max(self._span.first, 0)
        answer = self._content if self._has_calls else spelled.answer
        if spelled.reasoning and spelled.reasoning in self._content:
            return _Mismatch(first, "puts the reasoning in content")
        if answer and self._reasoning.endswith(answer):
            return _Mismatch(self._span.until, "puts the answer in reasoning")
        if self._close_text and self._close_text in self._content:
            return _Mismatch(first, "puts some of the reasoning, and its marker, in content")
        return _Mismatch(first, "drops or alters some of the reasoning")

    def _wrong_content(self) -> _Mismatch:
        answer, strays = self._spelled.answer, self._output.stray_closes
        if strays and self._close_text and self._content.endswith(answer.replace(self._close_text, "")):
            advice = "The parser drops every close after the first. If the answer needs that text, decode token_ids."
            return _Mismatch(strays[0], "drops a close from the answer", advice)
        if answer in self._content:
            return _Mismatch(self._span.until, "puts the reasoning or its marker in content")
        return _Mismatch(self._span.until, "drops some of the answer")


def _bare(text: str) -> str:
    """Parsers trim white space, and hold back a character that the last token left unfinished."""
    return "".join(text.split()).replace("\ufffd", "")
