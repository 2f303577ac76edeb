"""A request's received tokens, arranged for the findings: where reasoning was open, and what was stored."""

from __future__ import annotations

from typing import NamedTuple

from markertrace.analyzers.findings.vocabulary import Roles
from markertrace.analyzers.model import Choice, Markers, Settings, Trace
from markertrace.analyzers.verdicts import rules
from markertrace.format.records import occurrences


class Span(NamedTuple):
    """Rows `first` up to `until` were sampled with this span open. `first` is negative if the prompt opened it."""

    first: int
    until: int
    close: int | None  # the index of the close that ended it


class History:
    def __init__(self, trace: Trace, choice: Choice, closes: list[int], roles: Roles) -> None:
        assert trace.start.markers
        self.trace, self.choice, self.roles = trace, choice, roles
        self.markers: Markers = trace.start.markers
        self.settings: Settings = trace.longest.settings
        self.tokens = choice.tokens
        self.stores = {at: store for at, store in sorted(rules.kept_stores(trace).items()) if at < len(self.tokens)}
        self.forced = [at for at in self.stores if self.is_forced(at)]
        self.ending = rules.ending(self.settings, choice)
        self.closes = closes
        self.spans: list[Span] = []
        self.stray_closes: list[int] = []
        self._present: set[int] | None = None
        self._find_spans()

    def is_forced(self, index: int) -> bool:
        return index in self.stores and self.stores[index].token == self.tokens[index]

    def _find_spans(self) -> None:
        start, end, settings = self.markers.start, self.markers.natural_end, self.settings
        # A marker of several tokens can begin in the prompt and end in the output.
        reach = max(len(start), len(end)) - 1
        lead = self.choice.prompt[-reach:] if reach else []
        text = lead + self.tokens if lead else self.tokens
        opens = [at - len(lead) for at in occurrences(text, start)]
        closes = [at - len(lead) for at in occurrences(text[: 2 * reach], end) if at < len(lead)] + self.closes
        events = sorted([(at + len(start), True, at) for at in opens] + [(at + len(end), False, at) for at in closes])

        first = None
        if settings.last_open > settings.last_close:
            first = settings.last_open + len(start) - settings.prompt_length
        for complete, is_open, at in events:
            if complete <= 0:
                continue
            if first is not None:
                self.spans.append(Span(first, complete, None if is_open else at))
            elif not is_open:
                self.stray_closes.append(at)
            first = complete if is_open else None
        if first is not None:
            self.spans.append(Span(first, len(self.tokens), None))

    @property
    def ends_in_reasoning(self) -> bool:
        return bool(self.spans) and self.spans[-1].until == len(self.tokens)

    @property
    def reasoning_tokens(self) -> int:
        """Those in the output, without the markers."""
        ends = (span.until if span.close is None else span.close for span in self.spans)
        return sum(max(end - max(span.first, 0), 0) for span, end in zip(self.spans, ends, strict=True))

    def due(self, span: Span) -> range:
        budget = self.settings.budget
        return range(0) if budget is None else range(max(span.first + budget, 0), span.until)

    def places(self, role: str) -> list[int]:
        """Where the tokens of a role stand in the output."""
        wanted = self.roles.get(role, ())
        if wanted and self._present is None:
            self._present = {token for ids in self.roles.values() for token in ids}.intersection(self.tokens)
        return sorted(
            at for token in wanted if token in (self._present or ()) for at in occurrences(self.tokens, [token])
        )
