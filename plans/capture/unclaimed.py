"""Records that may be ours, under a name that only a reply will show."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple


class _Held(NamedTuple):
    #: The newest request that was in flight when the name was first read.
    last_request: int
    lines: dict[bytes, None]


class Unclaimed:
    """Each is held, in memory only, until every request that was in flight when it was read has its reply.

    After that only its name is kept. A reply can still have that id, if a router reuses ids or has a cache, and the
    earlier records then decide whether the match is ambiguous.
    """

    def __init__(self) -> None:
        #: The numbers of the requests that have no reply yet, in the order sent.
        self._in_flight: OrderedDict[int, None] = OrderedDict()
        #: By the workers' name, oldest first.
        self._held: OrderedDict[str, _Held] = OrderedDict()
        self._passed_over: set[str] = set()
        #: Whether a name was claimed whose records are only in the log by now. The reader resets it.
        self.needs_earlier_lines = False

    def sent(self, number: int) -> None:
        self._in_flight[number] = None

    def replied(self, number: int) -> None:
        self._in_flight.pop(number, None)
        oldest_in_flight = next(iter(self._in_flight), None)
        while self._held:
            name, held = next(iter(self._held.items()))
            if oldest_in_flight is not None and oldest_in_flight <= held.last_request:
                return
            del self._held[name]
            self._passed_over.add(name)

    def hold(self, name: str, line: bytes) -> None:
        if name in self._passed_over:  # or a second read of the whole log would hold all of it
            return
        if not self._in_flight:
            self._passed_over.add(name)
            return
        newest_in_flight = next(reversed(self._in_flight))
        self._held.setdefault(name, _Held(newest_in_flight, {})).lines[line] = None

    def claim(self, names: Sequence[str]) -> list[bytes]:
        if not self._passed_over.isdisjoint(names):
            self.needs_earlier_lines = True
        return [line for name in names if name in self._held for line in self._held.pop(name).lines]
