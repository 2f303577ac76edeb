"""The tokens that a client received, arranged for the findings."""

from __future__ import annotations

import functools
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

from markertrace.analyzers.facts.client import Choice
from markertrace.analyzers.findings.conventions import Roles, as_phrase
from markertrace.analyzers.findings.prompts import PromptEnd, prompt_end_of_trace
from markertrace.analyzers.findings.spans import Span, find_spans
from markertrace.analyzers.verdicts.codes import FORCED
from markertrace.analyzers.verdicts.judgement import Judgement, stored_origins
from markertrace.analyzers.verdicts.model import Store, Trace
from markertrace.format.families import FAMILIES
from markertrace.format.header import Markers
from markertrace.format.records import occurrences

STOPS = ("stop_token", "stop_string", "stop")  # the last where a response does not show which
CAPS = ("max_tokens", "max_model_len")
#: A span with no thought in it may still count this many tokens.
MAX_EMPTY_SPAN_TOKENS = 2
#: The tokens that start a message, in the families whose one turn has several.
_MESSAGE_STARTS = frozenset(
    ids[spelling]
    for family in FAMILIES.values()
    if family.has_several_messages
    for ids in family.id_sets.values()
    for spelling in family.turn_start
)


@dataclass(kw_only=True)
class Output:
    """An output's structure, and the settings behind it. The findings that take one need no trace."""

    choice: Choice
    markers: Markers
    roles: Roles
    prompt: PromptEnd
    closes: list[int]
    ending: str | None
    budget: int | None
    #: Without it, a budget of None only means that neither a trace nor the request is at hand.
    knows_the_budget: bool = True
    stop_ids: Sequence[int]
    ignore_eos: bool
    shaping: Sequence[str]

    def __post_init__(self) -> None:
        self.tokens = self.choice.tokens
        self.spans, self.stray_closes = find_spans(self.tokens, self.closes, self.markers, self.prompt)
        #: The index after the last token that is not a stop token.
        self.spoken_until = len(self.tokens) - (self.ending == "stop_token")

    def due(self, span: Span) -> range:
        """The indices in a span at which the budget had run out."""
        return range(0) if self.budget is None else range(max(span.first + self.budget, 0), span.until)

    def was_forced(self, span: Span) -> bool | None:
        """Whether the budget forced the close of a span. Only a trace can tell."""
        return None

    def places(self, role: str) -> list[int]:
        """Where the tokens of a role stand, or its phrases begin."""
        return self._places.get(role, [])

    def first_place(self, role: str, first: int, until: int) -> int | None:
        places = self.places(role)
        at = bisect_left(places, first)
        return places[at] if at < len(places) and places[at] < until else None

    @functools.cached_property
    def _places(self) -> dict[str, list[int]]:
        phrases = [(role, as_phrase(ids)) for role, members in self.roles.items() for ids in members]
        # Most outputs have none but their stop token, and one pass shows that.
        present = {phrase[0] for _, phrase in phrases}.intersection(self.tokens)
        places: dict[str, list[int]] = {}
        for role, phrase in phrases:
            if phrase[0] in present:
                places.setdefault(role, []).extend(occurrences(self.tokens, phrase))
        return {role: sorted(indices) for role, indices in places.items()}

    @functools.cached_property
    def has_several_messages(self) -> bool:
        """As in Harmony, where reasoning, each tool call and the answer all begin with a start of turn."""
        starts = self.roles.get("turn_start", ())
        return any(start in _MESSAGE_STARTS or start in self.markers.natural_end for start in starts)

    @property
    def ends_in_reasoning(self) -> bool:
        """Whether the last token was sampled with a span open. It may be that span's close."""
        return bool(self.spans) and self.spans[-1].until == len(self.tokens)

    @property
    def unopened_close(self) -> int | None:
        """A first close that ends reasoning which no open marker began, in the output or in the prompt."""
        return self._close_before_any_span if self.skipping_close is None else None

    @property
    def skipping_close(self) -> int | None:
        """A close with at most a line break before it, by which some models go straight to their answer."""
        close = self._close_before_any_span
        return close if close == 0 or (close == 1 and not self.choice.reasoning.strip()) else None

    @functools.cached_property
    def _close_before_any_span(self) -> int | None:
        if not self.stray_closes or self.prompt.since_close is not None:
            return None
        close = self.stray_closes[0]
        is_first = close >= 0 and (not self.spans or close < self.spans[0].first)
        ends_other_things = (self.first_place(role, 0, close) for role in ("turn_start", "turn_end", "tool_start"))
        return close if is_first and all(place is None for place in ends_other_things) else None

    @functools.cached_property
    def quotes_the_open_marker(self) -> bool:
        """Whether the first span is no reasoning, as its marker is a word of the answer or of an earlier message."""
        choice = self.choice
        if not self.spans or choice.reasoning.strip() or self.has_several_messages:
            return False
        span, has_content = self.spans[0], choice.has_text_fields and bool(choice.content.strip())
        if span.first <= 0:
            return self.prompt.opened_in_earlier_turn and span.close is None and has_content
        lead = span.first - len(self.markers.start)
        if lead <= MAX_EMPTY_SPAN_TOKENS or self.unopened_close or self.first_place("turn_start", 0, lead) is not None:
            return False
        return has_content or self.prompt.since_close is not None

    def overrun_in(self, span: Span) -> int:
        """How far a span's reasoning went past the budget. A tool call in it does not count."""
        due = self.due(span)
        return max(self.reasoning_in(span).stop - due.start, 0) if due else 0

    def reasoning_in(self, span: Span) -> range:
        """What vLLM counts as a span's reasoning: no marker, no stop token, and nothing from a tool call on."""
        first, until = max(span.first, 0), self._text_end(span)
        call = self._call_in(first, until)
        return range(first, until if call is None else call)

    def _text_end(self, span: Span) -> int:
        marker = span.reopened if span.close is None else span.close
        return self.spoken_until if marker is None else marker

    def _call_in(self, first: int, until: int) -> int | None:
        """A call ends the reasoning for the parser, though not for the budget. So does Harmony's next message."""
        if not self.has_several_messages:
            return self.first_place("tool_start", first, until)
        message = self.first_place("turn_start", first + 1, until)
        return None if message is None else message - 1  # the token before it ends the reasoning's message

    @functools.cached_property
    def reasoning_tokens(self) -> int:
        return sum(len(self.reasoning_in(span)) for span in self.spans) + (self.unopened_close or 0)

    @property
    def has_reasoned(self) -> bool:
        """With thinking off, some models still write the two markers, with a line break or a label between them."""
        if self.quotes_the_open_marker:
            return False
        return self.reasoning_tokens > MAX_EMPTY_SPAN_TOKENS or bool(
            self.reasoning_tokens and self.choice.reasoning.strip()
        )

    @functools.cached_property
    def answer_tokens(self) -> int:
        """Those after the reasoning began that are no reasoning, marker or stop token. A tool call's are among them."""
        first = self.unopened_close or (max(self.spans[0].first, 0) if self.spans else 0)
        is_answer = bytearray(first) + b"\1" * (self.spoken_until - first)
        others = [range(close, close + len(self.markers.natural_end)) for close in self.stray_closes]
        for span in self.spans:
            opening = range(span.first - len(self.markers.start), span.first)
            others += [opening, self.reasoning_in(span), range(self._text_end(span), span.until)]
        for part in others:
            begin, end = max(part.start, 0), min(part.stop, len(is_answer))
            if begin < end:
                is_answer[begin:end] = bytes(end - begin)
        return is_answer.count(1)


