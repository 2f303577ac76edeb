"""A log in our own format, decoded."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

from markertrace.analyzers.facts.flaws import Flaw
from markertrace.format.bodies import RecordBody, Settings
from markertrace.format.header import Dropped, Header, LoggedSelftest
from markertrace.format.served import ServedOutput

#: One request's records from one rank, in order. A flaw stands wherever one is missing or unreadable, and its
#: description reads on from "rank N".
RankRecords = Sequence[RecordBody | Flaw]


class ProcessRecords(NamedTuple):
    """What one worker logged about itself."""

    engine: str
    rank: int
    repeats_a_rank: bool  # an earlier process has the same engine and rank
    flaws: list[Flaw]
    selftests: list[LoggedSelftest]
    headers: list[Header | Flaw]  # each different one; a flaw is JSON that lacks a header's shape
    dropped: Dropped | None


class RequestKey(NamedTuple):
    name: bytes
    engine: str
    serial: bytes


class LoggedRequest(NamedTuple):
    key: RequestKey
    ranks: Mapping[int, RankRecords]

    @property
    def settings(self) -> Settings | None:
        """From the lowest rank that still has its first record, even if it has lost later ones."""
        first_records = (records[0] for _, records in sorted(self.ranks.items()) if records)
        return next((record for record in first_records if isinstance(record, Settings)), None)


class RequestsOfAName(NamedTuple):
    requests: Sequence[LoggedRequest]
    served: Sequence[ServedOutput]  # the server's records that can be read


class NativeLog(Protocol):
    """Fetches requests on demand, as a fleet's log does not fit in memory."""

    def processes(self) -> Sequence[ProcessRecords]: ...

    def names(self) -> Iterable[str]: ...

    def has(self, name: str) -> bool: ...

    def is_crowded(self, name: str) -> bool:
        """Whether so many requests share the name that they should not all be decoded for each response."""

    def all_named(self, name: str) -> RequestsOfAName: ...

    def request(self, key: RequestKey) -> LoggedRequest: ...

    def count(self, name: str) -> int:
        """How many requests have this name."""

    def named(self, name: str, prompt_digest: str) -> Sequence[LoggedRequest]:
        """Enough of the requests with this name to tell whether none, one or several have this prompt."""


def prompt_digest_in(records: RankRecords) -> str | None:
    """None if the record that states it is lost."""
    return next((record.prompt_digest for record in records if isinstance(record, Settings)), None)
