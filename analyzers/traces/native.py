"""Fetches processes and requests from an index of a log in our format."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

from markertrace.analyzers import spool
from markertrace.analyzers.facts.native import (
    LoggedRequest,
    ProcessRecords,
    RankRecords,
    RequestKey,
    prompt_digest_in,
)
from markertrace.analyzers.traces.decoding import read_process, read_rank
from markertrace.analyzers.traces.index import FRONT_END, RawPiece, RecordIndex

#: A name with more fragments than this is probably an id that a client sends with every request.
MAX_SAME_ID = 64
_PROCESS_NAME = re.compile(rb"([0-9a-f]{8})\.([0-9]{1,4})\.[0-9a-f]+")

_PiecesByRank = dict[int, list[RawPiece]]
_RawRequests = dict[RequestKey, _PiecesByRank]


class IndexedLog:
    """A NativeLog that decodes each request only when it is asked for."""

    def __init__(self, index: RecordIndex) -> None:
        self._index = index
        self._places = {process: _engine_and_rank(process) for process in index.processes}
        #: For each name that many requests share, those requests by prompt digest.
        self._by_prompt: dict[bytes, dict[str | None, _RawRequests]] = {}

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

    def names(self) -> Iterable[bytes]:
        return self._index.requests

    def all_requests(self) -> Iterator[LoggedRequest]:
        for name in self._index.requests:
            for key, ranks in self._fetch(name).items():
                yield _decode(key, ranks)

    def request(self, key: RequestKey) -> LoggedRequest:
        return _decode(key, self._fetch(key.name)[key])

    def count(self, name: str) -> int:
        return len(self._fetch(name.encode()))

    def named(self, name: str, prompt_digest: str) -> Sequence[LoggedRequest]:
        spelled = name.encode()
        if len(self._index.requests.get(spelled, ())) <= MAX_SAME_ID:
            found = self._fetch(spelled)
        else:
            found = self._few_among_many(spelled, prompt_digest)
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
        for key, ranks in self._fetch(name).items():
            for records in _decode(key, ranks).ranks.values():
                groups.setdefault(prompt_digest_in(records), {})[key] = ranks
        return groups

    def _fetch(self, name: bytes) -> _RawRequests:
        found: _RawRequests = {}
        for fragment in self._index.requests.get(name, ()):
            process, serial, pieces = spool.read(fragment) if isinstance(fragment, int) else fragment
            if process.startswith(FRONT_END):
                continue
            engine, rank = self._places[process]
            found.setdefault(RequestKey(name, engine, serial), {}).setdefault(rank, []).extend(pieces)
        return found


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
