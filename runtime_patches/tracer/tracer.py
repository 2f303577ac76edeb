"""The worker's side of tracing. Nothing here waits for the device or the writer, and nothing raises into vLLM."""

from __future__ import annotations

import importlib
import itertools
import re
from collections.abc import Callable, Iterable
from typing import Any

from markertrace.format.header import Markers
from markertrace.runtime_patches.tracer.layout import BYPASSED, SKIPPED, Shape
from markertrace.runtime_patches.tracer.log import TraceLog
from markertrace.runtime_patches.tracer.observer import Observer
from markertrace.runtime_patches.tracer.requests import FOR_EVER, Departure, Request, Stay
from markertrace.runtime_patches.tracer.ring import Ring
from markertrace.runtime_patches.tracer.writer import Writer

BUDGET_MODULE = "vllm.v1.worker.gpu.sample.thinking_budget"
#: vLLM makes the client's id unique by appending this.
_RANDOM_SUFFIX = re.compile(r"-[0-9a-f]{8}\Z")


class Tracer:
    def __init__(self, sampler: Any, markers: Markers, shape: Shape, log: TraceLog, every_step: bool = False) -> None:
        self._states = sampler.req_states
        self._budget_state = sampler.thinking_budget_state
        self._budget_module: Any = importlib.import_module(BUDGET_MODULE)
        self._stock_kernel = self._budget_module._thinking_budget_kernel
        self._stock_stage = sampler.apply_sampling_params
        self.observer = Observer(markers, shape, self._states.device)
        self.ring = Ring(shape, pinned=self._states.device.type == "cuda")
        self.writer = Writer(self.ring, markers, log, every_step)
        self.ids_are_randomised = True
        self._requests: dict[str, Request] = {}
        self._stays: dict[int, Stay] = {}
        self._serials = itertools.count(1)
        self._batch: Iterable[str] = ()
        self._launched = False
        sampler.apply_sampling_params = self._stage

    def admit(self, worker_id: str, prefill: list[int], params: Any) -> None:
        """Call once vLLM has given the request a slot, on resumption too."""
        try:
            self._admit(worker_id, prefill, params)
        except Exception as error:
            self._give_up([worker_id], f"fault while admitting: {error!r}")

    def _admit(self, worker_id: str, prefill: list[int], params: Any) -> None:
        request = self._requests.get(worker_id)
        if request is None:
            client_id = _RANDOM_SUFFIX.sub("", worker_id) if self.ids_are_randomised else worker_id
            request = self._requests[worker_id] = Request(client_id, next(self._serials), 0)
        slot = self._states.req_id_to_index[worker_id]
        self._leave(self._stays.pop(slot, None))
        self._leave(request.stay)
        prompt_length = int(self._states.prompt_len.np[slot])
        if request.stay and prompt_length != request.prompt_length:
            self._give_up([worker_id], "its prompt grew after it had started, as with streaming input")
        if request.given_up:
            return
        request.prompt_length = prompt_length
        stay = Stay(request, slot, self.ring.head, len(prefill), prefill, params, self._states.max_model_len)
        if self.writer.offer(stay):
            self._stays[slot] = request.stay = stay
        else:
            self._give_up([worker_id], "overflow: the writer fell behind")

    def finish(self, worker_ids: Iterable[str]) -> None:
        for worker_id in worker_ids:
            request = self._requests.pop(worker_id, None)
            if request and not request.given_up:
                self._leave(request.stay)
                self.writer.inbox.append(Departure(request, self.ring.head))

    def begin_step(self, worker_ids: Iterable[str]) -> None:
        self._batch = worker_ids
        self.observer.begin_step()

    def commit(self, slots: Any, tokens: Any, counts: Any) -> None:
        """Call after vLLM's commit. What was kept is read from the new lengths, so a commit may trim."""
        try:
            slabs = self.observer.after_commit(slots, tokens, counts, self._states.total_len.gpu)
            if not self.ring.push(slabs):
                self._give_up(self._batch, "overflow: the writer fell behind")
        except Exception as error:
            self._give_up(self._batch, f"fault at the commit: {error!r}")

    def _stage(
        self, logits: Any, slots: Any, request_slots: Any, host_slots: Any, positions: Any, inputs: Any, rows: Any,
        *more: Any, **options: Any,
    ) -> Any:  # fmt: skip
        """Stands in for the sampler's `apply_sampling_params`, which runs once for each chunk that this rank owns."""
        self._launched = False
        self._budget_module._thinking_budget_kernel = self
        try:
            result = self._stock_stage(
                logits, slots, request_slots, host_slots, positions, inputs, rows, *more, **options
            )
        finally:
            self._budget_module._thinking_budget_kernel = self._stock_kernel
        if not self._launched:
            try:
                mark = BYPASSED if self._budget_state.use_thinking_budget[host_slots].any() else SKIPPED
                self.observer.no_launch(mark, slots, rows, self._states.total_len.gpu)
            except Exception as error:
                self._give_up(self._batch, f"fault while noting a skipped stage: {error!r}")
        return result

    def __getitem__(self, grid: tuple[int]) -> Callable[..., Any]:
        """Stands in for the budget's kernel while `_stage` runs."""

        def launch(*args: Any, **constants: Any) -> Any:
            self._launched = True
            try:
                self.observer.before_store(self._stock_kernel, grid, args, constants)
            except Exception as error:
                self._give_up(self._batch, f"fault while observing the budget: {error!r}")
                self.observer.forget()
            return self._stock_kernel[grid](*args, **constants)

        return launch

    def _leave(self, stay: Stay | None) -> None:
        if stay and stay.until == FOR_EVER:
            stay.until = self.ring.head

    def _give_up(self, worker_ids: Iterable[str], cause: str) -> None:
        # The request stays known, or its resumption would take a serial that the other ranks do not use.
        for worker_id in worker_ids:
            request = self._requests.get(worker_id)
            if request and not request.given_up:
                request.given_up = True
                self.writer.requests_dropped += 1
                if request.stay:
                    self._leave(request.stay)
                    self.writer.inbox.append(Departure(request, self.ring.head, cause))
