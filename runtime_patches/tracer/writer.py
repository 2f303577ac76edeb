"""The thread that turns slabs into records."""

from __future__ import annotations

import threading
import time
from collections import deque

from markertrace.format.bodies import End, Lost, Resume
from markertrace.format.header import Markers
from markertrace.format.names import request_name
from markertrace.runtime_patches.tracer.collate import Collated, collate
from markertrace.runtime_patches.tracer.describe import describe_request, lead_before
from markertrace.runtime_patches.tracer.disclosure import Disclosure, Mask
from markertrace.runtime_patches.tracer.layout import WORD_BYTES
from markertrace.runtime_patches.tracer.log import TraceLog
from markertrace.runtime_patches.tracer.pacing import Pacer, period_for, until_next_round
from markertrace.runtime_patches.tracer.requests import Request, RequestEnd, SlotTenure
from markertrace.runtime_patches.tracer.ring import Ring

TOKENS_IN_A_PIECE = 100  # fits one line, with six-digit ids
_PIECE_BYTES = TOKENS_IN_A_PIECE * WORD_BYTES
#: Tokens that do not fill a piece are written once their request is idle for this long, or they are this old.
#: They are written sooner when the whole engine is idle.
MAX_IDLE_S = 3.0
MAX_HOLD_S = 30.0
SWEEP_EVERY_S = 1.0
#: How much may wait for the writer, in tokens: a burst of long prompts, and much less once the writer has stalled.
MAX_QUEUED = 32_000_000
MAX_QUEUED_IN_A_STALL = 2_000_000
STALL_S = 5.0
MAX_CAUSE = 300


