"""A log in the older format, marker-trace/v1, decoded. Its requests have numbers, and no ids."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from markertrace.analyzers.facts.flaws import Flaw
from markertrace.format.bodies import Number


class AnvilSelftest(NamedTuple):
    where: str
    passed: bool


class AnvilStart(NamedTuple):
    slot: int
    prompt_length: int
    budget: int | None
    max_tokens: int


class AnvilEnd(NamedTuple):
    slot: int
    prompt_length: int
    steps: int
    generated: int


class Boundary(NamedTuple):
    prompt_length: int
    max_length: int


class StepConstants(NamedTuple):
    """What every step of a request repeats."""

    slot: int
    budget: int | None
    marker_ids: tuple[int, int]  # open, close
    stop_ids: tuple[int, ...]
    boundary: Boundary | None


class AnvilStore(NamedTuple):
    row: int
    token: int
    logit: Number | None
    last_open: int
    last_close: int


class AnvilStep(NamedTuple):
    constants: StepConstants
    length: int  # before its commit
    tokens: list[int]
    observations: str  # a letter for each row
    stores: list[AnvilStore]
    #: The positions of the open markers and of the closes, before its commit and after it.
    markers_before: tuple[list[int], list[int]]
    markers_after: tuple[list[int], list[int]]


class GaveUp(NamedTuple):
    """A record of kind `invalid`."""

    where: str
    cause: str


class FlawedLine(NamedTuple):
    flaw: Flaw
    #: It begins as a request's record does, or as a passed selftest does.
    begins_as_routine: bool = False


Incident = GaveUp | FlawedLine


@dataclass
class AnvilRank:
    """One request's records from one rank."""

    start: AnvilStart | None = None
    steps: dict[int, AnvilStep] = field(default_factory=dict)  # by number, from 1
    end: AnvilEnd | None = None


class AnvilRequest(NamedTuple):
    number: int  # within its start of the server
    ranks: dict[int, AnvilRank]


class AnvilLog(NamedTuple):
    selftests: list[AnvilSelftest]
    #: By place, which counts from 1 across all starts of the server.
    requests: dict[int, AnvilRequest]
    #: By the number of the request that they name, and under None if they name none.
    incidents: dict[int | None, list[Incident]]
    marker_ids: tuple[int, int] | None  # those of the first step
    #: The highest number before the server started again, if it did.
    restarted_after: int | None
