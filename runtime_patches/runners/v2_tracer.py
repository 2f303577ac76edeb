"""Traces the steps of vLLM's V2 model runner. Nothing here waits for the device, and nothing raises into vLLM."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Iterable
from typing import Any

from markertrace.format.header import Markers
from markertrace.runtime_patches.runners.v2_observer import Observer
from markertrace.runtime_patches.tracer.disclosure import FULL_DISCLOSURE, Disclosure
from markertrace.runtime_patches.tracer.launchers import LAUNCHERS
from markertrace.runtime_patches.tracer.layout import BYPASSED, SKIPPED, Shape
from markertrace.runtime_patches.tracer.log import TraceLog
from markertrace.runtime_patches.tracer.ring import Ring, SlabSender
from markertrace.runtime_patches.tracer.settings import PLAIN_PATH, StepPath
from markertrace.runtime_patches.tracer.tracer import OVERFLOW, Placement, Tracer

BUDGET_MODULE = "vllm.v1.worker.gpu.sample.thinking_budget"


class KernelStandIn:
    """Looks like a Triton kernel to its caller: `stand_in[grid](...)` calls `launch(grid, ...)`."""

    def __init__(self, launch: Callable[..., Any]) -> None:
        self._launch = launch

    def __getitem__(self, grid: tuple[int]) -> Callable[..., Any]:
        return functools.partial(self._launch, grid)


class V2Tracer(Tracer):
    """Making one hooks the sampler. For each step, call `begin_step` before sampling and `commit` after the commit."""

    def __init__(
        self,
        sampler: Any,
        markers: Markers,
        shape: Shape,
        log: TraceLog,
        every_step: bool = False,
        path: StepPath = PLAIN_PATH,
        disclosure: Disclosure = FULL_DISCLOSURE,
    ) -> None:
        self._states = sampler.req_states
        self._budget_state = sampler.thinking_budget_state
        device = self._states.device
        super().__init__(Ring(shape, pinned=device.type == "cuda"), markers, log, every_step, disclosure)
        self._batch: Iterable[str] = ()
        self._budget_was_launched = False
        self._budget_module: Any = importlib.import_module(BUDGET_MODULE)
        self._stock_kernel = self._budget_module._thinking_budget_kernel

        self.observer = Observer(markers, shape, device, self._stock_kernel, LAUNCHERS[path.launches])
        self._sender = SlabSender(self.ring, shape, device, path.ring)

        self._observed_kernel = KernelStandIn(self._observe_then_store)
        self._stock_stage = sampler.apply_sampling_params
        sampler.apply_sampling_params = self._stage

    def placement(self, worker_id: str) -> Placement:
        slot = self._states.req_id_to_index[worker_id]
        return Placement(slot, int(self._states.prompt_len.np[slot]), self._states.max_model_len)

    def begin_step(self, worker_ids: Iterable[str]) -> None:
        self._batch = worker_ids
        self.observer.begin_step()

    def commit(self, slots: Any, tokens: Any, counts: Any) -> None:
        """What was kept is read from the new lengths, so vLLM's commit may trim."""
        try:
            lengths = self._states.total_len.gpu
            if not self._sender.send(slots.shape[0], self.observer.after_commit, slots, tokens, counts, lengths):
                self.give_up(self._batch, OVERFLOW)
        except Exception as error:
            self.fault(self._batch, "at the commit", error)

    def _stage(
        self, logits: Any, slots: Any, request_slots: Any, host_slots: Any, positions: Any, inputs: Any, rows: Any,
        *more: Any, **options: Any,
    ) -> Any:  # fmt: skip
        """Stands in for the sampler's `apply_sampling_params`, which runs once for each chunk that this rank owns."""
        self._budget_was_launched = False
        self._budget_module._thinking_budget_kernel = self._observed_kernel
        try:
            result = self._stock_stage(
                logits, slots, request_slots, host_slots, positions, inputs, rows, *more, **options
            )
        finally:
            self._budget_module._thinking_budget_kernel = self._stock_kernel
        if not self._budget_was_launched:
            try:
                mark = BYPASSED if self._budget_state.use_thinking_budget[host_slots].any() else SKIPPED
                self.observer.no_launch(mark, slots, rows, self._states.total_len.gpu)
            except Exception as error:
                self.fault(self._batch, "while noting a skipped stage", error)
        return result

    def _observe_then_store(self, grid: tuple[int], *args: Any, **constants: Any) -> Any:
        """Stands in for a launch of the budget's kernel while `_stage` runs. vLLM's store is launched as ever."""
        self._budget_was_launched = True
        try:
            self.observer.before_store(grid[0], args, constants)
        except Exception as error:
            self.fault(self._batch, "while observing the budget", error)
            self.observer.forget()
        return self._stock_kernel[grid](*args, **constants)
