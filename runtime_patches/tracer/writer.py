"""The thread that turns slabs into records."""

from __future__ import annotations

import functools
import re
import threading
import time
from collections import deque

from markertrace.format.header import Markers
from markertrace.format.names import request_name
from markertrace.runtime_patches.tracer.collate import Collated
from markertrace.runtime_patches.tracer.log import TraceLog
from markertrace.runtime_patches.tracer.requests import Departure, Request, Stay, describe
from markertrace.runtime_patches.tracer.ring import Ring

TOKENS_IN_A_PIECE = 100  # fits one line, with six-digit ids
IDLE_FLUSH_S = 3.0
LONGEST_HOLD_S = 30.0
#: How much may wait for the writer, in the units of Stay.weight: a burst of long prompts, and much less in a stall.
QUEUE_LIMIT, STALLED_QUEUE_LIMIT, STALLED_S = 32_000_000, 2_000_000, 5.0
_RUN = re.compile(rb"(.)\1+")


class Writer:
    def __init__(self, ring: Ring, markers: Markers, log: TraceLog, every_step: bool) -> None:
        self._ring, self._markers, self._log, self._every_step = ring, markers, log, every_step
        self.inbox: deque[Stay | Departure] = deque()
        self.requests_dropped = 0  # moved by the worker's thread
        self._offered = self._taken = 0
        self._stays: list[Stay] = []
        self._departures: deque[Departure] = deque()
        self._now = self._last_sweep = time.monotonic()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="markertrace-writer", daemon=True)

    def offer(self, stay: Stay) -> bool:
        """Called on the worker's thread."""
        queued = self._offered - self._taken
        if queued > QUEUE_LIMIT or (queued > STALLED_QUEUE_LIMIT and time.monotonic() - self._now > STALLED_S):
            return False
        self._offered += stay.weight
        self.inbox.append(stay)
        return True

    def start(self) -> None:
        self._thread.start()

    def stop(self, timeout_s: float = 2.0) -> None:
        """Write all that has arrived. A disk that hangs is not allowed to hold up a shutdown."""
        self._stopping.set()
        self._thread.join(timeout_s)

    @property
    def period_s(self) -> float:
        """Each round visits every live request, so a busy server gets fewer rounds of more steps."""
        return min(0.5 + 0.002 * len(self._stays), 1.0)

    def _run(self) -> None:
        while not self._stopping.wait(self.period_s):
            self.drain()
        self.drain(everything=True)

    def drain(self, everything: bool = False) -> None:
        self._now = time.monotonic()
        try:
            self._read_slabs()
            if self._ring.tail % self._ring.capacity == 0:
                self._read_slabs()
            while self._departures and self._departures[0].at <= self._ring.tail:
                departure = self._departures.popleft()
                self._close(departure.request, departure.cause)
            tail = self._ring.tail
            self._stays = [stay for stay in self._stays if stay.until > tail and not stay.request.closed]
            if everything or self._now - self._last_sweep >= 1:
                self._sweep(everything)
        except Exception as error:
            for stay in self._stays:
                stay.request.tokens.clear()
                self._close(stay.request, f"fault in the writer: {error!r}")
        self._log.flush(self.requests_dropped)

    def _read_slabs(self) -> None:
        base = self._ring.tail
        slabs = self._ring.pop()
        # Read after the slabs, so that the stay of every one of them is known.
        while self.inbox:
            item = self.inbox.popleft()
            if isinstance(item, Departure):
                self._departures.append(item)
            else:
                self._begin(item)
        if len(slabs) and self._stays:
            self._take(Collated(slabs, base, self._stays))

    def _begin(self, stay: Stay) -> None:
        request = stay.request
        self._taken += stay.weight
        self._stays.append(stay)
        stay.known_length = stay.prefill_length
        if not request.name:
            request.name, request.length = request_name(request.client_id), request.prompt_length
            try:
                self._log.write_json(request, "request", describe(stay, self._markers))
            except Exception as error:
                self._close(request, f"fault while describing it: {error!r}")
        stay.prefill, stay.params = (), None

    def _take(self, collated: Collated) -> None:
        tokens, seen, now = collated.tokens, collated.seen, self._now
        for stay, first, last, begin, end, first_store, last_store, explained in collated.shares:
            request = stay.request
            if request.closed:
                continue
            if request.writing is not stay:
                self._enter(stay)
            if not explained:
                self._close(request, "its length changed outside the steps that were observed")
                continue
            if first_store < last_store:
                stores = collated.stores[first_store:last_store]
                for store in stores:
                    store[0] += request.steps + 1 - first
                self._log.write_json(request, "stores", stores)
            if self._every_step:
                self._log.write_json(request, "steps", list(collated.steps(first, last, request.steps)))
            if not request.tokens:
                request.waiting_since = now
            request.tokens += tokens[begin:end]
            request.seen += seen[begin:end]
            request.steps += last - first
            request.length = stay.known_length = stay.known_length + end - begin
            request.last_commit = now
            if len(request.tokens) >= TOKENS_IN_A_PIECE:
                self._write_commits(request, keep_part=True)

    def _enter(self, stay: Stay) -> None:
        """At a stay's first slab, by when all the slabs of the stay before it have been read."""
        request = stay.request
        if request.writing or stay.prefill_length != request.prompt_length:
            self._write_commits(request)
            self._log.write_json(request, "resume", {"at": stay.prefill_length})
        request.writing = stay

    def _write_commits(self, request: Request, keep_part: bool = False) -> None:
        tokens = request.tokens
        while len(tokens) >= (TOKENS_IN_A_PIECE if keep_part else 1):
            seen, request.seen = request.seen[:TOKENS_IN_A_PIECE], request.seen[TOKENS_IN_A_PIECE:]
            body = {"at": request.length - len(tokens), "seen": _runs(seen), "tokens": tokens[:TOKENS_IN_A_PIECE]}
            self._log.write_json(request, "commit", body)
            del tokens[:TOKENS_IN_A_PIECE]
        request.waiting_since = self._now

    def _sweep(self, everything: bool) -> None:
        """A crash or a kill should lose only a request's last moments."""
        self._last_sweep = now = self._now
        for stay in self._stays:
            request = stay.request
            if everything or now - request.last_commit > IDLE_FLUSH_S or now - request.waiting_since > LONGEST_HOLD_S:
                self._write_commits(request)

    def _close(self, request: Request, cause: str) -> None:
        if request.closed or not request.name:
            return
        self._write_commits(request)
        if cause:
            self._log.write_json(request, "lost", {"cause": cause[:300]})
        else:
            self._log.write_json(request, "end", {"length": request.length, "steps": request.steps})
        request.closed, request.writing = True, None


@functools.lru_cache(maxsize=256)
def _runs(letters: bytes) -> str:
    """LLLFLL as 3LF2L."""
    return _RUN.sub(lambda run: b"%d%s" % (len(run[0]), run[1]), letters).decode()
