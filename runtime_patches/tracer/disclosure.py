"""What a log may hold of a request: everything, or under MARKERTRACE_TOKENS=markers nothing that spells text."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from markertrace.format.bodies import MaskedCommit, Stores
from markertrace.format.header import Markers
from markertrace.format.masking import Mark, marker_lead, marks_in, structural_ids


@dataclass(frozen=True)
class Disclosure:
    markers_only: bool = False
    roles: Mapping[str, Sequence[int]] = field(default_factory=dict)

    def fault(self, when: str, error: Exception) -> str:
        """The cause that a request is given up with. An exception's message can quote tokens or text."""
        return f"fault {when}: {type(error).__name__ if self.markers_only else repr(error)}"


FULL_DISCLOSURE = Disclosure()


class Mask:
    """Hides the text of one request. Give it the request's tokens in order, in pieces of any size."""

    def __init__(self, markers: Markers, stop_ids: Sequence[int], roles: Mapping[str, Sequence[int]], start: int):
        """`start` is the position of the first token after the prompt."""
        self._markers, self._start = markers, start
        self._structural = structural_ids(stop_ids, roles)
        self._may_be_shown = self._structural.union(*markers)
        self._lead: Sequence[int] = ()
        self._stored: dict[int, int] = {}  # by position, until that is committed

    def go_on_after(self, lead: Sequence[int]) -> None:
        """The next tokens follow a prompt, or a resumption's prefill, whose `marker_lead` is this."""
        self._lead = lead
        self._stored.clear()

    def stores(self, stores: Stores) -> Stores:
        """Call before their tokens are committed."""
        masked = []
        for row in stores.rows:
            if row.row < row.rows_kept:
                self._stored[row.position] = row.token
            probability = row.probability if isinstance(row.probability, str) else round(row.probability, 2)
            masked.append(row._replace(step=None, logit=None, top_token=None, probability=probability))
        return Stores(masked)

    def commit(self, position: int, observations: str, tokens: Sequence[int]) -> MaskedCommit:
        shown = dict(self.marks(position, tokens))
        for stored_at in [at for at in self._stored if at < position + len(tokens)]:
            stored = self._stored.pop(stored_at)
            if tokens[stored_at - position] == stored:  # any other token there is the model's text
                shown[stored_at] = stored
        return MaskedCommit(position, observations, sorted(shown.items()))

    def marks(self, position: int, tokens: Sequence[int]) -> list[Mark]:
        """By position. Where these tokens finish a marker, its earlier tokens are among them, but not a prompt's."""
        if self._may_be_shown.isdisjoint(tokens):  # true of most pieces, and much quicker
            self._lead = ()
            return []
        first, window = position - len(self._lead), [*self._lead, *tokens]
        self._lead = marker_lead(window, self._markers)
        found = marks_in(window, self._markers, self._structural)
        return [(first + index, token) for index, token in found if first + index >= self._start]
