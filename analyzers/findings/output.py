"""The tokens that a client received, arranged for the findings."""

from __future__ import annotations

import functools

from markertrace.analyzers.facts.client import Choice
from markertrace.analyzers.findings.conventions import Roles, as_phrase
from markertrace.analyzers.findings.spans import Span, find_spans
from markertrace.analyzers.verdicts.codes import FORCED
from markertrace.analyzers.verdicts.judgement import Judgement, stored_origins
from markertrace.analyzers.verdicts.model import Trace
from markertrace.format.records import occurrences


class TracedOutput:
    """Only for a judgement whose trace describes the output."""

    def __init__(self, trace: Trace, choice: Choice, judgement: Judgement, roles: Roles) -> None:
        assert trace.start.markers
        self.trace = trace
        self.choice = choice
        self.roles = roles
        self.tokens = choice.tokens
        self.markers = trace.start.markers
        self.settings = trace.longest.settings
        self.ending = judgement.ending
        self.is_finished = judgement.is_finished
        self.closes = [close.index for close in judgement.closes]
        self.spans, self.stray_closes = find_spans(choice, self.closes, self.markers, self.settings)

        self._origins = stored_origins(trace, choice)
        kept = trace.kept_stores()
        #: The stores on rows that the client received, by index and in order.
        self.stores = {index: kept[index] for index in self._origins}
        self.forced = [index for index in self.stores if self.is_forced(index)]

    def is_forced(self, index: int) -> bool:
        return self._origins.get(index) == FORCED

    def is_lost(self, index: int) -> bool:
        """Whether the budget stored to this row, and another token came out."""
        return index in self.stores and not self.is_forced(index)

    @property
    def ends_in_reasoning(self) -> bool:
        return bool(self.spans) and self.spans[-1].until == len(self.tokens)

    @property
    def reasoning_tokens(self) -> int:
        return sum(span.reasoning_tokens for span in self.spans)

    def due(self, span: Span) -> range:
        """The indices in a span at which the budget had run out."""
        budget = self.settings.budget
        return range(0) if budget is None else range(max(span.first + budget, 0), span.until)

    def places(self, role: str) -> list[int]:
        """Where the tokens of a role stand, or its phrases begin."""
        phrases = map(as_phrase, self.roles.get(role, ()))
        wanted = [phrase for phrase in phrases if self._role_tokens_present.issuperset(phrase)]
        return sorted(index for phrase in wanted for index in occurrences(self.tokens, phrase))

    @functools.cached_property
    def _role_tokens_present(self) -> set[int]:
        """Most outputs have none, and one pass shows that."""
        phrases = (as_phrase(ids) for role in self.roles.values() for ids in role)
        return {token for phrase in phrases for token in phrase}.intersection(self.tokens)
