"""Fetches processes and requests from an index of a log in our format."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import NamedTuple

from markertrace.analyzers import spool
from markertrace.analyzers.facts.native import (
    LoggedRequest,
    ProcessRecords,
    RankRecords,
    RequestKey,
    RequestsOfAName,
    prompt_digest_in,
)
from markertrace.analyzers.traces.decoding import read_process, read_rank, read_served
from markertrace.analyzers.traces.index import FRONT_END, Fragment, RawPiece, RecordIndex

#: A name with more fragments than this is probably an id that a client sends with every request.
MAX_SAME_ID = 64
#: Our names are ASCII, but a line from elsewhere can have any bytes there.
_ANY_BYTES = "surrogateescape"
_PROCESS_NAME = re.compile(rb"([0-9a-f]{8})\.([0-9]{1,4})\.[0-9a-f]+")

_PiecesByRank = dict[int, list[RawPiece]]
_RawRequests = dict[RequestKey, _PiecesByRank]


class _RawName(NamedTuple):
    requests: _RawRequests
    served: list[list[RawPiece]]


class IndexedLog:
    """A NativeLog that decodes each request only when it is asked for."""

    def __init__(self, index: RecordIndex) -> None:
        self._index = index
        self._places = {process: _engine_and_rank(process) for process in index.processes}
        #: For each name that many requests share, those requests by prompt digest.
        self._by_prompt: dict[bytes, dict[str | None, _RawRequests]] = {}
        #: The lines of the last such name that was asked for, as it will be asked for again.
        self._last_crowded: tuple[bytes, _RawName] | None = None

    def processes(self) -> list[ProcessRecords]:
        """Engines in the order first seen, and each one's processes by rank."""
        engines: dict[str, list[tuple[int, bytes]]] = defaultdict(list)
        for process, (engine, rank) in self._places.items():
            engines[engine].append((rank, process))
        found = []
        for engine, members in engines.items():
            previous_rank = None
            for rank, process in sorted(members):
                found.append(read_process(engine, rank, rank == previous_rank, self._index.processes[process].values()))
                previous_rank = rank
        return found

    def names(self) -> Iterable[str]:
        return (name.decode(errors=_ANY_BYTES) for name in self._index.requests)

    def has(self, name: str) -> bool:
        return _spelled(name) in self._index.requests

    def is_crowded(self, name: str) -> bool:
        return len(self._index.requests.get(_spelled(name), ())) > MAX_SAME_ID

    def all_named(self, name: str) -> RequestsOfAName:
        raw = self._fetch(_spelled(name))
        requests = [_decode(key, ranks) for key, ranks in raw.requests.items()]
        return RequestsOfAName(requests, [record for pieces in raw.served for record in read_served(pieces)])

    def request(self, key: RequestKey) -> LoggedRequest:
        return _decode(key, self._fetch(key.name).requests[key])

    def count(self, name: str) -> int:
        return len(self._fetch(_spelled(name)).requests)

    def named(self, name: str, prompt_digest: str) -> Sequence[LoggedRequest]:
        if self.is_crowded(name):
            found = self._few_among_many(_spelled(name), prompt_digest)
        else:
            found = self._fetch(_spelled(name)).requests
        return [_decode(key, ranks) for key, ranks in found.items()]

    def _few_among_many(self, name: bytes, prompt_digest: str) -> _RawRequests:
        """Two with this prompt and two whose prompt is lost are enough to show an ambiguity. Failing those, any two."""
        if name not in self._by_prompt:
            self._by_prompt[name] = self._group_by_prompt(name)
        groups = self._by_prompt[name]
        found = _first(groups.get(prompt_digest, {}), 2) | _first(groups.get(None, {}), 2)
        return found or dict(islice((item for group in groups.values() for item in group.items()), 2))

    def _group_by_prompt(self, name: bytes) -> dict[str | None, _RawRequests]:
        groups: dict[str | None, _RawRequests] = {}
        for key, ranks in self._fetch(name).requests.items():
            for records in _decode(key, ranks).ranks.values():
                groups.setdefault(prompt_digest_in(records), {})[key] = ranks
        return groups

    def _fetch(self, name: bytes) -> _RawName:
        fragments = self._index.requests.get(name, ())
        if len(fragments) <= MAX_SAME_ID:
            return self._read(name, fragments)
        if self._last_crowded is None or self._last_crowded[0] != name:
            self._last_crowded = name, self._read(name, fragments)
        return self._last_crowded[1]

    def _read(self, name: bytes, fragments: Iterable[Fragment | spool.Place]) -> _RawName:
        requests: _RawRequests = {}
        served: dict[tuple[bytes, bytes], list[RawPiece]] = {}
        for fragment in fragments:
            process, serial, pieces = spool.read(fragment) if isinstance(fragment, int) else fragment
            if process.startswith(FRONT_END):
                served.setdefault((process, serial), []).extend(pieces)
            else:
                engine, rank = self._places[process]
                requests.setdefault(RequestKey(name, engine, serial), {}).setdefault(rank, []).extend(pieces)
        return _RawName(requests, list(served.values()))


def _spelled(name: str) -> bytes:
    return name.encode(errors=_ANY_BYTES)


def _engine_and_rank(process: bytes) -> tuple[str, int]:
    """A name that is not ours is an engine of its own, which will lack a header."""
    if match := _PROCESS_NAME.fullmatch(process):
        return match[1].decode(), int(match[2])
    return process.decode(errors="replace")[:40], 0


def _first(requests: _RawRequests, count: int) -> _RawRequests:
    return dict(islice(requests.items(), count))


def _decode(key: RequestKey, ranks: _PiecesByRank) -> LoggedRequest:
    decoded: dict[int, RankRecords] = {}
    previous = None
    for rank, pieces in ranks.items():
        if previous is not None and pieces == ranks[previous]:  # ranks nearly always write the same lines
            decoded[rank] = decoded[previous]
        else:
            decoded[rank] = read_rank(pieces)
        previous = rank
    return LoggedRequest(key, decoded)
