"""What the records of both trace formats add up to. Indices count output tokens from 0."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from markertrace.analyzers.verdicts.codes import Reason
from markertrace.format.bodies import Number, Settings
from markertrace.format.header import Header, Markers
from markertrace.format.records import UNSEEN
from markertrace.format.served import ServedOutput


@dataclass(frozen=True, kw_only=True)
class ServerStart:
    """One start of one engine. Its `reasons` apply to every request that it served."""

    format: str
    engine: str
    ranks: Sequence[int]
    markers: Markers | None
    selftest_device: str | None
    headers: Mapping[int, Header]  # of the ranks that passed the rules; the older format has none
    reasons: Sequence[Reason]
    signs_of_loss: str = ""  # why a record may be missing, as sentences to end a message with

    @property
    def header(self) -> Header | None:
        return next(iter(self.headers.values()), None)

    @property
    def is_sharded(self) -> bool:
        """Whether each row was sampled by one rank only."""
        return self.header is not None and self.header.topology["sharded"]


@dataclass(slots=True, kw_only=True)
class Store:
    """The budget's write of a huge logit for `token`, on one row of one step."""

    step: int | None
    index: int
    row: int
    kept: bool  # a token was committed from that row
    accepted_draft: bool
    token: int
    logit: Number | None
    probability: Number | None
    top_token: int | None
    # The budget's own state on the device. The last two are positions, counted from the start of the prompt.
    budget: int | None
    last_open: int
    last_close: int


@dataclass(slots=True)
class Step:
    number: int
    index: int  # of its first row
    rows_kept: int
    observations: str  # a letter for each row


@dataclass(slots=True, kw_only=True)
class RankTrace:
    """One request as one rank saw it."""

    settings: Settings
    tokens: list[int]
    observations: str  # a letter for each token, from markertrace.format.records
    stores: list[Store]
    steps: list[Step]
    ended: bool

    def kept_stores(self) -> dict[int, Store]:
        return {store.index: store for store in self.stores if store.kept}


@dataclass(slots=True)
class Trace:
    """One request on every rank whose records are sound. `reasons` say what is wrong with the others."""

    name: str
    key: str  # unique in the logs, which a name need not be
    start: ServerStart
    ranks: Mapping[int, RankTrace]
    reasons: list[Reason]
    #: The server's own record of its output. Only rule sets that use those records are given it.
    served: ServedOutput | None = None
    #: When it reached the workers, in seconds since 1970.
    time: int | None = None

    @property
    def is_sound(self) -> bool:
        return bool(self.ranks) and not self.reasons and not self.start.reasons

    @property
    def is_masked(self) -> bool:
        return any(view.settings.masked for view in self.ranks.values())

    @property
    def longest(self) -> RankTrace:
        return max(self.ranks.values(), key=lambda rank: len(rank.tokens))

    @property
    def shortest(self) -> RankTrace:
        return min(self.ranks.values(), key=lambda rank: len(rank.tokens))

    def kept_stores(self) -> dict[int, Store]:
        return {store.index: store for rank in self.ranks.values() for store in rank.stores if store.kept}

    def observations(self) -> str:
        """For each token, what the ranks saw between them. Under sharded sampling, only one saw each row."""
        views = {rank.observations for rank in self.ranks.values()}
        if len(views) == 1:
            return views.pop()
        merged = [UNSEEN] * max(map(len, views))
        for view in sorted(views):
            for index, letter in enumerate(view):
                if merged[index] == UNSEEN:
                    merged[index] = letter
        return "".join(merged)