class TracedOutput(Output):
    """An output with the budget's stores. Only for a judgement whose trace describes the output."""

    def __init__(self, trace: Trace, choice: Choice, judgement: Judgement, roles: Roles) -> None:
        markers, header = trace.start.markers, trace.start.header
        assert markers
        self.trace = trace
        self.settings = settings = trace.longest.settings
        self.is_finished = judgement.is_finished
        super().__init__(
            choice=choice,
            markers=markers,
            roles=roles,
            prompt=prompt_end_of_trace(settings, choice.prompt, markers, roles),
            closes=[close.index for close in judgement.closes],
            ending=judgement.ending,
            budget=settings.budget,
            stop_ids=settings.stop_ids,
            ignore_eos=settings.ignore_eos,
            shaping=[*settings.shaping, *(header.shaping if header else ())],
        )

        self._origins = stored_origins(trace, choice)
        kept = trace.kept_stores()
        #: The stores on rows that the client received, by index and in order.
        self.stores = {index: kept[index] for index in self._origins}
        self.forced = [index for index in self.stores if self.is_forced(index)]

    def is_forced(self, index: int) -> bool:
        return self._origins.get(index) == FORCED

    def first_store_of(self, index: int) -> Store:
        """Where the forced end that wrote this token began, as the budget may force a phrase before the close."""
        earliest = index - len(self.markers.forced_end) + 1
        while index > earliest and self.is_forced(index - 1):
            index -= 1
        return self.stores[index]

    def is_lost(self, index: int) -> bool:
        """Whether the budget stored to this row, and another token came out."""
        return index in self.stores and not self.is_forced(index)

    def was_forced(self, span: Span) -> bool:
        return span.close is not None and self.close_is_forced(span.close)

    def close_is_forced(self, close: int) -> bool:
        return any(map(self.is_forced, range(close, close + len(self.markers.natural_end))))
