"""Something that a reader could not make sense of. The rules decide what that means for a verdict."""

from __future__ import annotations

from enum import Enum, auto
from typing import NamedTuple


class FlawKind(Enum):
    PAST_LIMIT = auto()
    MALFORMED = auto()

    # In a log.
    GAP = auto()  # a record's number was skipped
    CONFLICT = auto()  # two different records claim one place
    CUT_SHORT = auto()
    SELF_CONTRADICTORY = auto()

    # In place of a response.
    API_ERROR = auto()
    OTHER_CONTENT = auto()


class Flaw(NamedTuple):
    kind: FlawKind
    description: str  # for people; no rule depends on its wording
