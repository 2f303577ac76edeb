"""The worker's side of tracing, for any runner. Nothing here waits for the writer, and nothing raises into vLLM."""

from __future__ import annotations

import itertools
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, NamedTuple

from markertrace.format.header import Markers
from markertrace.runtime_patches.tracer.disclosure import Disclosure
from markertrace.runtime_patches.tracer.log import TraceLog
from markertrace.runtime_patches.tracer.requests import STILL_RUNNING, Request, RequestEnd, SlotTenure, split_worker_id
from markertrace.runtime_patches.tracer.ring import Ring
from markertrace.runtime_patches.tracer.writer import Writer

OVERFLOW = "overflow: the writer fell behind"


class Placement(NamedTuple):
    """What a runner knows of a request that it has just added."""

    slot: int
    prompt_length: int
    max_length: int


class Tracer(ABC):
    """Follows requests through their slots, and owns the ring and the writer.

    A subclass for each runner says where a request was placed, and puts a slab in the ring for each request of a step.
    """

    def __init__(self, ring: Ring, markers: Markers, log: TraceLog, every_step: bool, disclosure: Disclosure) -> None:
        self.ring = ring
        self.writer = Writer(ring, markers, log, every_step, disclosure)
        self._disclosure = disclosure
        self.ids_are_randomised = True
        self.first_fault = ""  # kept even if it touched no known request, as in warm-up
        self._requests: dict[str, Request] = {}
        self._tenure_of_slot: dict[int, SlotTenure] = {}
        self._serials = itertools.count(1)

    @abstractmethod
    def placement(self, worker_id: str) -> Placement: ...

    def admit(self, worker_id: str, prefill: list[int], params: Any) -> None:
        """Call once vLLM has given the request a slot, on resumption too."""
        try:
            self._admit(worker_id, prefill, params)
        except Exception as error:
            self.fault([worker_id], "while admitting", error)

    def finish(self, worker_ids: Iterable[str]) -> None:
        for worker_id in worker_ids:
            request = self._requests.pop(worker_id, None)
            if request and not request.given_up:
                self._end_tenure(request.tenure)
                self.writer.inbox.append(RequestEnd(request, self.ring.head))

    def fault(self, worker_ids: Iterable[str], when: str, error: Exception) -> None:
        cause = self._disclosure.fault(when, error)
        self.first_fault = self.first_fault or cause
        self.give_up(worker_ids, cause)

    def give_up(self, worker_ids: Iterable[str], cause: str) -> None:
        """End these requests' traces with the cause. They are served as usual, and come out unknown."""
        # The request stays known, or its resumption would take a serial that the other ranks do not use.
        for worker_id in worker_ids:
            request = self._requests.get(worker_id)
            if request and not request.given_up:
                request.given_up = True
                self.writer.requests_dropped += 1
                if request.tenure:
                    self._end_tenure(request.tenure)
                    self.writer.inbox.append(RequestEnd(request, self.ring.head, cause))

    def _admit(self, worker_id: str, prefill: list[int], params: Any) -> None:
        request = self._requests.get(worker_id)
        if request is None:
            client_id, suffix = split_worker_id(worker_id, self.ids_are_randomised)
            request = Request(client_id, next(self._serials), prompt_length=0, suffix=suffix, time=int(time.time()))
            self._requests[worker_id] = request
        slot, prompt_length, max_length = self.placement(worker_id)
        self._end_tenure(self._tenure_of_slot.pop(slot, None))
        self._end_tenure(request.tenure)
        if request.tenure and prompt_length != request.prompt_length:
            self.give_up([worker_id], "its prompt grew after it had started, as with streaming input")
        if request.given_up:
            return
        request.prompt_length = prompt_length
        tenure = SlotTenure(request, slot, self.ring.head, len(prefill), prefill, params, max_length)
        if self.writer.offer(tenure):
            self._tenure_of_slot[slot] = request.tenure = tenure
        else:
            self.give_up([worker_id], OVERFLOW)

    def _end_tenure(self, tenure: SlotTenure | None) -> None:
        if tenure and tenure.end_slab == STILL_RUNNING:
            tenure.end_slab = self.ring.head
