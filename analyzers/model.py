"""What both trace formats and every kind of response are read into.

These are named tuples, because importing dataclasses would take a third of a replay's time.
Indices count output tokens from 0. Positions count from the start of the prompt.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple


class Reason(NamedTuple):
    code: str
    message: str


class Unreadable(Exception):
    """Evidence that gives an unknown, and never a traceback."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.reason = Reason(code, message)


class Markers(NamedTuple):
    start: Sequence[int]
    forced_end: Sequence[int]
    natural_end: Sequence[int]


class ServerStart(NamedTuple):
    """One start of one engine. `reasons` apply to every request that it served."""

    format: str
    engine: str
    ranks: Sequence[int]
    markers: Markers | None
    selftest_device: str | None
    headers: Mapping[int, dict[str, Any]]
    reasons: list[Reason]
    losses: str = ""  # what the logs show of why a record may be missing, to end a message with

    @property
    def header(self) -> Mapping[str, Any]:
        return next(iter(self.headers.values()), {})

    @property
    def sharded(self) -> bool:
        return bool(self.headers and self.header["topology"]["sharded"])


class Settings(NamedTuple):
    """A request as the worker had it."""

    prompt_length: int
    prompt_digest: str | None
    last_open: int  # in the prompt; -1 for none
    last_close: int
    budget: int | None
    max_tokens: int | None
    max_length: int | None
    stop_ids: Sequence[int]
    ignore_eos: bool = False
    top_p: float | None = None
    top_k: int | None = None
    shaping: Sequence[str] = ()


class Store(NamedTuple):
    step: int
    at: int  # an index
    row: int
    kept: bool
    accepted_draft: bool
    token: int
    logit: float | str | None
    probability: float | str | None
    top_token: int | None
    # The budget's own state on the device.
    budget: int | None
    last_open: int
    last_close: int


class Step(NamedTuple):
    number: int
    at: int  # the index of its first row
    kept: int
    rows: str  # a letter of markertrace.records for each


class RankTrace(NamedTuple):
    """`seen` has a letter of markertrace.records for each committed token."""

    settings: Settings
    tokens: list[int]
    seen: str
    stores: list[Store]
    steps: list[Step]
    ended: bool


class Trace(NamedTuple):
    """One request on every rank that could be read. `reasons` are what the reader found wrong."""

    name: str
    start: ServerStart
    ranks: Mapping[int, RankTrace]
    reasons: list[Reason]

    @property
    def longest(self) -> RankTrace:
        return max(self.ranks.values(), key=lambda rank: len(rank.tokens))


class Choice(NamedTuple):
    """One output that a client received. `problem` is set if it cannot be judged at all."""

    source: str
    id: str | None = None
    number: int = 0
    siblings: int = 1  # the choices in its response, itself included
    chat: bool = True
    tokens: list[int] = []  # noqa: RUF012
    prompt: list[int] = []  # noqa: RUF012
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    content: str = ""
    reasoning: str = ""
    has_tool_calls: bool = False
    problem: Reason | None = None


class Finding(NamedTuple):
    code: str
    at: int | None
    message: str
    next_step: str
    evidence: Mapping[str, Any]
