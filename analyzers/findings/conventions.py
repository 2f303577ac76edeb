"""How one model marks its reasoning, its turns and its tool calls, and whether that fits a trace or a response."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from markertrace.analyzers.facts.client import Choice
from markertrace.analyzers.verdicts.model import ServerStart
from markertrace.format.families import ROLES, Family, IdSet
from markertrace.format.header import Markers
from markertrace.format.records import occurrences

#: Role -> its tokens. A tool call's start or end may also be a phrase, which is a tuple of ids.
Roles = Mapping[str, Sequence[int | tuple[int, ...]]]


def as_phrase(ids: int | tuple[int, ...]) -> tuple[int, ...]:
    return (ids,) if isinstance(ids, int) else ids


@dataclass(frozen=True, kw_only=True)
class Conventions:
    """What is known of the served model. What is not known is None or empty."""

    family: Family | None = None
    markers: Markers | None = None
    roles: Roles = field(default_factory=dict)
    open_text: str = ""
    close_text: str = ""

    @classmethod
    def of(cls, family: Family, ids: IdSet) -> Conventions:
        """Those of a model with these ids, served with no forced phrase."""
        markers = None
        if family.open in ids and family.close in ids:
            close = as_phrase(ids[family.close])
            markers = Markers(as_phrase(ids[family.open]), close, close)
        roles = {role: [ids[spelling] for spelling in family.spellings(role) if spelling in ids] for role in ROLES}
        return cls(family=family, markers=markers, roles=roles, open_text=family.open, close_text=family.close)

    @property
    def stop_ids(self) -> list[int]:
        """The tokens that such a model usually stops on. Only a trace says which ones a request had."""
        return [token for token in self.roles.get("turn_end", ()) if isinstance(token, int)]

    @property
    def has_several_messages(self) -> bool:
        return self.family is not None and self.family.has_several_messages

    def fits_trace(self, start: ServerStart) -> bool:
        """Whether the server has this open marker and no other roles, or has these very turn tokens."""
        served = start.header.roles if start.header else {}
        pairs = {role: (set(self.roles.get(role, ())), set(served.get(role, ()))) for role in ROLES}
        if any(ours and theirs and ours.isdisjoint(theirs) for ours, theirs in pairs.values()):
            return False
        turns = pairs["turn_start"], pairs["turn_end"]
        return self.shares_open_marker(start) or all(ours and ours == theirs for ours, theirs in turns)

    def shares_open_marker(self, start: ServerStart) -> bool:
        return self.markers is not None and start.markers is not None and self.markers.start[0] in start.markers.start

    def signs_in(self, choice: Choice) -> int:
        """How many things in a response's ids speak for these conventions: each marker, and the last token."""
        if self.markers is None:
            return 0
        tokens = [*choice.prompt, *choice.tokens]
        markers = self.markers.start, self.markers.natural_end
        signs = [next(occurrences(tokens, marker), None) is not None for marker in markers]
        signs.append(bool(choice.tokens) and choice.tokens[-1] in self.stop_ids)
        return sum(signs)
