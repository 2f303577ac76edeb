"""Every word that a judgement can use: verdicts, statuses, and the reasons for unknown.

A released code keeps its meaning. docs/reference/rules.md explains each, and tests/corpus holds evidence for each.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum, auto
from typing import Final, Literal

Verdict = Literal["forced", "sampled", "unknown"]
Status = Literal["reconciled", "not_reconciled", "unknown"]
ResponseFrom = Literal["client", "server"]

FORCED: Final = "forced"
SAMPLED: Final = "sampled"
RECONCILED: Final = "reconciled"
NOT_RECONCILED: Final = "not_reconciled"
UNKNOWN: Final = "unknown"
CLIENT: Final = "client"
SERVER: Final = "server"


class Code(StrEnum):
    """Why something is unknown, or not reconciled. Each value is its name in lower case."""

    # The input as a whole.
    NO_TRACE = auto()
    NO_RESPONSE = auto()
    PAST_LIMIT = auto()
    UNSUPPORTED_FORMAT = auto()
    MIXED_FORMATS = auto()
    MALFORMED_REQUEST = auto()

    # A response.
    REQUEST_REFUSED = auto()
    REQUEST_FAILED = auto()
    NO_SERVER_RECORD = auto()
    MALFORMED_RESPONSE = auto()
    MISSING_FIELD = auto()
    INCOMPLETE_RESPONSE = auto()
    CONTRADICTORY_RESPONSE = auto()

    # A server's start.
    MISSING_HEADER = auto()
    MISSING_SELFTEST = auto()
    SELFTEST_FAILED = auto()
    SELFTEST_MISMATCH = auto()
    BUILDS_DIFFER = auto()

    # Finding a response's trace.
    NO_MATCHING_TRACE = auto()
    PROMPT_MISMATCH = auto()
    AMBIGUOUS_REQUEST = auto()
    BEAM_SEARCH = auto()

    # One rank's records.
    MALFORMED_RECORD = auto()
    MISSING_RECORD = auto()
    MISSING_START = auto()
    MISSING_STEP = auto()
    MISSING_END = auto()
    CONFLICTING_RECORDS = auto()
    CONTRADICTORY_RECORDS = auto()
    TRACER_GAVE_UP = auto()

    # A trace against its response.
    MISSING_RANK = auto()
    UNEXPECTED_RANK = auto()
    RANKS_DISAGREE = auto()
    INCOMPLETE_TRACE = auto()
    SEQUENCE_MISMATCH = auto()
    STOP_MISMATCH = auto()
    REPLAYED_TOKENS = auto()
    UNOBSERVED_ROW = auto()
    STORE_NOT_HONOURED = auto()


@dataclass(frozen=True)
class Reason:
    code: str  # a Code, unless it was read from a later version's receipt
    message: str