class Writer:
    """Works in rounds. Each reads what has arrived in the ring and the inbox, and writes the records that are due."""

    def __init__(self, ring: Ring, markers: Markers, log: TraceLog, every_step: bool, disclosure: Disclosure) -> None:
        self._ring, self._markers, self._log, self._every_step = ring, markers, log, every_step
        self._disclosure = disclosure
        self.inbox: deque[SlotTenure | RequestEnd] = deque()
        self.requests_dropped = 0  # moved by the worker's thread
        self._size_offered = 0  # moved by the worker's thread
        self._size_taken = 0
        self._tenures: list[SlotTenure] = []
        self._ends: deque[RequestEnd] = deque()
        self._round_time = self._sweep_time = time.monotonic()
        self._head_at_last_round = 0
        self._pacer = Pacer()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="markertrace-writer", daemon=True)

    def offer(self, tenure: SlotTenure) -> bool:
        """Queue a tenure, on the worker's thread. False if too much is waiting already."""
        queued = self._size_offered - self._size_taken
        if queued > MAX_QUEUED:
            return False
        if queued > MAX_QUEUED_IN_A_STALL and time.monotonic() - self._round_time > STALL_S:
            return False
        self._size_offered += tenure.queued_size
        self.inbox.append(tenure)
        return True

    def start(self) -> None:
        self._thread.start()

    def stop(self, timeout_s: float = 2.0) -> None:
        """Write all that has arrived. A disk that hangs is not allowed to hold up a shutdown."""
        self._stopping.set()
        self._thread.join(timeout_s)

    @property
    def records_dropped(self) -> int:
        """The requests given up and the lines not written, since the start."""
        return self.requests_dropped + self._log.lines_dropped

    @property
    def period_s(self) -> float:
        return period_for(len(self._tenures))

    def _run(self) -> None:
        while not self._stopping.wait(until_next_round(self.period_s)):
            self.drain()
        self.drain(everything=True)

    def drain(self, everything: bool = False) -> None:
        """One round. With `everything`, no token is held back for a fuller piece."""
        self._round_time = time.monotonic()
        self._pacer.begin_turn()
        # An in-process engine tells its workers of an end only at its next step, which may never come.
        head = self._ring.head
        is_idle, self._head_at_last_round = self._ring.tail == head == self._head_at_last_round, head
        everything = everything or is_idle
        try:
            self._log.tidy()
            self._read_slabs()
            if self._ring.tail % self._ring.capacity == 0:  # a read stops at the buffer's end
                self._read_slabs()
            self._end_what_is_due()
            if everything or self._round_time - self._sweep_time >= SWEEP_EVERY_S:
                self._sweep(everything)
        except Exception as error:
            for tenure in self._tenures:
                tenure.request.held_tokens, tenure.request.held_observations = b"", ""
                self._close(tenure.request, self._disclosure.fault("in the writer", error))
        self._pacer.pause_if_due()
        self._log.flush(self.requests_dropped)

    def _read_slabs(self) -> None:
        first_number = self._ring.tail
        slabs = self._ring.pop()
        self._read_inbox()  # after the slabs, so that the tenure of every one of them is known
        if len(slabs) and self._tenures:
            self._take(collate(slabs, first_number, self._tenures, self._pacer))

    def _read_inbox(self) -> None:
        while self.inbox:
            self._pacer.pause_if_due()
            item = self.inbox.popleft()
            if isinstance(item, RequestEnd):
                self._ends.append(item)
            else:
                self._begin(item)

    def _begin(self, tenure: SlotTenure) -> None:
        request = tenure.request
        self._size_taken += tenure.queued_size
        self._tenures.append(tenure)
        tenure.known_length = tenure.prefill_length
        try:
            if not request.name:
                request.name, request.length = request_name(request.client_id), request.prompt_length
                self._describe(tenure)
            if request.mask:
                tenure.lead = lead_before(tenure.prefill, tenure.prefill_length, self._markers)
        except Exception as error:
            self._close(request, self._disclosure.fault("while describing it", error))
        tenure.prefill, tenure.params = (), None

    def _describe(self, tenure: SlotTenure) -> None:
        request, disclosure = tenure.request, self._disclosure
        settings = describe_request(tenure, self._markers, disclosure, self._pacer)
        if disclosure.markers_only:
            request.mask = Mask(self._markers, settings.stop_ids, disclosure.roles, start=settings.prompt_length)
        self._log.write(request, settings)

    def _take(self, collated: Collated) -> None:
        """Give each request its part. This loop runs for every live request in every round."""
        tokens, observations, now = collated.tokens, collated.observations, self._round_time
        for part in collated.per_request:
            self._pacer.pause_if_due()
            tenure, first_slab, end_slab, first_token, end_token, first_store, end_store, consistent = part
            request = tenure.request
            if request.closed:
                continue
            if request.tenure_being_written is not tenure:
                self._enter(tenure)
            if not consistent:
                self._close(request, collated.why_inconsistent(part))
                continue
            if first_store < end_store:
                stores = collated.stores(part, request.steps)
                self._log.write(request, request.mask.stores(stores) if request.mask else stores)
            if self._every_step:
                self._log.write(request, collated.steps(part, request.steps))
            if not request.held_tokens:
                request.held_since = now
            request.held_tokens += tokens[first_token * WORD_BYTES : end_token * WORD_BYTES]
            request.held_observations += observations[first_token:end_token]
            request.steps += end_slab - first_slab
            tenure.known_length += end_token - first_token
            request.length = tenure.known_length
            request.last_commit_time = now
            while len(request.held_tokens) >= _PIECE_BYTES:
                self._write_piece(request)

    def _enter(self, tenure: SlotTenure) -> None:
        """Called at a tenure's first slab, by when all the slabs of the tenure before it have been read."""
        request = tenure.request
        if request.tenure_being_written or tenure.prefill_length != request.prompt_length:
            self._write_held(request)
            self._log.write(request, Resume(tenure.prefill_length))
        if request.mask:
            request.mask.go_on_after(tenure.lead)
        request.tenure_being_written = tenure

    def _write_piece(self, request: Request) -> None:
        tokens, observations = request.held_tokens, request.held_observations
        position = request.length - len(observations)
        seen, piece = observations[:TOKENS_IN_A_PIECE], tokens[:_PIECE_BYTES]
        if request.mask:
            self._log.write(request, request.mask.commit(position, seen, memoryview(piece).cast("i")))
        else:
            self._log.write_commit(request, position, seen, piece)
        request.held_tokens, request.held_observations = tokens[_PIECE_BYTES:], observations[TOKENS_IN_A_PIECE:]
        request.held_since = self._round_time

    def _write_held(self, request: Request) -> None:
        while request.held_tokens:
            self._pacer.pause_if_due()
            self._write_piece(request)

    def _end_what_is_due(self) -> None:
        """Close the requests, and forget the tenures, whose slabs have all been read."""
        tail = self._ring.tail
        while self._ends and self._ends[0].end_slab <= tail:
            self._pacer.pause_if_due()
            end = self._ends.popleft()
            self._close(end.request, end.cause)
        self._tenures = [tenure for tenure in self._tenures if tenure.end_slab > tail and not tenure.request.closed]

    def _sweep(self, everything: bool) -> None:
        """Write tokens that have waited too long, so that a crash or a kill loses only a request's last moments."""
        self._sweep_time = now = self._round_time
        for tenure in self._tenures:
            request = tenure.request
            if everything or now - request.last_commit_time > MAX_IDLE_S or now - request.held_since > MAX_HOLD_S:
                self._write_held(request)

    def _close(self, request: Request, cause: str) -> None:
        if request.closed or not request.name:
            return
        self._write_held(request)
        steps = None if self._disclosure.markers_only else request.steps
        self._log.write(request, Lost(cause[:MAX_CAUSE]) if cause else End(request.length, steps))
        request.closed, request.tenure_being_written = True, None
